"""The small text files that users write and keep."""

import codecs
from pathlib import Path

from parity_tests.errors import CouldNotRun

SIZE_LIMIT = 16 * 2**20
MOST_CALLS = 20_000  # in one program


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise CouldNotRun(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > SIZE_LIMIT:
        raise CouldNotRun(f"{path} is over the limit of {SIZE_LIMIT >> 20} MiB. Check the path.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # all that matters in them is ASCII
    return text.replace("\r\n", "\n").replace("\r", "\n")
