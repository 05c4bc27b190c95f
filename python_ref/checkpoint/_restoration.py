"""This plans the load of the weights, the progress, the scaler and the random state."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from python_ref.checkpoint import _layout, _weights
from python_ref.checkpoint._file import CheckpointError
from python_ref.checkpoint._plan import LoadPlan, stripped
from python_ref.state.floats import FLOAT32_MAX


def plan_progress(plan: LoadPlan, expected: Mapping[str, str]) -> tuple[int, int, dict[str, str]]:
    if not plan.is_checkpoint or len(plan.under("model.")) == len(plan.under("")):
        raise CheckpointError(
            f"{plan.file} holds only weights, so no run can resume from it. "
            "Load it as weights (--weights)."
        )
    labels = stripped(plan.stored.metadata, _layout.LABEL)
    for key, value in expected.items():
        if labels.get(str(key), str(value)) != str(value):
            plan.note("other settings", f"{key} is {labels[str(key)]}, not {value}")
    return plan.count("progress.step"), plan.count("progress.position"), labels


def plan_weights(plan: LoadPlan, model: torch.nn.Module, is_resumed: bool = False) -> None:
    """Weights alone may go to another dtype, but a run in another dtype is another run."""
    prefix = "model." if plan.is_checkpoint else ""
    keys, extra = plan.under(prefix), stripped(plan.extras.get("weights", {}), prefix)
    sources, others = _weights.matched([*keys, *extra], model)
    state = model.state_dict()  # which also carries each module's version
    for name, present in state.items():
        if name not in sources:
            plan.note("missing", name)
            continue
        source = sources[name]
        state[name] = extra[source] if source in extra else plan.of_this_rank(keys[source])
        if not torch.is_tensor(present) or name.endswith("_extra_state") or is_lazy(present):
            continue
        if present.is_meta:
            plan.note("on the meta device, and in need of to_empty()", name)
        elif plan.has_shape(name, state[name], present.shape) and present.layout != torch.strided:
            state[name] = state[name].to_sparse(layout=present.layout)
    for name, parameter in model.named_parameters() if is_resumed else ():
        if (saved := state.get(name, parameter).dtype) != parameter.dtype:
            plan.note("of another dtype", f"{name} was {saved}, not {parameter.dtype}")
    for name in others:
        plan.note("unexpected", name)
    if others and not plan.is_checkpoint:
        plan.advice += f" {_weights.advice_on(others)}"
    plan.changes.append(partial(model.load_state_dict, state))


def plan_scaler(plan: LoadPlan, scaler: Any) -> None:
    keys = plan.under("scaler.")
    if scaler is None and keys:
        fix = "Give Checkpoint the scaler, or a disabled one to go on without"
        plan.note("unexpected", f"a scaler. {fix}")
    if scaler is None or not scaler.is_enabled():
        return
    if not keys:
        plan.note("missing", "the scaler, which was disabled or left out when this was saved")
        return
    state = {key: plan.number(keys, "scaler.", key) for key in _layout.SCALER_KEYS}
    counts = (state["growth_interval"], state["_growth_tracker"])
    if FLOAT32_MAX < abs(state["scale"]) < math.inf or not all(abs(n) < 2**31 for n in counts):
        plan.note("out of range", "the scaler's scale, interval or tracker")
        return
    state = {key: kind(state[key]) for key, kind in _layout.SCALER_KEYS.items()}
    plan.changes.append(partial(scaler.load_state_dict, state))
    if hasattr(scaler, "load_skips"):  # torch's does not count them
        skips = (plan.count("skips.total"), plan.count("skips.consecutive"))
        plan.changes.append(partial(scaler.load_skips, skips))


def plan_generators(plan: LoadPlan, generators: Mapping[str, torch.Generator]) -> None:
    for key, generator in generators.items():
        if key in plan.stored.keys:
            state = plan.of_this_rank(key)
            try:
                generator.clone_state().set_state(state)  # a trial, on a copy
            except (RuntimeError, TypeError):
                plan.note("misshapen", key)
            plan.changes.append(partial(generator.set_state, state))


def require_the_same_ranks(plan: LoadPlan, rank: int, size: int) -> None:
    fix = "Resume on the same ranks, or for other random numbers, load with any_ranks=True"
    if plan.run.ranks not in (None, size):
        plan.note("other settings", f"the number of ranks was {plan.run.ranks}, not {size}. {fix}")
    elif plan.run.only_rank not in (None, rank):
        plan.note(
            "missing",
            f"the random state of rank {rank}, since rank {plan.run.only_rank} saved it without "
            f"all_ranks=True. {fix}",
        )
