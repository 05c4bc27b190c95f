"""`amp-parity vectors`"""

from pathlib import Path
from typing import Annotated

import typer

from parity_tests.cli.outputs import require_writable
from parity_tests.reports.vectors import FILE_NAME, vectors_json
from parity_tests.subjects.oracle import Oracle
from parity_tests.subjects.port import children_of, torch_itself


def vectors(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write the scaler's named cases, with torch's answers, to DIR/scaler.json."""
    file = folder / FILE_NAME
    require_writable(file)
    with torch_itself() as torch:
        children = children_of(torch)
        oracle = Oracle(children.subjects(torch, "cpu", "oracle")[0], children.cache)
        file.write_bytes(vectors_json(oracle))
    print(file)
