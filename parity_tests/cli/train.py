import logging
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from parity_tests.cli import flags
from parity_tests.cli.outputs import Reports, require_safe
from parity_tests.errors import DIVERGENCE, CouldNotRun
from parity_tests.export.command import start_source
from parity_tests.output.text import printable
from parity_tests.processes.launches import require_device
from parity_tests.train.sides import Sides, kinds_of_ranks
from parity_tests.train.user_model import UserModel
from python_ref._files.kinds import CHECKPOINT, WEIGHTS
from python_ref._files.output import Output
from python_ref.workloads.settings import WORKLOADS, Precision, Settings, Size

log = logging.getLogger("amp-parity")
_SCALER = "The scaler"
_ScalerFlag = Annotated[float, Option(rich_help_panel=_SCALER)]
_WORKLOAD = (
    f"One of {', '.join(WORKLOADS)}; or your own MODULE:FUNCTION, which returns "
    "(model, optimizer, batches), and may add a scheduler."
)


def _file(meaning: str) -> Any:
    return Option(metavar="FILE", help=meaning)


def train(
    workload: Annotated[str, Argument(help=_WORKLOAD)],
    precision: Annotated[Precision, Option(case_sensitive=False)] = Settings.precision,
    steps: Annotated[
        int | None, Option(min=1, help="The step to end at. By default the full run, or one pass.")
    ] = None,
    size: Annotated[Size, Option(case_sensitive=False)] = Settings.size,
    device: flags.Device = "cpu",
    natives: Annotated[
        Literal["wheel", "maven"],
        Option(case_sensitive=False, help="Java's libtorch. Maven's has another BLAS."),
    ] = "wheel",
    ranks: Annotated[int, Option(min=1, max=8, help="Data-parallel processes on each side.")] = 1,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = Settings.seed,
    accumulate: Annotated[int, Option(min=1, help="Batches in each step.")] = Settings.accumulate,
    clip: Annotated[float | None, Option(help="Clip the gradients to this norm.")] = None,
    dropout: Annotated[
        float | None, Option(min=0, max=0.99, help="By default 0 in mlp, 0.1 in transformer.")
    ] = None,
    fused: Annotated[bool, Option("--fused", help="Use fused Adam.")] = False,
    threads: Annotated[int, Option(min=1, help="libtorch's, on each side.")] = Settings.threads,
    init_scale: _ScalerFlag = Settings.init_scale,
    growth_factor: _ScalerFlag = Settings.growth_factor,
    backoff_factor: _ScalerFlag = Settings.backoff_factor,
    growth_interval: Annotated[
        int, Option(min=1, max=2**31 - 1, rich_help_panel=_SCALER)
    ] = Settings.growth_interval,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Leave each side's final weights here.")
    ] = None,
    checkpoint: Annotated[Path | None, _file("Save the run here at its end.")] = None,
    checkpoint_side: Annotated[
        Literal["reference", "java", "torch"],
        Option(case_sensitive=False, help="Which side writes it."),
    ] = "reference",
    resume: Annotated[Path | None, _file("All sides go on from this checkpoint.")] = None,
    weights: Annotated[Path | None, _file("All sides start from these weights.")] = None,
    json: flags.Json = None,
    html: flags.Html = None,
) -> int:
    """Train with torch's AMP, the reference and Java, and compare every tensor after every step."""
    settings = _settings_among({**locals()})
    require_device(device)
    reports = Reports("train", json=json, html=html)
    kinds = kinds_of_ranks(ranks)
    saved = [save / f"{side}.safetensors" for side in kinds] if save else []
    outputs = [*reports.outputs, *(Output(file, WEIGHTS) for file in saved)]
    require_safe(outputs, [resume, weights])
    if checkpoint:  # it may be the one that is resumed, which the run then carries forward
        require_safe([*outputs, Output(checkpoint, CHECKPOINT)], [weights])

    # Here, since they import numpy and rich.
    from parity_tests.train.replay import name_the_operators
    from parity_tests.train.training import Training

    with ExitStack() as stack:
        log.info("Starting torch, the reference and Java")
        processes = stack.enter_context(ExitStack())
        sides, model = Sides(processes, kinds, natives == "wheel", device), None
        if settings.is_users_model:
            model = UserModel(settings, start_source(processes), stack, ranks)
        training = Training(sides, settings, model)
        report = training.run()
        if not (save or checkpoint):
            processes.close()  # which leaves their memory to a second run
        name_the_operators(report, sides, model)
        status = reports.deliver(report)
        try:
            if report.stopped_in is not None:
                unsaved = "\nNothing was saved." if save or checkpoint else ""
                raise CouldNotRun(report.warning + unsaved)
            if save:
                training.save_weights(save)
            if checkpoint:
                training.save_checkpoint(checkpoint, checkpoint_side)
        except CouldNotRun as trouble:
            if status != DIVERGENCE:  # which no later trouble may hide
                raise
            log.error(f"amp-parity: {printable(str(trouble))}")
    return status


def _settings_among(given: dict[str, Any]) -> Settings:
    """Takes each flag that has the name of a setting, and refuses what does not go together."""
    given |= {name: str(given[name]) for name in ("resume", "weights") if given[name]}
    settings = Settings(**{f.name: given[f.name] for f in fields(Settings) if f.name in given})
    if not (settings.growth_factor > 1 > settings.backoff_factor):
        raise CouldNotRun("--growth-factor must be above 1, and --backoff-factor below 1.")
    if not 0 < settings.init_scale < 3.4e38:
        raise CouldNotRun("--init-scale must be a float32 above 0.")
    if settings.clip is not None and not settings.clip > 0:
        raise CouldNotRun("--clip must be above 0. Leave it out for no clipping.")
    if not settings.is_users_model:
        if (name := settings.workload.lower()) not in WORKLOADS:
            choices = f"Give MODULE:FUNCTION, or one of {', '.join(WORKLOADS)}."
            raise CouldNotRun(f"There is no workload {name!r}. {choices}")
        return replace(settings, workload=name)
    if settings.is_full or settings.dropout is not None or settings.fused:
        raise CouldNotRun("--size, --dropout and --fused are for our workloads. Set yours in code.")
    if settings.device != "cpu":
        raise CouldNotRun("A model of your own is exported for the CPU only. Leave --device out.")
    return settings
