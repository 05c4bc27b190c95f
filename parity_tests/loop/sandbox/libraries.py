"""The tracer keeps a run from reporting and uploading. This lets the script go on all the same."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from parity_tests.loop.sandbox import clients

VARIABLES = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # these two download in native code, which cannot connect
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}


def adapt_libraries() -> None:
    """Prepares this Python for the sandbox, if it is in one. A fork inherits the effect."""
    if clients.KEEPER in os.environ and not any(isinstance(f, _AfterImport) for f in sys.meta_path):
        clients.relay_connections()
        sys.meta_path.insert(0, _AfterImport())
        for name in _ADAPTERS.keys() & sys.modules.keys():
            _adapt(sys.modules[name])


def _replace(module: ModuleType, path: str, replacement: Callable[..., Any]) -> None:
    """Replaces a function or a method by one that gets the old one as its first argument."""
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, module)
    old = getattr(owner, name)
    setattr(owner, name, wraps(old)(lambda *args, **kwargs: replacement(old, *args, **kwargs)))


def _force(path: str, module: ModuleType, **forced: object) -> None:
    _replace(module, path, lambda old, *args, **kwargs: old(*args, **kwargs | forced))


def _wandb(wandb: ModuleType) -> None:
    _force("init", wandb, mode="disabled")
    _replace(wandb, "login", lambda *_, **__: True)


def _comet(comet: ModuleType) -> None:
    _force("Experiment.__init__", comet, disabled=True)
    _force("start", comet, online=False)


def _mlflow(registry: str, module: ModuleType) -> None:
    def local_store(old: Any, self: Any, uri: str, *others: Any) -> Any:
        is_local = uri.startswith(("file:", "sqlite:")) or not re.match("databricks|.*:/", uri)
        local = uri if is_local else f"file://{tempfile.gettempdir()}/amp-parity-mlruns"
        return old(self, local, *(local if other == uri else other for other in others))

    _replace(module, f"{registry}._get_store_with_resolved_uri", local_store)


def _hub(hub: ModuleType) -> None:
    def create_repo(_: Any, api: Any, repo_id: str, **__: Any) -> Any:
        name = repo_id if "/" in repo_id else f"user/{repo_id}"
        return hub.RepoUrl(f"{hub.constants.ENDPOINT}/{name}")

    def commit(old: Any, api: Any, repo_id: str, *_: Any, **options: Any) -> Any:
        url = f"{create_repo(old, api, repo_id)}/commit/0"
        result = partial(hub.CommitInfo, url, commit_message="", commit_description="", oid="0")
        return api.run_as_future(result) if options.get("run_as_future") else result()

    for name in ("create_repo", "create_commit", "upload_folder"):
        _replace(hub, f"HfApi.{name}", create_repo if name == "create_repo" else commit)
        setattr(hub, name, getattr(hub.api, name))


# An argument in the script counts for more than a variable, so the variables are not enough.
_ADAPTERS: dict[str, Callable[[ModuleType], None]] = {
    "comet_ml": _comet,
    "huggingface_hub.hf_api": _hub,
    "mlflow.tracking._model_registry.registry": partial(_mlflow, "ModelRegistryStoreRegistry"),
    "mlflow.tracking._tracking_service.registry": partial(_mlflow, "TrackingStoreRegistry"),
    "neptune": partial(_force, "Run.__init__", mode="debug"),
    "ssl": clients.relay_tls,
    "wandb": _wandb,
}


def _adapt(module: ModuleType) -> None:
    with suppress(AttributeError):  # it is another version, or the user's folder of that name
        _ADAPTERS[module.__name__](module)


class _AfterImport:
    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in _ADAPTERS:
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in finders)), None)
        if spec and spec.loader:
            spec.loader = _Adapting(spec.loader)  # type: ignore[assignment]
        return spec


class _Adapting:
    """It stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _adapt(module)
