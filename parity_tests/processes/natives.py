"""Unpacks Maven's native libraries once, before any subject loads them.

JavaCPP loads libtorch before it unpacks the libraries that libtorch needs. A JVM that meets one of
them half written, by another JVM or by one that was killed, dies of SIGBUS.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from parity_tests.errors import CouldNotRun
from parity_tests.processes import family


def unpack(folder: Path, jars: Sequence[str], unpacking: Sequence[str]) -> None:
    """Runs that command, unless it has run to its end for these jars."""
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
