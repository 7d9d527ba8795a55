"""DDP, FSDP2 and tensor parallelism in two gloo processes on loopback, against eager autocast."""

import copy
import functools
import os

import torch
import torch.distributed as dist
from oracle import assert_same, autocast_hits, eager, mlp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import amp_fx


def gradients(model, call, rank, has_graphs=False):
    torch.manual_seed(rank)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        call(torch.randn(4, 8)).float().square().sum().backward()
        seen += [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad.clone() for p in model.parameters()]
        optimizer.step()
    assert (autocast_hits(lambda: call(torch.randn(4, 8)).sum().backward()) == 0) == has_graphs
    return seen


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    for layer in model.children():
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model):
    return parallelize_module(
        model, dist.init_device_mesh("cpu", (2,)), {"1.0": ColwiseParallel(), "1.2": RowwiseParallel()}
    )


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    apply = functools.partial(amp_fx.apply, device="cpu", capture=True)
    orders = [
        (DistributedDataParallel, lambda model: DistributedDataParallel(amp_fx.transform(model, "cpu"))),
        (DistributedDataParallel, lambda model: amp_fx.transform(DistributedDataParallel(model), "cpu")),
        (sharded, lambda model: sharded(amp_fx.transform(model, "cpu", example_inputs=torch.randn(4, 8)))),
        (sharded, lambda model: amp_fx.transform(sharded(model), "cpu", example_inputs=torch.randn(4, 8))),
        (DistributedDataParallel, lambda model: DistributedDataParallel(apply(model))),
        (DistributedDataParallel, lambda model: apply(DistributedDataParallel(model))),
        (sharded, lambda model: sharded(apply(model))),
        (sharded, lambda model: apply(sharded(model))),
        (DistributedDataParallel, lambda model: DistributedDataParallel(amp_fx.apply(model, "cpu", recompute=True))),
        (sharded, lambda model: sharded(amp_fx.apply(model, "cpu", recompute=True))),
    ]
    with_no_graph = [
        (DistributedDataParallel, lambda model: DistributedDataParallel(amp_fx.apply(model, "cpu"))),
        (DistributedDataParallel, lambda model: amp_fx.apply(DistributedDataParallel(model), "cpu")),
        (sharded, lambda model: sharded(amp_fx.apply(model, "cpu"))),
        (sharded, lambda model: amp_fx.apply(sharded(model), "cpu")),
        (tensor_parallel, lambda model: amp_fx.transform(tensor_parallel(model), "cpu")),
        (
            tensor_parallel,
            lambda model: amp_fx.transform(tensor_parallel(model), "cpu", example_inputs=torch.ones(4, 8)),
        ),
        (tensor_parallel, lambda model: tensor_parallel(amp_fx.transform(model, "cpu"))),
        (tensor_parallel, lambda model: amp_fx.apply(tensor_parallel(model), "cpu")),
        (tensor_parallel, lambda model: tensor_parallel(amp_fx.apply(model, "cpu"))),
        (tensor_parallel, lambda model: apply(tensor_parallel(model))),
    ]
    for wrap, ours in orders + with_no_graph:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), mlp())
        reference, mixed = wrap(copy.deepcopy(model)), ours(model)
        assert_same(gradients(mixed, mixed, rank, (wrap, ours) in orders), gradients(reference, eager(reference), rank))
    dist.destroy_process_group()


def test_each_kind_of_parallelism_in_either_order(tmp_path):
    torch.multiprocessing.spawn(worker, args=(tmp_path / "store",), nprocs=2)
