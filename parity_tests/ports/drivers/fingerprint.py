"""This script prints a digest of all that torch's answers depend on.

It runs in a child so that it finds the very packages that the other children will import.
"""

import hashlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = ("parity_tests", "python_ref", "torch", "msgspec", "numpy")
_VARIABLES = re.compile("PYTHON|PYTORCH|TORCH|ATEN|MKL|DNNL|ONEDNN|OMP|LD_|DYLD_")
_NOT_CODE = ("__pycache__", "include")


def facts() -> Iterator[object]:
    yield sys.executable, sys.version, platform.machine()
    yield sorted(item for item in os.environ.items() if _VARIABLES.match(item[0]))
    if (processor := Path("/proc/cpuinfo")).exists():
        yield re.findall(r"^(?:model name|flags|Features)\b.*", processor.read_text(), re.M)[:2]
    # What ran at start-up, such as a sitecustomize, can have changed torch too.
    files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
    files += (str(file) for entry in sys.path for file in Path(entry).glob("*.pth"))
    for package in map(find_spec, _PACKAGES):
        for root in (package and package.submodule_search_locations) or []:
            for folder, folders, names in os.walk(root):
                folders[:] = [name for name in folders if name not in _NOT_CODE]
                files += (f"{folder}/{name}" for name in names)
    for file in sorted(filter(None, files)):
        status = os.stat(file)  # noqa: PTH116 (pathlib would double the time)
        yield file, status.st_size, status.st_mtime_ns, status.st_ctime_ns


if __name__ == "__main__":
    print(hashlib.sha256(ascii(list(facts())).encode()).hexdigest())
