"""`watch` under Lightning, accelerate, DDP and FSDP2."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import FP16, assert_same
from planted import Net
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import amp_fx

BATCHES = [torch.linspace(-2, 2, 256).view(32, 8).cos() * (1e5 if step == 1 else 1) for step in range(4)]
LABELS = torch.arange(32) % 3


def assert_mended(watcher, model):
    assert [(found.step, found.cause, found.module.rpartition(".")[2]) for found in watcher.incidents] == [
        (1, "overflow", "up")
    ]
    assert all(value.isfinite().all() for value in model.state_dict().values())


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, x):
            self.log("loss", loss := F.cross_entropy(self.net(x), LABELS))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    task = amp_fx.apply(Task(), "cpu", FP16)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        gradient_clip_val=1,
    )
    with amp_fx.watch(task, repair=True) as watcher:
        trainer.fit(task, torch.utils.data.DataLoader(BATCHES, batch_size=None))
    assert_mended(watcher, task)


@pytest.mark.parametrize("is_applied_first", [True, False])
def test_accelerate(is_applied_first):
    accelerate = pytest.importorskip("accelerate")
    accelerator, model = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), Net()
    try:
        model = amp_fx.apply(model, "cpu", enabled=None) if is_applied_first else model
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        with amp_fx.watch(
            model if is_applied_first else amp_fx.apply(model, "cpu", enabled=None), repair=True
        ) as watcher:
            for step in range(3):
                model.shift.fill_(-1 if step == 1 else 1)
                accelerator.backward(F.cross_entropy(model(BATCHES[0]), LABELS))
                optimizer.step(), optimizer.zero_grad()
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert [(found.step, found.cause, found.operator) for found in watcher.incidents] == [(1, "fp32", "sqrt")]
    assert model.up.weight.isfinite().all()


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model.wide, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for wrap, accumulates in (
        (DistributedDataParallel, False),
        (DistributedDataParallel, True),
        (sharded, False),
        (None, False),
    ):
        torch.manual_seed(0)
        model = amp_fx.apply(Net(), "cpu", FP16)
        wrapped = wrap(model) if wrap else model
        optimizer = torch.optim.AdamW(wrapped.parameters())
        with amp_fx.watch(wrapped, repair=True) as watcher:
            for step, x in enumerate(BATCHES):
                is_last = not accumulates or step == 3
                with torch.enable_grad() if is_last else wrapped.no_sync():
                    F.cross_entropy(wrapped(x if rank == 1 else BATCHES[0]), LABELS).backward()
                for weight in () if wrap else model.parameters():  # by hand
                    dist.all_reduce(weight.grad)
                if is_last:
                    optimizer.step(), optimizer.zero_grad()
        weights = [weight.full_tensor() if wrap is sharded else weight for weight in model.parameters()]
        dist.all_gather_object(both := [None, None], ([weight.detach() for weight in weights], watcher.policy))
        assert_same(both[0][0], both[1][0])
        assert all(weight.isfinite().all() for weight in weights) and both[1][1].overrides, (wrap, watcher)
        if wrap:
            assert both[0][1] == both[1][1]
        if wrap and (rank == 1 or not accumulates):
            assert watcher.incidents[0].rank == 1
            assert_mended(watcher, torch.nn.Identity())
    wrapped = DistributedDataParallel(model := amp_fx.apply(Net(), "cpu", FP16))
    watcher = rank == 1 and amp_fx.watch(model)  # which must wait for no other rank
    F.cross_entropy(wrapped(BATCHES[rank]), LABELS).backward()
    assert rank == 0 or watcher.incidents[0].module == "up"
    wrapped = DistributedDataParallel(model := amp_fx.apply(torch.nn.Linear(8, 3), "cpu", FP16))
    with amp_fx.watch(model, repair=True), wrapped.join():
        for _ in range(1 + rank):
            F.cross_entropy(wrapped(BATCHES[0]), LABELS).backward()
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_skip_together_and_agree_on_the_policy(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
