"""This describes and restores schedulers. Java has none, and keeps Python's as it found them."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from python_ref.checkpoint._plan import LoadPlan
from python_ref.checkpoint._run import class_name


def described(scheduler: Any, optimizers: Sequence[Optimizer]) -> str:
    kinds = " over ".join(map(class_name, _with_its_parts(scheduler)))
    moved = getattr(scheduler, "optimizer", None)
    return kinds + (f" of optimizer {optimizers.index(moved)}" if moved in optimizers else "")


def is_one_left_out(schedulers: Sequence[Any], optimizers: Sequence[Optimizer]) -> bool:
    """An optimizer does not know its schedulers, so this looks for what refers to it.

    torch's all have a `_last_lr`, and those of timm and mmengine have `base_values`.
    """

    def is_one_found() -> bool:
        parts = (part for scheduler in schedulers for part in _with_its_parts(scheduler))
        given = {id(_attributes(part)) for part in parts}
        return any(
            any(found.get("optimizer") is optimizer for optimizer in optimizers)
            and ("_last_lr" in found or "base_values" in found)
            and id(found) not in given
            for found in map(_attributes, gc.get_referrers(*optimizers))
        )

    if not optimizers or not is_one_found():
        return False
    gc.collect()  # it may have been dropped already
    return is_one_found()


def plan_schedulers(
    plan: LoadPlan,
    schedulers: Sequence[Any],
    optimizers: Sequence[Optimizer],
    replay_to: int | None,
) -> None:
    saved = [] if plan.run.python_is_outdated else plan.extras.get("schedulers", [])
    if schedulers and not saved and replay_to is not None:
        if obstacle := _obstacle_to_a_replay(plan, schedulers, optimizers, replay_to):
            plan.note("other settings", obstacle)
        rates = [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]
        plan.changes.append(partial(_replay, schedulers, optimizers, rates, replay_to))
    elif schedulers and not saved:
        cause = f"it has 0 of {len(schedulers)}"
        if plan.run.python_is_outdated and plan.extras.get("schedulers"):
            cause = "Java has trained on since their state was saved"
        fix = "If yours move once in each step, load with replay_schedulers=True"
        plan.note("missing", f"schedulers: {cause}. {fix}")
    elif len(saved) != len(schedulers):
        kinds = ", ".join(plan.run.schedulers or ()) or len(saved)
        plan.note("other settings", f"Checkpoint needs the run's schedulers, which were {kinds}")
    else:
        for index, (scheduler, state) in enumerate(zip(schedulers, saved, strict=True)):
            _check_kind(plan, index, scheduler, state, described(scheduler, optimizers))
            plan.changes.append(partial(scheduler.load_state_dict, state))


def _check_kind(
    plan: LoadPlan, index: int, scheduler: Any, state: dict[str, Any], kind: str
) -> None:
    if plan.run.schedulers is not None:
        if (saved := plan.run.schedulers[index]) != kind:
            plan.note("other settings", f"scheduler {index} was {saved}, not {kind}")
        return
    # The file does not name its class. Older versions of torch had a `verbose`.
    if any(key[0] != "_" for key in (state.keys() ^ scheduler.state_dict().keys()) - {"verbose"}):
        plan.note("other settings", f"scheduler {index} was of another kind")


def _obstacle_to_a_replay(
    plan: LoadPlan, schedulers: Sequence[Any], optimizers: Sequence[Optimizer], step: int
) -> str | None:
    kinds = [described(scheduler, optimizers) for scheduler in schedulers]
    if plan.run.schedulers and plan.run.schedulers != kinds:
        return f"the schedulers were {', '.join(plan.run.schedulers)}, not {', '.join(kinds)}"
    if any(isinstance(part, ReduceLROnPlateau) for s in schedulers for part in _with_its_parts(s)):
        return "ReduceLROnPlateau cannot be replayed without the losses"
    if getattr(schedulers[0], "last_epoch", 0) > step:
        return f"the schedulers are past step {step} already. Make them anew"
    return None


def _replay(
    schedulers: Sequence[Any], optimizers: Sequence[Optimizer], rates: list[Any], step: int
) -> None:
    """Most schedulers work from the present rate, so they get back the one that they had set."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
        for _ in range(getattr(schedulers[0], "last_epoch", 0), step):
            for scheduler in schedulers:
                scheduler.step()


def _with_its_parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in _attributes(scheduler).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, LRScheduler):
                yield from _with_its_parts(item)


def _attributes(owner: object) -> dict[str, Any]:
    """The collector gives either an object or the dict of its attributes."""
    return owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
