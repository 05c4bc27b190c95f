"""Times a whole `amp-parity check` or `loop`, against the time that it takes to import torch."""

import logging
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from parity_tests.bench.report import Ratio, in_turn
from parity_tests.errors import CouldNotRun
from parity_tests.processes import family, java_build, launches

_five_turns = partial(in_turn, turns=5, seconds=math.inf)


def measure(device: str) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as folder:
        importing = partial(_seconds, folder, sys.executable, "-P", "-c", "import torch")
        ports = {"a Python port": ["--python", "python_ref"]}
        if shutil.which("cargo") and _copy_example("rust_scaler", folder):
            _seconds(folder, "cargo", "build", "--quiet", "--target-dir", "target")
            ports["the Rust example"] = ["--command", f"{folder}/target/debug/rust-scaler"]
        else:
            logging.warning("The Rust example is left out: it needs a checkout, and Cargo.")
        for name, flags in ports.items():
            check = partial(
                _seconds, folder, *launches.module("cli", "check", *flags, "--device", device)
            )
            first, imports, second = _five_turns(partial(check, is_first=True), importing, check)
            yield Ratio(f"a first check of {name}", first, "import torch", imports)
            yield Ratio(f"a second check of {name}", second, "import torch", imports)
        if not _copy_example("training_script", folder):
            logging.warning("The example script is left out: it needs a checkout.")
            return
        check = partial(_seconds, folder, *launches.module("cli", "loop", "train.py"))
        checks, imports = _five_turns(check, importing)
        yield Ratio("a check of a script that trains a small GPT", checks, "import torch", imports)


def _copy_example(name: str, folder: str) -> bool:
    """Returns whether the example is there. Only a checkout has it."""
    if (example := java_build.source_root() / "examples" / name).is_dir():
        shutil.copytree(
            example, folder, ignore=shutil.ignore_patterns("target"), dirs_exist_ok=True
        )
    return example.is_dir()


def _seconds(folder: str, *command: str, is_first: bool = False) -> float:
    if is_first:
        shutil.rmtree(f"{folder}/cache", ignore_errors=True)
    start = time.perf_counter()
    ran = family.run(command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": f"{folder}/cache"})
    if ran.returncode:
        raise CouldNotRun(f"A command that should pass did not:\n{ran.stdout}{ran.stderr}")
    return time.perf_counter() - start
