"""`amp-parity convert`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from parity_tests.errors import CouldNotRun
from parity_tests.reports.text import printable
from parity_tests.subjects import launches
from parity_tests.subjects.job import start_job


def convert(
    source: Annotated[Path, Argument(metavar="IN.pth")],
    target: Annotated[Path, Argument(metavar="OUT.safetensors")],
) -> None:
    """Turn a torch.save file into a checkpoint that Java reads. No code from it is run."""
    if source.resolve() == target.resolve() or target.is_dir():
        raise CouldNotRun(f"{target} is the input, or a folder. Name a new file to write.")
    with start_job("The converter", launches.adapter("convert", str(source), str(target))) as job:
        taken, left_out = job.receive()
    print(printable(f"Wrote {target}: {', '.join(taken)}"))
    if left_out:
        print(printable(f"Left out: {', '.join(left_out)}"))
