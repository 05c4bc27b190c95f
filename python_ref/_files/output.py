"""This writes a file atomically, and only over our earlier output of the same kind.

Output.java has the same rules.
"""

import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


class OutputError(OSError):
    """A file was not written, and is as it was. The message names the cause and the fix."""


@dataclass(frozen=True)
class Kind:
    name: str  # as a message has it, such as "a checkpoint"
    recognises: Callable[[Path], bool]


@dataclass(frozen=True)
class Output:
    path: Path
    kind: Kind

    def require_writable(self) -> None:
        """Raises what a write would, so that a refusal can come before the work."""
        with self._folder_for_drafts():
            pass

    def write(self, content: bytes) -> None:
        with self.draft() as draft:
            draft.write_bytes(content)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Gives a path to write to. If the block ends well, that file takes the output's place."""
        with self._folder_for_drafts() as drafts:
            if drafts is None:
                yield self.path
                return
            target, draft = self.target, drafts / "file"
            # The umask has had its say on the folder.
            mode = (target if target.is_file() else drafts).stat().st_mode & 0o666
            drafts.chmod(0o700)
            yield draft
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
            draft.chmod(mode)
            draft.replace(target)

    def holds_earlier_output(self) -> bool:
        return self.target.is_file() and self.kind.recognises(self.target)

    def is_among(self, files: Iterable[Path]) -> bool:
        """Links count, and so do files that are not there yet."""
        return any(_is_same(self.target, other) for other in files)

    @property
    def target(self) -> Path:
        """This is the file that is checked and replaced. A link to it stays a link."""
        return Path(os.path.realpath(self.path))

    @contextmanager
    def _folder_for_drafts(self) -> Iterator[Path | None]:
        """Makes a folder beside the target, since a library may put files beside the one it writes.

        A pipe or a device has nothing to lose and cannot be replaced, and so it gets none.
        """
        try:
            if self.path.exists() and not (self.path.is_file() or self.path.is_dir()):
                yield None
                return
            self._require_replaceable()
            saver = f"{os.getpid()}.{threading.get_native_id()}"
            drafts = self.target.with_name(f"{self.target.name}.{saver}.partial")
            drafts.mkdir(parents=True, exist_ok=True)
            try:
                _remove_abandoned(self.target)
                yield drafts
            finally:
                shutil.rmtree(drafts, ignore_errors=True)
        except OutputError:
            raise
        except OSError as error:
            raise self.failure(error.strerror or str(error)) from None

    def failure(self, cause: str) -> OutputError:
        return OutputError(
            f"Cannot write {self.path}: {cause}. It is as it was. "
            "Make room, or choose another path."
        )

    def _require_replaceable(self) -> None:
        if (target := self.target).is_dir():
            raise OutputError(f"Cannot write {self.path}, which is a folder. Name a file.")
        if not target.exists():
            return
        if target.stat().st_size and not self.holds_earlier_output():
            raise OutputError(
                f"{self.path} is not {self.kind.name} that amp-parity wrote, and would be lost. "
                "Choose another path, or delete it first."
            )
        if not os.access(target, os.W_OK):
            raise OutputError(f"Cannot write {self.path}, which is read-only. Choose another path.")


def _is_same(one: Path, other: Path) -> bool:
    try:
        if one.exists():
            return one.is_file() and one.samefile(other)
        return os.path.realpath(one) == os.path.realpath(other)
    except OSError:
        return False


def _remove_abandoned(file: Path) -> None:
    """Removes what a killed process left of its write."""
    pattern = rf"{re.escape(file.name)}\.(\d{{1,9}})(\.\d+)?\.partial"
    for other in file.parent.iterdir():
        if (found := re.fullmatch(pattern, other.name)) and not psutil.pid_exists(int(found[1])):
            shutil.rmtree(other, ignore_errors=True)
            with suppress(OSError):
                other.unlink()  # Java's is a file
