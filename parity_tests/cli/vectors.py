from pathlib import Path
from typing import Annotated

import typer

from parity_tests.cli.outputs import require_safe
from parity_tests.output.kinds import VECTORS
from parity_tests.ports.subjects.oracle import Oracle
from parity_tests.ports.subjects.port import children_of, torch_itself
from parity_tests.ports.vectors import FILES, vectors_of
from python_ref._files.output import Output


def vectors(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write the named cases with torch's answers, and autocast's operator tables, into DIR."""
    require_safe(outputs := [Output(folder / name, VECTORS) for name in FILES])
    with torch_itself() as torch:
        children = children_of(torch)
        files = vectors_of(Oracle(children.subjects(torch, "cpu", "oracle")[0], children.cache))
    for output in outputs:
        output.write(files[output.path.name])
        print(output.path)
