"""`amp-parity train`"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from parity_tests.cli import flags
from parity_tests.cli.outputs import Reports, require_safe
from parity_tests.errors import DIVERGENCE, CouldNotRun
from parity_tests.export.command import start_source
from parity_tests.output.text import printable
from parity_tests.processes.launches import require_device
from parity_tests.processes.natives import wheel_libtorch
from parity_tests.train.own_model import OwnModel
from parity_tests.train.sides import Plan, kinds_of_sides, start_sides
from python_ref._files.kinds import CHECKPOINT, WEIGHTS
from python_ref._files.output import Output
from python_ref.workloads.settings import WORKLOADS, Precision, Settings, Size

_SCALER = "The scaler"


def train(
    workload: Annotated[
        str,
        Argument(
            help=f"One of {', '.join(WORKLOADS)}; or your own MODULE:FUNCTION, which returns "
            "(model, optimizer, batches), and may add a scheduler."
        ),
    ],
    precision: Annotated[Precision, Option(case_sensitive=False)] = "fp16",
    steps: Annotated[
        int | None,
        Option(
            min=1,
            help="The step to end at. By default the full run, or one pass.",
        ),
    ] = None,
    size: Annotated[Size, Option(case_sensitive=False)] = "small",
    device: flags.Device = "cpu",
    natives: Annotated[
        Literal["wheel", "maven"],
        Option(case_sensitive=False, help="Java's libtorch. Maven's has another BLAS."),
    ] = "wheel",
    ranks: Annotated[int, Option(min=1, max=8, help="Data-parallel processes on each side.")] = 1,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = 0,
    accumulate: Annotated[int, Option(min=1, help="Batches in each step.")] = 1,
    clip: Annotated[float | None, Option(help="Clip the gradients to this norm.")] = None,
    dropout: Annotated[
        float | None, Option(min=0, max=0.99, help="By default 0 in mlp, 0.1 in transformer.")
    ] = None,
    fused: Annotated[bool, Option("--fused", help="Use fused Adam.")] = False,
    threads: Annotated[int, Option(min=1, help="libtorch's threads, on each side.")] = 1,
    init_scale: Annotated[float, Option(rich_help_panel=_SCALER)] = Settings.init_scale,
    growth_factor: Annotated[float, Option(rich_help_panel=_SCALER)] = Settings.growth_factor,
    backoff_factor: Annotated[float, Option(rich_help_panel=_SCALER)] = Settings.backoff_factor,
    growth_interval: Annotated[
        int, Option(min=1, max=2**31 - 1, rich_help_panel=_SCALER)
    ] = Settings.growth_interval,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Leave each side's final weights here.")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Save the run here at its end.")
    ] = None,
    checkpoint_side: Annotated[
        Literal["reference", "java", "torch"],
        Option(case_sensitive=False, help="Which side writes it."),
    ] = "reference",
    resume: Annotated[
        Path | None, Option(metavar="FILE", help="All sides go on from this checkpoint.")
    ] = None,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="All sides start from these weights.")
    ] = None,
    json: flags.Json = None,
    html: flags.Html = None,
) -> int:
    """Train with torch's AMP, the reference and Java, and compare every tensor after every step."""
    # Here, so that a check does not wait for numpy and rich.
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from parity_tests.train.comparison import Comparison

    if ":" not in workload and (workload := workload.lower()) not in WORKLOADS:
        raise CouldNotRun(
            f"There is no workload {workload!r}. "
            f"Give MODULE:FUNCTION, or one of {', '.join(WORKLOADS)}."
        )
    if ":" in workload and (size != "small" or dropout is not None or fused):
        raise CouldNotRun(
            "--size, --dropout and --fused are for our workloads. Set yours in FUNCTION."
        )
    if ":" in workload and device != "cpu":
        raise CouldNotRun("A model of your own is exported for the CPU only. Leave --device out.")
    require_device(device)
    settings = Settings(
        workload, precision, device, steps, size, seed, accumulate, clip, dropout,
        fused, init_scale, growth_factor, backoff_factor, growth_interval,
        str(resume) if resume else None, str(weights) if weights else None, threads,
    )  # fmt: skip
    plan = Plan(settings, natives == "wheel", ranks)
    if not (growth_factor > 1 > backoff_factor and 0 < init_scale < 3.4e38):
        raise CouldNotRun(
            "--growth-factor must be above 1, --backoff-factor below 1, "
            "and --init-scale a float32 above 0."
        )
    if clip is not None and not clip > 0:
        raise CouldNotRun("--clip must be above 0. Leave it out for no clipping.")
    reports = Reports("train", json=json, html=html)
    saved = {
        side: Output(save / f"{side}.safetensors", WEIGHTS)
        for side in kinds_of_sides(ranks)
        if save
    }
    outputs = [*reports.outputs, *saved.values()]
    require_safe(outputs, [resume, weights])
    if checkpoint:  # it may be the one that is resumed, which the run then carries forward
        require_safe([*outputs, Output(checkpoint, CHECKPOINT)], [weights])
    if plan.on_wheel:
        wheel_libtorch()  # with another torch, say so before Java is built
    with ExitStack() as stack:
        print("Starting torch, the reference and Java", file=sys.stderr)
        sides = start_sides(ranks, stack, plan.natives)
        own = OwnModel(plan, start_source(stack), stack) if settings.is_own else None
        for note in own.notes if own else ():
            print(note, file=sys.stderr)
        plan = own.plan if own else plan
        comparison = Comparison(sides, plan, own)
        if (loaded := comparison.record.plan.settings) != plan.settings:
            print(
                f"The scaler is the checkpoint's: a scale of {loaded.init_scale:g}, factors of "
                f"{loaded.growth_factor:g} and {loaded.backoff_factor:g}, and an interval of "
                f"{loaded.growth_interval}.",
                file=sys.stderr,
            )
        if comparison.record.warning:
            print(f"Warning: {comparison.record.warning}", file=sys.stderr)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task(
                "Training", total=plan.settings.last_step - comparison.record.first_step
            )
            record = comparison.run(lambda: progress.advance(task))
        print(record.text())
        remark = "The sides train at the same time, so their times are rough."
        reports.write(json=record.as_json, html=lambda: record.as_page("train", remark))
        if record.stopped_in is not None:
            unsaved = "\nNothing was saved." if save or checkpoint else ""
            print(f"amp-parity: {printable(record.warning)}{unsaved}", file=sys.stderr)
            return record.exit_status
        try:
            if save:
                comparison.save_weights(save)
            if checkpoint:
                comparison.save_checkpoint(checkpoint, checkpoint_side)
        except CouldNotRun as refusal:
            if record.exit_status != DIVERGENCE:
                raise
            print(f"amp-parity: {printable(str(refusal))}", file=sys.stderr)
    return record.exit_status
