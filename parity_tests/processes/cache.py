"""This keeps what does not depend on a port's code: the drawn programs, and torch's answers."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from parity_tests.processes import family

_MOST_BYTES = 256 * 2**20


def cache_folder() -> Path:
    return user_cache_path("amp-parity")


class Cache:
    """A cache that cannot be read or written only makes a check slower."""

    def __init__(self, fingerprinting: Sequence[str]) -> None:
        """The command prints a digest of all that the entries depend on, beyond their keys."""
        asked = family.run(fingerprinting)
        self._fingerprint = asked.stdout.encode() if asked.returncode == 0 else os.urandom(32)
        self._folder = cache_folder() / "results"

    def get(self, key: bytes) -> bytes | None:
        with suppress(OSError):
            stored = (file := self._file(key)).read_bytes()
            if stored[:32] == _seal(file, stored[32:]):
                return stored[32:]
        return None

    def put(self, key: bytes, value: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            file = self._file(key)
            file.write_bytes(_seal(file, value) + value)  # one that is half written fails its seal

    def trim(self) -> None:
        """Drops the oldest entries beyond the limit."""
        with suppress(OSError):
            entries = sorted(
                (-f.stat().st_mtime, f.stat().st_size, f) for f in self._folder.iterdir()
            )
            total = 0
            for _, size, file in entries:
                if (total := total + size) > _MOST_BYTES:
                    file.unlink()

    def _file(self, key: bytes) -> Path:
        return self._folder / hashlib.sha256(self._fingerprint + key).hexdigest()


def _seal(file: Path, value: bytes) -> bytes:
    """Covers the name too, so that one entry cannot pass for another."""
    return hashlib.sha256(file.name.encode() + value).digest()
