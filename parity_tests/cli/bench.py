"""`amp-parity bench`"""

import sys
from typing import Annotated, Literal

from typer import Option

from parity_tests.bench import checks, micro, models, steps
from parity_tests.bench.results import Results
from parity_tests.cli import flags
from parity_tests.cli.outputs import Reports, require_safe
from parity_tests.output.pages import page
from parity_tests.processes.launches import require_device

_PARTS = {
    "micro": micro.measure,
    "steps": steps.against_python,
    "precisions": steps.of_precisions_and_natives,
    "checks": checks.measure,
}


def bench(
    only: Annotated[
        Literal["micro", "steps", "precisions", "models", "checks"] | None,
        Option(case_sensitive=False, help="One part only."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(metavar="MODULE:FUNCTION", help="Time this model too, given as for train."),
    ] = None,
    device: flags.Device = "cpu",
    json: flags.Json = None,
    html: flags.Html = None,
) -> None:
    """Time the Java port against torch. It takes a few minutes, on an otherwise idle machine."""
    require_device(device)
    reports = Reports("bench", json=json, html=html)
    require_safe(reports.outputs)
    results = Results([], device)
    parts = _PARTS | {"models": lambda device: models.measure([models.SAMPLE, *(model or [])])}
    for part in [only] if only else parts:
        for ratio in parts[part](results.device):
            print(f"{ratio.what}: {ratio.ratio:.2f} of {ratio.against}", file=sys.stderr)
            results.ratios.append(ratio)
    print(results.text())
    reports.write(
        json=results.as_json,
        html=lambda: page("bench", "bench.html", results.verdict, results=results),
    )
