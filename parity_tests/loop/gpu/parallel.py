"""This is how several GPUs are stood in for: NCCL by gloo, and DataParallel by one pass."""

import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from parity_tests.loop.gpu import places
from parity_tests.loop.patching import replace, returning, wrap

_OF_ONE_TENSOR = {
    "all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single",
}  # fmt: skip
_posing_as_nccl: WeakSet[Any] = WeakSet()


def install() -> None:
    replace(nn.parallel, data_parallel=_in_one_pass)
    replace(nn.DataParallel, forward=_forward_in_one_pass)
    if not dist.is_available():
        return
    wrap(dist, "init_process_group", _make_group)
    wrap(dist, "new_group", _make_group)
    wrap(dist, "get_backend", _get_backend)
    wrap(dist, "barrier", _barrier)
    for name in _OF_ONE_TENSOR & vars(dist).keys():
        wrap(dist, name, _flattened)
    replace(dist, is_nccl_available=returning(True), all_to_all=_all_to_all)
    ddp = nn.parallel.DistributedDataParallel
    wrap(ddp, "__init__", _make_ddp)
    replace(ddp, _passing_sync_batchnorm_handle=returning(None))
    replace(nn.modules.batchnorm, sync_batch_norm=SimpleNamespace(apply=_sync_batch_norm))


def _in_one_pass(
    module: nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    first = device_ids[0] if device_ids else 0
    given = (inputs if isinstance(inputs, tuple) else (inputs,), module_kwargs or {})
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(first), given)
    return module(*args, **kwargs)


def _forward_in_one_pass(parallel: Any, *args: Any, **kwargs: Any) -> Any:
    return _in_one_pass(parallel.module, args, parallel.device_ids, module_kwargs=kwargs)


def _make_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    asked = call.arguments.get("backend")
    if asked is None and dist.is_initialized():  # a new group takes the backend of the first
        is_nccl = dist.group.WORLD in _posing_as_nccl
    else:
        is_nccl = asked is None or "nccl" in asked.lower()
    if is_nccl:
        call.arguments.update(backend="gloo", pg_options=None)
    call.arguments["device_id"] = None
    group = original(*call.args, **call.kwargs)
    if is_nccl and isinstance(made := group or dist.group.WORLD, dist.ProcessGroup):
        _posing_as_nccl.add(made)
    return group


def _get_backend(original: Callable[..., str], group: Any = None) -> str:
    backend = original(group)
    is_posing = (group or dist.group.WORLD) in _posing_as_nccl
    return "nccl" if is_posing and not places.is_told_the_truth(sys._getframe()) else backend


def _barrier(original: Callable[..., Any], *args: Any, device_ids: Any = None, **how: Any) -> Any:
    return original(*args[:2], **how)


def _flattened(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """NCCL looks only at the number of elements, and gloo at the shape too."""
    args, kwargs = tree_map_only(Tensor, _flat, (args, kwargs))
    return original(*args, **kwargs)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1) if tensor.is_contiguous() else tensor


def _all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """gloo has this collective only for one flat tensor."""
    sizes = [[x.numel() for x in tensors] for tensors in (output_tensor_list, input_tensor_list)]
    sent = torch.cat([tensor.detach().flatten() for tensor in input_tensor_list])
    received = sent.new_empty(sum(sizes[0]))
    work = dist.all_to_all_single(received, sent, sizes[0], sizes[1], group, async_op=True)
    work.wait()
    for output, part in zip(output_tensor_list, received.split(sizes[0]), strict=True):
        output.detach().copy_(part.view_as(output))
    return work if async_op else None


def _make_ddp(
    original: Callable[..., None],
    ddp: Any,
    module: nn.Module,
    device_ids: Any = None,
    output_device: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(ddp, module, None, None, *args, **kwargs)
    if device_ids:  # it then moves its inputs there
        index = places.resolve(device_ids[0]).index
        ddp.device_type, ddp.device_ids, ddp.output_device = "cuda", [index], index
        ddp.use_side_stream_for_tensor_copies = False


def _sync_batch_norm(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    group: Any,
    world_size: int,
) -> Tensor:
    """Normalises by the statistics of all ranks, with one collective in each direction."""
    from torch.distributed.nn.functional import all_reduce

    wide = batch.double().movedim(1, -1)  # in float64, a variance from sums loses nothing
    rows = wide.reshape(-1, wide.shape[-1])
    sums = torch.stack([torch.ones_like(rows).sum(0), rows.sum(0), (rows * rows).sum(0)])
    count, total, squares = all_reduce(sums, group=group)
    mean = total / count
    variance = (squares / count - mean * mean).clamp(min=0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.mul_(1 - momentum).add_(mean * momentum)
            running_var.mul_(1 - momentum).add_(variance * count / (count - 1) * momentum)
    result: Tensor = (wide - mean) / (variance + eps).sqrt()
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return torch.empty_like(batch).copy_(result.movedim(-1, 1))
