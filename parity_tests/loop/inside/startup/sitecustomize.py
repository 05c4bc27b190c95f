"""In a run, this folder is on PYTHONPATH, so that every Python that imports torch is recorded."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any


class _AfterTorch:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec and find_spec("parity_tests"):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_join(torch: ModuleType) -> None:
                execute(torch)
                import_module("parity_tests.loop.inside.launch").join()

            loader.exec_module = execute_and_join
        return spec


sys.meta_path.insert(0, _AfterTorch())
if find_spec("parity_tests"):
    import_module("parity_tests.loop.sandbox").adapt_libraries()
sys.path[:] = (entry for entry in sys.path if Path(entry) != Path(__file__).parent)
if (hidden := PathFinder.find_spec("sitecustomize")) and hidden.loader:
    hidden.loader.exec_module(module_from_spec(hidden))
