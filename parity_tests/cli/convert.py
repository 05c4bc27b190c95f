"""`amp-parity convert`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from parity_tests.cli.outputs import require_no_loss
from parity_tests.errors import CouldNotRun
from parity_tests.reports.text import printable
from parity_tests.subjects import launches
from parity_tests.subjects.job import start_job


def convert(
    source: Annotated[
        Path, Argument(metavar="IN.pth", help="Or the folder of a Hugging Face Trainer.")
    ],
    target: Annotated[Path, Argument(metavar="OUT.safetensors")],
) -> None:
    """Turn a torch.save file into a checkpoint that Java reads. No code from it is run."""
    is_input = target.resolve().is_relative_to(source.resolve()) and target.exists()
    if is_input or target.is_dir():
        raise CouldNotRun(f"{target} is an input, or a folder. Name a new file to write.")
    require_no_loss(target)
    with start_job("The converter", launches.adapter("convert", str(source), str(target))) as job:
        taken, left_out = job.receive()
    print(printable(f"Wrote {target}: {', '.join(taken)}"))
    if left_out:
        print(printable(f"Left out: {', '.join(left_out)}"))
