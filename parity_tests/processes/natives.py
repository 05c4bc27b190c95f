"""Java runs on one of two libtorchs: that of torch's wheel, or Maven's."""

import hashlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from parity_tests.errors import CouldNotRun
from parity_tests.processes import family, java_build


def wheel_libtorch(otherwise: str = " Or measure with --natives maven.") -> Path:
    """Returns the folder of the libtorch that pip installed, if Java can run on it."""
    version, found = java_build.installed_torch(), importlib.util.find_spec("torch")
    if version not in java_build.BINDINGS or not found or not found.origin:
        newest = f"torch=={max(java_build.BINDINGS)}"
        raise CouldNotRun(
            f"Java cannot run on the libtorch of torch {version}, since the binding is built for "
            f"{' and '.join(java_build.BINDINGS)}. Install amp-parity with `pip install . "
            f"{newest}`, of which only `pip install {newest}` is left to do here.{otherwise}"
        )
    return Path(found.origin).parent / "lib"


def unpack(folder: Path, jars: Sequence[str], unpacking: Sequence[str]) -> None:
    """Runs the command that unpacks Maven's, unless it has run to its end for these jars.

    JavaCPP loads libtorch before it unpacks the libraries that libtorch needs. A JVM that meets one
    of them half written, by another JVM or by one that was killed, dies of SIGBUS.
    """
    names = sorted(Path(jar).name for jar in jars)
    done = folder / f"unpacked-{hashlib.sha256(repr(names).encode()).hexdigest()[:16]}"
    if done.exists():
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "unpacking"):
            if done.exists():
                return
            if (ran := family.run(unpacking)).returncode != 0:
                raise OSError((ran.stderr or ran.stdout).strip().rpartition("\n")[2])
            done.touch()
    except OSError as error:
        raise CouldNotRun(
            f"Cannot unpack and load Java's natives in {folder}: {error}. "
            "Make room there, or point XDG_CACHE_HOME at a folder that you can write to."
        ) from None
