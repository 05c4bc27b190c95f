"""`amp-parity bench`"""

import sys
from typing import Annotated

from typer import Option

from parity_tests import pages
from parity_tests.bench import micro, steps
from parity_tests.bench.results import Results
from parity_tests.cli import flags

_PARTS = {
    "micro": micro.measure,
    "steps": steps.against_python,
    "precisions": steps.of_precisions_and_natives,
}


def bench(
    only: Annotated[str | None, Option(metavar="|".join(_PARTS), help="One part only.")] = None,
    device: flags.Device = "cpu",
    json: flags.Json = None,
    html: flags.Html = None,
) -> None:
    """Time the Java port against torch. It takes a few minutes, on an otherwise idle machine."""
    parts = [flags.one_of("part", only, list(_PARTS))] if only else _PARTS
    flags.require_writable(json, html)
    results = Results([], flags.device(device))
    for part in parts:
        for ratio in _PARTS[part](results.device):
            print(f"{ratio.what}: {ratio.ratio:.2f} of {ratio.against}", file=sys.stderr)
            results.ratios.append(ratio)
    print(results.text())
    if json:
        json.write_bytes(results.as_json())
    if html:
        html.write_text(pages.bench(results), encoding="utf-8")
