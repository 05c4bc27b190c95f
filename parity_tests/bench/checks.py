"""A whole `amp-parity check` or `loop`, against the time that Python takes to import torch."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from parity_tests.bench.results import Ratio, Samples
from parity_tests.errors import CouldNotRun
from parity_tests.processes import family, java_build, launches

_TURNS = 5
_IMPORT = (sys.executable, "-P", "-c", "import torch")


def measure(device: str) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as folder:
        ports = {"a Python port": (["--python", "python_ref"], 5.0)}
        if rust := _built_rust_example(Path(folder)):
            ports["the Rust example"] = ["--command", str(rust)], 1.0
        for name, (flags, target) in ports.items():
            check = (*launches.module("cli"), "check", *flags, "--device", device)
            first, second, imports = (Samples([]) for _ in range(3))
            for _ in range(_TURNS):
                cache = tempfile.mkdtemp(dir=folder)
                for samples, command in ((first, check), (imports, _IMPORT), (second, check)):
                    samples.values.append(_seconds(command, cache))
            yield Ratio(f"a first check of {name}", first, "import torch", imports)
            yield Ratio(f"a second check of {name}", second, "import torch", imports, target)
        yield from _of_the_example_loop(folder)


def _of_the_example_loop(folder: str) -> Iterator[Ratio]:
    """Only a checkout has it. Its optimizer imports torch._dynamo, so its own time is shown too."""
    example = java_build.source_root() / "examples" / "training_loop" / "my_loop.py"
    if not example.is_file():
        print("The example loop is left out: it needs a checkout.", file=sys.stderr)
        return
    shutil.copy(example, folder)
    check = (*launches.module("cli"), "loop", "my_loop:train")
    once = (sys.executable, "-c", "import my_loop; my_loop.train()")
    checks, imports, alone = (Samples([]) for _ in range(3))
    for _ in range(_TURNS):
        for samples, command in ((checks, check), (imports, _IMPORT), (alone, once)):
            samples.values.append(_seconds(command, folder))
    yield Ratio("a small training loop, run once", alone, "import torch", imports)
    yield Ratio("a check of that loop", checks, "import torch", imports, 4.0)


def _seconds(command: Sequence[str], cache: str) -> float:
    start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
    ran = family.run(command, cwd=cache, env=environment)
    if ran.returncode:
        raise CouldNotRun(f"A check that should pass did not:\n{ran.stdout}{ran.stderr}")
    return time.perf_counter() - start


def _built_rust_example(folder: Path) -> Path | None:
    """Only a checkout has it."""
    example = java_build.source_root() / "examples" / "rust_scaler"
    if not example.is_dir() or not shutil.which("cargo"):
        print("The Rust example is left out: it needs a checkout, and Cargo.", file=sys.stderr)
        return None
    copy = shutil.copytree(example, folder / "rust", ignore=shutil.ignore_patterns("target"))
    build = ["cargo", "build", "--quiet", "--target-dir", "target"]
    family.run(build, cwd=copy, stderr=None).check_returncode()
    return Path(copy, "target", "debug", "rust-scaler")
