from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity_tests.cli.outputs import require_safe
from parity_tests.export.command import export_loaded, load, start_source
from parity_tests.output.text import one_line
from parity_tests.processes.natives import wheel_libtorch
from python_ref._files.kinds import MODEL
from python_ref._files.output import Output
from python_ref.workloads.settings import Precision


def export(
    function: Annotated[
        str, Argument(metavar="MODULE:FUNCTION", help="It returns (model, optimizer, batches).")
    ],
    out: Annotated[Path, Argument(help="The file to write.")],
    precision: Annotated[
        Precision, Option(case_sensitive=False, help="The one that Java will run it in.")
    ] = "fp16",
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="Set before the function runs.")] = 0,
) -> None:
    """Write a model's graph and weights as one file that Java trains, with eager torch's bits."""
    wheel_libtorch(otherwise="")
    require_safe([Output(out, MODEL)])
    with ExitStack() as stack:
        load(source := start_source(stack), function, seed)
        print(*export_loaded(source, out, precision), sep="\n")
    print(one_line(f"EXPORTED: {function} to {out}, in {precision}, with the bits of eager torch"))
