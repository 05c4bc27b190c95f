"""This is what `torch.cuda` and `torch.accelerator` say of a card that is not there."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch

from parity_tests.loop.patching import replace, returning, wrap

count = 0
_current = 0
_NOTHING = returning(None)
_NO_EFFECT = (
    "_lazy_init", "init", "synchronize", "ipc_collect", "set_stream", "_sleep", "empty_cache",
    "set_sync_debug_mode", "set_per_process_memory_fraction", "reset_accumulated_memory_stats",
    "reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached",
    # A seed for the GPU must not change what the CPU draws, such as a model's first weights.
    "manual_seed", "manual_seed_all", "seed", "seed_all",
)  # fmt: skip
_ZERO = (
    "utilization", "memory_usage", "device_memory_used", "temperature", "power_draw", "clock_rate",
    "get_sync_debug_mode",
)  # fmt: skip


@dataclass(frozen=True)
class Properties:
    """They are those of an A100, the first card with bfloat16."""

    name: str = "NVIDIA A100 (amp-parity's stand-in)"
    major: int = 8
    minor: int = 0
    total_memory: int = 80 * 2**30
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_block_optin: int = 163 * 2**10
    shared_memory_per_multiprocessor: int = 164 * 2**10
    L2_cache_size: int = 40 * 2**20
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = ""
    uuid: str = "00000000-0000-0000-0000-000000000000"


def install() -> None:
    memory = returning((Properties.total_memory - 2**20, Properties.total_memory))
    # Scripts divide by amounts of memory, so none is 0.
    for module in (torch.cuda, torch.accelerator):
        replace(
            module,
            **{name: _NOTHING for name in _NO_EFFECT if hasattr(module, name)},
            **{
                f"{peak}memory_{kind}": returning(2**20)
                for peak in ("", "max_")
                for kind in ("allocated", "reserved")
            },
            memory_stats=lambda *args, **kwargs: defaultdict(lambda: 2**20),
            is_available=returning(True),
            device_count=lambda: count,
            current_stream=lambda device=None: Stream(device),
        )
    replace(
        torch.accelerator,
        current_accelerator=returning(torch.device("cuda")),
        current_device_index=current_device,
        current_device_idx=current_device,
        set_device_index=_set_device,
        set_device_idx=_set_device,
        get_memory_info=memory,
    )
    replace(
        torch.cuda,
        **dict.fromkeys(_ZERO, returning(0)),
        current_device=current_device,
        set_device=_set_device,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        get_device_properties=returning(Properties()),
        get_arch_list=lambda: ["sm_80"],
        is_bf16_supported=returning(True),
        can_device_access_peer=returning(True),
        mem_get_info=memory,
        memory_summary=returning(""),
        list_gpu_processes=returning(""),
        memory_snapshot=lambda *args, **kwargs: [],
        default_generators=(torch.default_generator,) * count,
        initial_seed=torch.initial_seed,
        get_rng_state=lambda device="cuda": torch.get_rng_state(),
        set_rng_state=_set_rng_state,
        Stream=Stream,
        Event=Event,
        default_stream=lambda device=None: Stream(device),
        stream=lambda stream: nullcontext(),
        StreamContext=nullcontext,
        is_current_stream_capturing=returning(False),
        graph_pool_handle=returning((0, 0)),
        make_graphed_callables=lambda callables, *args, **kwargs: callables,
    )
    wrap(torch, "get_device_module", _get_device_module)
    replace(torch, Stream=Stream, Event=Event)
    replace(torch.cuda.CUDAGraph, __new__=_refuse_graphs)
    replace(torch.cuda.memory, _record_memory_history=_NOTHING, _dump_snapshot=_NOTHING)
    wrap(torch.autograd.profiler.profile, "__init__", _profile_the_cpu)
    replace(torch.cuda.profiler, start=_NOTHING, stop=_NOTHING)
    marks = ("range_push", "range_pop", "range_start", "range_end", "mark")
    replace(torch.cuda.nvtx, **dict.fromkeys(marks, returning(0)))
    replace(torch._C, _accelerator_exchangeDevice=_exchange_device)
    replace(torch._C, _accelerator_maybeExchangeDevice=_exchange_device)
    replace(torch._C, _cuda_clearCublasWorkspaces=_NOTHING)
    cudnn = torch.backends.cudnn.m  # type: ignore[attr-defined]
    replace(cudnn, is_available=returning(True), version=returning(91002))


def current_device() -> int:
    return _current


def _index(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _current if index is None else index


def _set_device(device: Any) -> None:
    _exchange_device(_index(device))


def _exchange_device(index: int) -> int:
    global _current
    if index < 0:
        return -1
    before, _current = _current, index
    return before


def _set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
    """The stand-in draws from the CPU's generator, which cannot take a real GPU's state."""
    if new_state.shape == torch.get_rng_state().shape:
        torch.set_rng_state(new_state)


def _get_device_module(original: Callable[..., Any], device: Any = None) -> Any:
    return original(device or "cuda")


def _profile_the_cpu(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    kwargs.pop("use_cuda", None)
    original(*args, **kwargs | {"use_cpu": True, "use_device": None})


def _refuse_graphs(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "The stand-in for the GPU cannot capture a CUDA graph. "
        "Switch the script's graphs off for this check, or run it on a GPU."
    )


class Event:
    """All work is done when its call returns, so there is nothing to wait for."""

    wait = synchronize = _NOTHING
    query = returning(True)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Self) -> float:
        return (end_event._time - self._time) * 1000


class Stream(nullcontext[Any]):
    wait_event = wait_stream = synchronize = _NOTHING
    query = returning(True)
    is_capturing = returning(False)
    cuda_stream = stream_id = 0

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        super().__init__(self)
        self.device_index, self.priority = _index(device), priority
        self.device = torch.device("cuda", self.device_index)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event
