"""Nothing outside a call is the worse for it: other threads, signals, child processes and what the model shares."""

import contextlib
import functools
import itertools
import linecache
import multiprocessing
import random
import signal
import sys
import threading
import time
import types
import weakref

import numpy
import pytest
import torch
from oracle import Model, assert_same, eager, mlp, run_python, transform
from torch import nn

import amp_fx
from amp_fx.compat import patching

X = torch.ones(2, 8)
LOOKS = {
    "call": lambda model, folder: amp_fx.transform(model, "cpu")(X),
    "example": lambda model, folder: transform(model, X),
    "print": lambda model, folder: str(amp_fx.transform(model, "cpu")),
    "explain": lambda model, folder: amp_fx.explain(transform(model, X, capture=False)),
    "freeze": lambda model, folder: amp_fx.freeze(amp_fx.transform(model.eval(), "cpu")),
    "to_graph": lambda model, folder: amp_fx.to_graph(transform(model, X, capture=False)),
    "export": lambda model, folder: amp_fx.export(transform(model, X, capture=False), folder / "m.pt2"),
    "compare": lambda model, folder: amp_fx.compare(model, amp_fx.transform(model, "cpu"), [X]),
    "tune": lambda model, folder: amp_fx.tune(model, [X], "cpu"),
}


@contextlib.contextmanager
def repeated_in_a_thread(step):
    found, stop = [], threading.Event()

    def repeat():
        while not stop.wait(0.001):
            try:
                found.append(step())
            except Exception as error:
                found.append(error)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield found
        time.sleep(0.1)
    finally:
        stop.set()
        thread.join()
    assert len(found) > 10


@pytest.mark.parametrize("look", LOOKS)
def test_another_thread_draws_no_number_twice(look, tmp_path):
    with repeated_in_a_thread(lambda: (torch.randint(2**62, ()).item(), random.random())) as drawn:
        LOOKS[look](nn.Sequential(mlp(), nn.Dropout()), tmp_path)
    assert all(len(set(numbers)) == len(drawn) for numbers in zip(*drawn, strict=True))


@pytest.mark.parametrize("look", ["call", "print", "to_graph"])
def test_another_threads_models_give_their_own_bits(look, tmp_path):
    plain, images = nn.Conv2d(3, 16, 3), torch.randn(2, 3, 32, 32)
    applied = amp_fx.apply(mlp(), "cpu")
    expected = plain(images), applied(X)
    with repeated_in_a_thread(lambda: (plain(images), applied(X))) as results:
        LOOKS[look](mlp(), tmp_path)
    assert not [found for found in results if isinstance(found, Exception)]
    assert all(all(map(torch.equal, found, expected)) for found in results)


def test_another_thread_is_not_told_that_it_is_compiled():
    with repeated_in_a_thread(torch.compiler.is_compiling) as answers:
        transform(mlp(), X)
    assert not any(answers)


def test_another_thread_keeps_the_fused_encoder_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, False], [False, True, True]])
    embed, results = torch.no_grad()(lambda: encoder(x, src_key_padding_mask=padding)), []

    def request(x):
        (thread := threading.Thread(target=lambda: results.append(embed()))).start()
        thread.join()
        return embed()

    inside = amp_fx.transform(request, "cpu", capture=False)(x)
    assert_same(results[0], embed())
    assert not results[0][1, 1:].any() and inside[1, 1:].all()


def shared_caches():
    """Ways to keep a table outside the instance. Each gives the table, and what a fresh model has there."""
    last, table = None, {}

    class Holder:
        by_name, only, length = {}, None, 0

    def make(x):
        return torch.arange(8.0, device=x.device).cos()

    def in_class(x):
        if Holder.length < x.size(-1) if isinstance(x, torch.Tensor) else True:
            Holder.only, Holder.length = make(x), x.size(-1)
        return Holder.only

    def in_closure(x):
        nonlocal last
        last = make(x) if last is None else last
        return last

    def in_global(x):
        global TABLE
        TABLE = make(x) if TABLE is None else TABLE
        return TABLE

    def in_default(x, kept=[]):  # noqa: B006
        kept.append(kept[0] if kept else make(x))
        del kept[1:]
        return kept[0]

    weak = weakref.WeakKeyDictionary()

    class Helper:
        def __init__(self, x):
            self.table = weak.setdefault(Helper, make(x))

    cached = functools.lru_cache(maxsize=2)(lambda device: torch.arange(8.0, device=device).cos())
    return {
        "class dictionary": lambda x: Holder.by_name.setdefault("cos", make(x)),
        "class attribute": in_class,
        "closure": in_closure,
        "closed-over dictionary": lambda x: table.setdefault("cos", (make(x), 1))[0],
        "constructor": lambda x: Helper(x).table,
        "global": in_global,
        "default": in_default,
        "lru_cache": lambda x: cached(x.device),
    }


@pytest.mark.parametrize("cache", shared_caches())
@pytest.mark.parametrize("look", ["print", "to_graph"])
def test_a_shared_cache_gets_nothing_of_a_tracers(look, cache, tmp_path):
    globals()["TABLE"], table = None, shared_caches()[cache]
    model = Model(lambda m, x: m.fc(x) * table(x), fc=nn.Linear(8, 8)).eval()
    made = LOOKS[look](model, tmp_path)
    assert type(model(X)) is torch.Tensor
    assert_same(model(X), model.fc(X) * torch.arange(8.0).cos())
    if look == "to_graph":
        assert_same(made(X), eager(model)(X))


@pytest.mark.parametrize("look", [name for name in LOOKS if name != "call"])
def test_shared_state_and_generators_stay_as_they_were(look, tmp_path):
    class Counting(nn.Linear):
        calls, total = 0, torch.zeros(())

        def forward(self, x):
            Counting.calls += 1
            Counting.total += 1
            return super().forward(x) * random.random() * numpy.random.rand() * torch.rand(())

    def state():
        return random.getstate(), numpy.random.get_state()[1:3][1], torch.get_rng_state().tolist(), Counting.calls

    model = Counting(8, 8)
    before = state()
    with contextlib.suppress(amp_fx.AmpFxError):
        LOOKS[look](model, tmp_path)
    assert state() == before and Counting.total == 0


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
@pytest.mark.parametrize(
    ("kind", "error"), [("whole", TimeoutError), ("dynamic", KeyboardInterrupt), ("in pieces", RuntimeError)]
)
def test_the_error_of_a_signal_is_never_swallowed(kind, error):
    code = """
        import builtins, signal, sys, torch, amp_fx
        kind, error = sys.argv[1], getattr(builtins, sys.argv[2])
        layer, x, fired, lost = torch.nn.Linear(8, 8), torch.ones(2, 8), [], 0
        model = (lambda x: layer(layer(x) if x.sum() > 0 else x)) if kind == "in pieces" else layer
        mixed = amp_fx.transform(model, "cpu", dynamic=kind == "dynamic" or None)
        mixed(x), mixed(x)

        def interrupt(*_):
            fired.append(error())
            raise fired[-1]

        signal.signal(signal.SIGALRM, interrupt)
        # Python itself drops an error in a finalizer.
        sys.unraisablehook = lambda _: fired.clear() or signal.setitimer(signal.ITIMER_REAL, 0.001)
        for trial in range(300):
            fired.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + trial * 1e-6)
                while not fired:
                    mixed(x)
                lost += 1
            except error:
                pass
        print(lost)
    """
    assert run_python(code, kind, error.__name__) == "0\n"


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_fork_waits_for_the_first_capture():
    code = """
        import multiprocessing, sys, threading, time, torch, amp_fx
        torch.set_num_threads(1)

        def capture():
            amp_fx.transform(torch.nn.Linear(8, 8), "cpu", example_inputs=torch.ones(2, 8))

        (thread := threading.Thread(target=capture)).start()
        fork, children = multiprocessing.get_context("fork"), []
        while thread.is_alive() and len(children) < 3:  # as Dynamo loads, and as it traces
            time.sleep(0.05)
            children.append(fork.Process(target=capture, daemon=True))
            children[-1].start()
        for child in children:
            child.join(60)
        print({child.exitcode for child in children})
    """
    assert run_python(code) == "{0}\n"


def test_an_interrupt_at_any_step_leaves_a_patch_usable():
    kept = []

    def use():
        with patching.Replaced(owner, "value", lambda own: f"for {own}"):
            return owner.value

    def interrupt_at(steps):
        def trace(frame, event, argument):
            is_ours = frame.f_code.co_filename == patching.__file__ and event == "line"
            if is_ours and "with " not in linecache.getline(patching.__file__, frame.f_lineno) and not next(steps):
                raise KeyboardInterrupt
            return trace

        return trace

    for step in range(20):
        owner, outer = types.SimpleNamespace(value="own"), sys.gettrace()
        kept.append(owner)  # so that no id comes twice
        sys.settrace(interrupt_at(itertools.count(step, -1)))
        with contextlib.suppress(KeyboardInterrupt):
            use()
        sys.settrace(outer)
        assert use() == "for own"
