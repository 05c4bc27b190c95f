"""This is what is done to torch for a run. It is never undone, since the run is a fork."""

import multiprocessing
import os
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy
import torch

from parity_tests.loop.patching import wrap

_DEVICES = ("cpu", "cuda")
SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def make_repeatable(*, on_a_gpu: bool) -> None:
    _seed()
    torch.set_grad_enabled(True)
    # A compiler would trace our patches, and takes seconds to import.
    wrap(torch, "compile", lambda original, model=None, **_: torch.compiler.disable(model))
    torch.compiler.set_stance("force_eager")
    torch._C._set_graph_executor_optimize(False)
    # Some kernels add in the order in which threads finish.
    torch.set_num_threads(1)
    wrap(torch, "set_num_threads", lambda original, threads: None)
    if on_a_gpu:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        cudnn = type(torch.backends.cudnn)
        cudnn.benchmark = property(lambda _: False, lambda _, asked: None)  # type: ignore[attr-defined]


def _seed() -> None:
    """Ranks get different seeds, as they would by chance. What asks for entropy gets a seed too."""
    name, rank = multiprocessing.current_process().name, int(os.getenv("RANK") or 0)
    seed = 0 if name == "MainProcess" and not rank else zlib.crc32(f"{name} {rank}".encode())
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    entropy = random.Random(seed).getrandbits

    def seed_instance(
        original: Callable[..., None], generator: random.Random, a: Any = None, version: int = 2
    ) -> None:
        original(generator, entropy(32) if a is None else a, version)

    wrap(random.Random, "seed", seed_instance)
    random.seed = random.seed.__self__.seed  # type: ignore[attr-defined]
    wrap(numpy.random.bit_generator, "randbits", lambda original, bits: entropy(bits))
    wrap(torch, "seed", lambda original: torch.manual_seed(entropy(32)).initial_seed())


def is_in_a_region() -> bool:
    return any(map(torch.is_autocast_enabled, _DEVICES))


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
