"""The watcher itself: its samples, its files, and what it leaves behind."""

import copy
import gc
import io
import json
import logging
import weakref

import pytest
import torch
from oracle import BF16, FP16, Model, events, mlp
from planted import bad_row, grows, train
from torch import nn
from torch.optim import optimizer as optimizers

import amp_fx
from amp_fx.watching import history, recorder

X = torch.linspace(-2, 2, 64).view(8, 8).cos()


def test_a_warning_comes_once_before_the_overflow(caplog):
    run = train(lambda step, model, x: model.gain.fill_(min(2.0**step, 12000)), steps=20, every=2)
    assert not run.found and ["wide nears the limit of float16" in said for said in caplog.messages] == [True]
    wide = [record for record in json.loads(json.dumps(run.watcher.records())) if record["module"] == "wide"]
    assert [record["step"] for record in wide] == list(range(0, 20, 2))
    assert wide[0]["headroom"] > 1000 > 4 > wide[-1]["headroom"] == 65504 / wide[-1]["peak"]


@pytest.mark.parametrize(("factor", "share"), [(1, 0), (2e-7, 1), (1e-12, 1)])
def test_gradients_that_underflow_are_counted(factor, share, caplog):
    model = amp_fx.apply(mlp(), "cpu", FP16)
    with amp_fx.watch(model, every=1) as watcher:
        for _ in range(2):
            (model(X).sum() * factor).backward()
    assert round(watcher.records()[2]["underflow"]) == share == caplog.text.count("underflow in float16")


def test_the_history_is_bounded_and_keeps_the_worst_step():
    kept = history.History()
    for step in range(5000):
        kept.add(step, {"fc": history.Range(FP16, 6e4 if step == 123 else 1.0, None)})
    steps = [step for step, _ in kept.samples]
    assert len(steps) <= 200 and {123, 4999} <= {*steps} and any(2000 < step < 2100 for step in steps)


def test_the_plot_and_the_page_keep_names_as_text():
    model = amp_fx.apply(nn.Sequential(), "cpu", FP16)
    model.add_module(r"<b>$\x$", nn.Linear(8, 8))
    with amp_fx.watch(model, every=1) as watcher:
        assert "0 steps" in watcher._repr_html_()
        for size in (1, 1e6):
            model(X * size).sum().backward()
    page, labels = watcher._repr_html_(), [text.get_text() for text in watcher.plot().legends[0].texts]
    assert "<b>" not in page and "&lt;b&gt;" in page and "image/png" in page and "incident: overflow" in labels


def test_a_healthy_step_reads_one_tensor_and_keeps_no_graph(monkeypatch):
    model, reads = amp_fx.apply(mlp(), "cpu"), []
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(1) or tolist(tensor))
    with amp_fx.watch(model, every=2):
        for step in range(2):  # with a sample, and without
            names = [event.name for event in events(lambda: (model(X).sum() * torch.tensor(8.0)).backward())]
            assert "aten::_local_scalar_dense" not in names and len(reads) == step + 1
        gc.disable()
        try:
            (result := model(X)).sum().backward()
            reference = weakref.ref(result)
            del result
            assert reference() is None
        finally:
            gc.enable()


def test_each_incident_leaves_its_batch_and_no_earlier_one_is_replaced(tmp_path):
    runs = [train(bad_row, folder=tmp_path / "made") for _ in range(2)]
    folders = sorted((tmp_path / "made").iterdir())
    assert [folder.name for folder in folders] == ["step-000004", "step-000004-2"]
    assert str(runs[0].watcher.incidents[0]) in (folders[0] / "report.txt").read_text()
    assert torch.load(folders[0] / "batch.pt")["args"][0].isnan().sum() == 1


def test_a_full_disk_does_not_end_the_training(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fail)
    assert train(grows, folder=tmp_path, repair=True).is_finite
    assert "No space left" in caplog.text and not list(tmp_path.iterdir())


@pytest.mark.parametrize("way", [amp_fx.apply, amp_fx.transform])
def test_copies_hold_no_trace_and_close_leaves_no_hook(way):
    def hooks():
        return torch.autograd._engine_run_backward, len(optimizers._global_optimizer_pre_hooks), sorted(vars(model))

    def pickled():
        torch.save(model, file := io.BytesIO())
        return file.getvalue()

    gc.collect()
    model = way(mlp(), "cpu", BF16, capture=False)
    before, _, watcher = hooks(), amp_fx.watch(model), amp_fx.watch(model)
    pending = model(X * torch.nan)
    assert b"watch" not in pickled() and hooks() != before
    copy.deepcopy(model)(X * torch.nan).sum().backward()
    watcher.close()
    pending.sum().backward()
    assert not watcher.incidents and hooks() == before and not any(m._forward_hooks for m in model.modules())


def test_a_watcher_lives_as_long_as_its_model(caplog):
    gc.collect()
    model, before = amp_fx.apply(mlp(), "cpu"), torch.autograd._engine_run_backward
    amp_fx.watch(nn.Sequential(model))
    gc.collect()
    model(X * torch.nan).sum().backward()
    assert caplog.record_tuples[0][:2] == ("amp_fx", logging.WARNING)
    del model
    gc.collect()
    assert torch.autograd._engine_run_backward is before


def test_a_gradient_penalty_is_one_step():
    model = amp_fx.apply(mlp(), "cpu")
    with amp_fx.watch(model) as watcher:
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad((result := model(x)).sum(), x, create_graph=True)
        (slope.square().sum() + result.sum()).backward()
    assert repr(watcher).startswith("1 steps watched, 0 not finite")


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (mlp, {}, r"amp_fx.apply\(model\)"),
        (lambda: amp_fx.apply(mlp(), "cpu")[0], {}, "part of an applied"),
        (lambda: amp_fx.freeze(amp_fx.transform(mlp().eval(), "cpu")), {}, "frozen"),
        (lambda: Model(None, a=amp_fx.apply(mlp(), "cpu"), b=amp_fx.apply(mlp(), "cpu")), {}, "several"),
        (lambda: amp_fx.apply(mlp(), "cpu"), {"every": 0}, "positive integer"),
        (lambda: amp_fx.apply(mlp(), "cpu"), {"folder": __file__}, "cannot be made"),
    ],
)
def test_bad_arguments(make, options, words):
    with pytest.raises(ValueError, match=words):
        amp_fx.watch(make(), **options)


def test_a_kept_loss_keeps_no_record_and_a_finite_mask_is_no_warning(caplog):
    model = amp_fx.apply(Model(lambda m, x: m.fc(x).masked_fill(x > 0, -5e4), fc=nn.Linear(8, 8)), "cpu", FP16)
    with amp_fx.watch(model):
        losses = [model(X).softmax(-1)[0, 5]]
        for _ in range(5):
            losses[-1].backward()
            losses.append(model(X).softmax(-1)[0, 5])
        gc.collect()
        assert sum(type(found) is recorder.RecordedCall for found in gc.get_objects()) == 1
    assert not caplog.messages
