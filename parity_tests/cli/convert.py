from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity_tests.cli.outputs import require_safe
from parity_tests.output.text import printable
from parity_tests.processes import launches
from parity_tests.processes.job import start_job
from python_ref._files.kinds import CHECKPOINT
from python_ref._files.output import Output


def convert(
    source: Annotated[
        Path, Argument(metavar="IN.pth", help="Or the folder of a Hugging Face Trainer.")
    ],
    target: Annotated[Path, Argument(metavar="OUT.safetensors")],
    model: Annotated[
        str, Option(metavar="KEY", help="Where the trained weights are, if there are several sets.")
    ] = "",
) -> None:
    """Turn a torch.save file into a checkpoint that Java reads. No code from it is run."""
    require_safe([Output(target, CHECKPOINT)], [source, *source.glob("*")])
    command = launches.child("convert.child", str(source), str(target), model)
    with start_job("The converter", command) as job:
        taken, left_out, lacking = job.receive()
    print(printable(f"Wrote {target}: {', '.join(taken)}"))
    if left_out:
        print(printable(f"Left out: {', '.join(left_out)}"))
    if lacking:
        print(f"A resume starts these afresh: {', '.join(lacking)}")
