"""`amp-parity vectors`"""

from pathlib import Path
from typing import Annotated

import typer

from parity_tests.cli import flags
from parity_tests.harness.vectors import FILE_NAME, vectors_json


def vectors(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write the scaler's named cases, with torch's answers, to DIR/scaler.json."""
    file = folder / FILE_NAME
    flags.require_writable(file)
    file.write_bytes(vectors_json())
    print(file)
