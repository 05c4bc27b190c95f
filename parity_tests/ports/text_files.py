"""Reads the small text files that users write and keep."""

from pathlib import Path

from parity_tests.errors import CouldNotRun

SIZE_LIMIT = 16 * 2**20
MOST_CALLS = 20_000  # in one program


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise CouldNotRun(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise CouldNotRun(f"{path} is not UTF-8. Save it as UTF-8, or check the path.") from None
    if len(text) > SIZE_LIMIT:
        raise CouldNotRun(f"{path} is over the limit of {SIZE_LIMIT >> 20} MiB. Check the path.")
    return text
