"""A run starts here, in a fork. So does every Python that the user's code starts in turn."""

import atexit
import os
import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from parity_tests.loop import gpu
from parity_tests.loop.inside.patches import make_repeatable
from parity_tests.loop.inside.recorder import Recorder
from parity_tests.loop.inside.steps import Steps
from parity_tests.loop.patching import wrap
from parity_tests.loop.recording import Conditions
from parity_tests.loop.subject import Loop, Start

_SETTINGS = "AMP_PARITY_RUN"  # the variable that tells a new Python where they are


class _Settings(NamedTuple):
    conditions: Conditions
    mailbox: Path
    stand_ins: int  # so many GPUs are pretended


def launch(loop: Loop, conditions: Conditions, mailbox: Path) -> int:
    """Returns the exit status."""
    settings = _Settings(conditions, mailbox, _stand_ins(max(loop.ranks or 1, conditions.cards)))
    (file := mailbox / "settings").write_bytes(pickle.dumps(settings))
    startup = str(Path(__file__).with_name("startup"))
    os.environ |= {
        _SETTINGS: str(file),
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")])),
        "PYTHONHASHSEED": os.getenv("PYTHONHASHSEED") or "0",
        "PYTHONUNBUFFERED": "1",
    }
    if loop.ranks:
        return _as_torchrun(loop.ranks, lambda: _run(loop.start, settings))
    return _run(loop.start, settings)


def join() -> None:
    """A new Python calls this as soon as it has imported torch."""
    _prepare(pickle.loads(Path(os.environ[_SETTINGS]).read_bytes()))


def _stand_ins(ranks: int) -> int:
    if torch.cuda.device_count() >= ranks:
        return 0
    return max(ranks, len(os.getenv("CUDA_VISIBLE_DEVICES", "").split(",")))


def _run(start: Start, settings: _Settings) -> int:
    steps = _prepare(settings)
    steps.publish()
    try:
        returned = start()
    except BaseException as error:
        steps.finish(error)
        return 1
    steps.finish(None, returned)
    return 0


def _prepare(settings: _Settings) -> Steps:
    make_repeatable(on_a_gpu=not settings.stand_ins)
    if settings.stand_ins:
        gpu.install(settings.stand_ins)
    steps = Steps(settings.conditions, settings.mailbox)
    Recorder(steps).listen()
    _finish_at_exit(steps)
    return steps


def _finish_at_exit(steps: Steps) -> None:
    """A process that the user's code has started can end in any of these ways."""
    error: BaseException | None = None

    def leave(original: Callable[[Any], None], status: Any = None) -> None:
        nonlocal error
        error = (sys.exception() or SystemExit(status)) if status else None
        original(status)

    def leave_at_once(original: Callable[[int], None], status: int) -> None:
        steps.finish((error or SystemExit(status)) if status else None)
        original(status)

    wrap(sys, "exit", leave)
    wrap(os, "_exit", leave_at_once)
    atexit.register(lambda: steps.finish(error or getattr(sys, "last_value", None)))


def _as_torchrun(ranks: int, run: Callable[[], int]) -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(ranks))
    for rank in range(ranks):
        if not os.fork():
            with suppress(BaseException):
                os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank))
                os._exit(run())
            os._exit(1)
    statuses = (os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(ranks))
    status = next(filter(None, statuses), 0)
    return 128 - status if status < 0 else status
