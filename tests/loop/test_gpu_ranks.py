"""A script for several GPUs runs on the stand-in, and its ranks work together."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from parity_tests.loop import gpu
from tests.loop.forks import on_the_stand_in, started


@pytest.fixture
def on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def run(function):
        def as_rank(rank):
            gpu.install(2)
            torch.cuda.set_device(rank)
            device = torch.device("cuda", rank)
            store = f"file://{tmp_path}/store"
            dist.init_process_group("nccl", store, world_size=2, rank=rank, device_id=device)
            result = function(rank)
            dist.barrier(device_ids=[rank])
            return result

        return [result() for result in [started(as_rank, rank) for rank in range(2)]]

    return run


def test_collectives_give_what_nccl_gives(on_two_ranks):
    def collect(rank):
        def mine():
            return torch.tensor([1.0, 2.0], device="cuda") + 2 * rank

        mean, gathered, part, swapped = mine(), torch.empty(4).cuda(), mine()[:1], mine()
        parts, names, name = list(mine().split(1)), [None, None], [f"rank {rank}"]
        dist.all_reduce(mean, dist.ReduceOp.AVG, dist.new_group([0, 1], backend="nccl"))
        dist.all_gather_into_tensor(gathered, mine(), dist.new_group())
        dist.reduce_scatter_tensor(part, mine())
        dist.all_to_all_single(swapped, mine())
        dist.all_to_all(parts, list(mine().split(1)))
        dist.all_gather_object(names, rank)
        dist.broadcast_object_list(name, device=torch.device("cuda", rank))
        stacked = torch.empty(2, 2).cuda()
        dist.all_gather_into_tensor(stacked, mine())
        tensors = (mean, gathered, stacked, part, swapped, torch.cat(parts))
        backends = [dist.get_backend(), dist.get_backend(dist.new_group(backend="gloo"))]
        return [*(tensor.tolist() for tensor in tensors), names, name, backends]

    assert on_two_ranks(collect)[1] == [
        [2, 3], [1, 2, 3, 4], [[1, 2], [3, 4]], [6], [2, 4], [2, 4], [0, 1], ["rank 0"],
        ["nccl", "gloo"],
    ]  # fmt: skip


@pytest.mark.long
def test_ddp_with_shared_batch_norm_has_the_gradients_of_one_large_batch(on_two_ranks):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh())
    data = torch.randn(8, 2, 5)

    def learnt(model, batch):
        model(batch).square().mean().backward()
        return torch.cat(
            [x.flatten() for x in (*[p.grad for p in model.parameters()], *model.buffers())]
        ).tolist()

    def train(rank):
        shared = nn.SyncBatchNorm.convert_sync_batchnorm(model).to(rank)
        ddp = nn.parallel.DistributedDataParallel(shared, device_ids=[rank], output_device=rank)
        result = learnt(ddp, data.chunk(2)[rank])
        with torch.autocast("cuda"):
            output = ddp(data)
        assert (output.dtype, output.device.index, ddp.device_ids) == (torch.float16, rank, [rank])
        return result

    expected = started(learnt, copy.deepcopy(model), data)()
    # Two ranks add in another order than one batch does, so the last bits differ.
    assert on_two_ranks(train) == [pytest.approx(expected, abs=1e-6)] * 2


@pytest.mark.parametrize("devices", [None, [0], [1, 0]])
@on_the_stand_in
def test_data_parallel_moves_its_inputs_and_keeps_the_region(devices):
    model = nn.DataParallel(nn.Linear(2, 2), devices).cuda()
    model.module.register_forward_pre_hook(lambda _, inputs: inputs[0] * inputs[0].is_cuda)
    with torch.autocast("cuda"):
        output = model(torch.ones(4, 2))
    output.sum().backward()
    assert (output.dtype, model.module.weight.grad.tolist()) == (torch.float16, [[4, 4], [4, 4]])
