"""`amp-parity`. Results go to stdout and progress to stderr."""

import os
import sys
import traceback

import typer

from parity_tests.cli.bench import bench
from parity_tests.cli.check import check
from parity_tests.cli.convert import convert
from parity_tests.cli.replay import replay
from parity_tests.cli.train import train
from parity_tests.cli.vectors import vectors
from parity_tests.harness import java_build
from parity_tests.harness.errors import CouldNotRun
from parity_tests.harness.report import COULD_NOT_RUN, printable
from parity_tests.harness.session import interrupted_by_termination

app = typer.Typer(
    help="Checks ports of torch's automatic mixed precision against torch, bit for bit.\n\n"
    "Exit status: 0 parity, 1 a divergence, 2 could not run or refused.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (check, replay, vectors, train, convert, bench):
    app.command()(command)


@app.command()
def classpath() -> None:
    """Print the classpath of our jars and their dependencies, building them if need be."""
    print(os.pathsep.join(java_build.classpath()))


def main() -> None:
    try:
        with interrupted_by_termination():
            app()
    except CouldNotRun as error:
        print(f"amp-parity: {printable(str(error))}", file=sys.stderr)
        sys.exit(COULD_NOT_RUN)
    except Exception:  # Python would exit with 1, which here means a divergence
        traceback.print_exc()
        sys.exit(COULD_NOT_RUN)
