import sys
from itertools import chain
from typing import Annotated, Literal

from typer import Option

from parity_tests.bench import checks, micro, models, steps
from parity_tests.bench.report import BenchReport
from parity_tests.cli import flags
from parity_tests.cli.outputs import Reports, require_safe
from parity_tests.processes.launches import require_device


def bench(
    only: Annotated[
        Literal["minilm", "micro", "steps", "precisions", "models", "checks"] | None,
        Option(case_sensitive=False, help="One part only."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(metavar="MODULE:FUNCTION", help="Time this model too, given as for train."),
    ] = None,
    device: flags.Device = "cpu",
    json: flags.Json = None,
    html: flags.Html = None,
) -> int:
    """Time the Java port against torch. It takes a quarter of an hour, on an idle machine."""
    require_device(device)
    reports = Reports("bench", json=json, html=html)
    require_safe(reports.outputs)
    parts = {  # a part only starts when it is iterated
        "minilm": models.of_minilm(),
        "micro": micro.measure(device),
        "steps": steps.of_workloads(device),
        "precisions": steps.of_precisions(device),
        "checks": checks.measure(device),
        "models": models.of_models(model or []),
    }
    ratios = []
    for ratio in parts[only] if only else chain(*parts.values()):
        print(f"{ratio.what}: {ratio.ratio:.2f} of {ratio.against}", file=sys.stderr)
        ratios.append(ratio)
    return reports.deliver(BenchReport(ratios, device))
