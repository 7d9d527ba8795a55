"""`compare`: a transformed module against eager autocast and against fp32."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from tqdm import tqdm

from amp_fx.compat import tensors
from amp_fx.compat.state import State
from amp_fx.module import away
from amp_fx.module.mixed import MixedModule, module_for, session_of
from amp_fx.module.models import Model, as_module
from amp_fx.numerics import boundaries, sandbox
from amp_fx.numerics.comparison import GRADIENT, INPUT, MODULE, MODULE_GRADIENT, OUTPUT, Comparison
from amp_fx.numerics.sandbox import Outcome, Sample, Sandbox
from amp_fx.numerics.statistics import Measure
from amp_fx.policy.rulebook import default_policy
from amp_fx.runtime import context
from amp_fx.support import distances, randomness, source, trees
from amp_fx.support.devices import LOW_DTYPES
from amp_fx.support.errors import ArgumentError

Key = tuple[str, str, int, int]  # the kind, the module, which of its calls, which of its tensors


def compare(
    model: Model, mixed: nn.Module, batches: Iterable[object], *, loss_fn: Callable[..., Tensor] | None = None
) -> Comparison:
    """Measure `mixed` against `model` under eager autocast, and against `model` in fp32.

    It works on copies, so neither is changed.

    Args:
        model: the model that was transformed.
        mixed: a transformed or frozen module.
        batches: each a tensor, a tuple of positional arguments or a mapping of keyword arguments.
        loss_fn: `loss_fn(result)` or `loss_fn(result, batch)`. With it, gradients are measured too.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> found = amp_fx.compare(model, amp_fx.transform(model, "cpu"), [torch.randn(3, 4)])
        >>> found.bit_equal, found.error < 0.02
        (True, True)
    """
    session = session_of(mixed)
    if isinstance(model, MixedModule):
        raise ArgumentError("model must be the original model. The transformed one is the second argument.")
    if loss_fn is not None and session.frozen is not None:
        raise ArgumentError("loss_fn needs gradients, which a frozen module lacks. Compare the unfrozen one.")
    comparer = _Comparer(model, mixed, loss_fn)
    total = len(batches) if hasattr(batches, "__len__") else None  # type: ignore[arg-type]
    with randomness.private():  # a DataLoader draws a seed
        for sample in tqdm(
            sandbox.samples(batches, "batches"), "compare", total, leave=False, unit="batch", disable=None
        ):
            comparer.add(sample)
    if not comparer.ran_low:
        source.warn(
            "Nothing ran in low precision, so this compares fp32 with itself. "
            f"Are the tensors on {session.settings.device}, and is casting enabled?"
        )
    return Comparison(
        session.settings.dtype,
        comparer.bit_equal,
        list(comparer.measures.values()),
        comparer.first_non_finite,
        comparer.batch_errors,
        max(comparer.converted_errors, default=None),
        session.settings.device,
        has_policy=not session.settings.rulebook.is_native,
        is_flat=session.is_flat,
        notice=away.notice(session.settings.device) if session.is_away() else "",
        changed_integers=(comparer.changed_integers, comparer.integers),
    )


class _Comparer:
    def __init__(self, model: Model, mixed: nn.Module, loss_fn: Callable[..., Tensor] | None) -> None:
        root, method = as_module(model)
        original = session_of(mixed)
        self._reference = Sandbox(root, loss_fn)
        self._ours = self._reference if original.model is root else Sandbox(original.model, loss_fn)
        self._model = self._reference.model if method is None else getattr(self._reference.model, method)
        settings = dataclasses.replace(original.settings, keep_io_types=bool(original.settings.keep_io_types))
        if original.is_applied and not settings.asks_for_graphs:
            settings = dataclasses.replace(settings, capture=False)
        if original.is_away():
            settings = away.simulated(settings, root, None, "compare")
        self._session = original.derived(self._ours.model, settings)
        self._mixed = module_for(self._session, like=mixed)
        self.measures: dict[tuple[str, str], Measure] = {}
        self.first_non_finite: dict[str, str] = {}
        self.bit_equal, self.ran_low = True, False
        self.integers = self.changed_integers = 0
        self.batch_errors: list[float] = []
        self.converted_errors: list[float] = []
        self._converted: Sandbox | None = Sandbox(root, dtype=original.settings.dtype)
        self._method = method

    def add(self, sample: Sample) -> None:
        expected: dict[Key, Tensor] = {}
        with _watching(self._reference.model, lambda key, value: expected.__setitem__(key, value.detach().clone())):
            fp32 = self._reference.run_fp32(self._model, sample)
        if any(output.isnan().any() for output in fp32.outputs.values()):
            source.warn(f"The fp32 run itself gives NaN for {sample}. Those values are not measured.")
        try:
            autocast = self._reference.run(self._model, sample, self._eager_autocast())
        except RuntimeError:  # a policy can mend a model that plain autocast cannot run
            autocast = None
        state = self._session.settings.state(previewing=True)
        ours = self._ours.run(
            self._mixed, sample, state.installed() if self._session.settings.enabled is None else None
        )
        self.bit_equal &= autocast is not None and trees.same_bits(
            ours.outputs | ours.gradients, autocast.outputs | autocast.gradients
        )

        def measure(key: Key, value: Tensor) -> None:
            if key in expected:
                self._add(key[0], key[1], value.detach(), expected.pop(key))

        # Hooks would change the graphs, so modules are watched in a run that makes the same casts eagerly.
        with _watching(self._ours.model, measure):
            self._ours.run(self._eagerly, sample)
        for kind, actual, wanted in ((OUTPUT, ours.outputs, fp32.outputs), (GRADIENT, ours.gradients, fp32.gradients)):
            for name in [name for name in wanted if name in actual and wanted[name].is_floating_point()]:
                self._add(kind, name, actual[name], wanted[name])
        self.batch_errors.append(distances.worst_error(ours.outputs, fp32.outputs))
        self._add_integers(ours, fp32)
        self._add_converted(sample, fp32)
        self.ran_low |= not trees.same_bits(ours.outputs, fp32.outputs)

    def _eagerly(self, *args: object, **kwargs: object) -> object:
        with self._session.running(previewing=True):
            return self._session.target(*args, **kwargs)

    def _add(self, kind: str, name: str, actual: Tensor, expected: Tensor) -> None:
        direction = "backward" if kind in (GRADIENT, MODULE_GRADIENT) else "forward"
        measure = self.measures.setdefault((kind, name), Measure(name, kind, self._session.settings.dtype))
        self.ran_low |= actual.dtype in LOW_DTYPES and actual.dtype != expected.dtype
        if measure.add(actual, expected):  # in an input, it arose in the code that called the module
            self.first_non_finite.setdefault(direction, name.rpartition(".")[0] if kind == INPUT else name)

    def _add_integers(self, ours: Outcome, fp32: Outcome) -> None:
        for name, wanted in fp32.outputs.items():
            if not (wanted.is_floating_point() or wanted.is_complex()):
                actual = ours.outputs.get(name)
                is_alike = actual is not None and actual.shape == wanted.shape
                self.changed_integers += int((wanted != actual).sum()) if is_alike else wanted.numel()  # type: ignore[attr-defined]
                self.integers += wanted.numel()

    def _add_converted(self, sample: Sample, fp32: Outcome) -> None:
        """Measure `model.to(dtype)`, unless that has failed before."""
        if self._converted is None:
            return
        dtype, method = self._session.settings.dtype, self._method
        batch = sample.batch.map(lambda tensor: tensor.to(dtype) if tensor.dtype == torch.float32 else tensor)
        try:
            with State.current().off().installed():
                call = getattr(self._converted.model, method) if method else self._converted.model
                outcome = self._converted.run(call, dataclasses.replace(sample, batch=batch))
        except Exception:  # many models make float32 tensors of their own
            self._converted, self.converted_errors = None, []
        else:
            self.converted_errors.append(distances.worst_error(outcome.outputs, fp32.outputs))

    @contextlib.contextmanager
    def _eager_autocast(self) -> Iterator[None]:
        if (device := self._session.settings.rulebook.simulated) is not None:
            own = self._session.settings.with_policy(default_policy(device, quiet=True))
            with self._session.succeeded_by(self._reference.model, own).running(previewing=True):
                yield
            return
        call = context.Call(self._session.settings.rulebook)  # only in a call is the fused encoder path off
        with self._session.settings.block(previewing=True), context.no_fast_path.applied(), context.active.set(call):
            yield


@contextlib.contextmanager
def _watching(model: nn.Module, visit: Callable[[Key, Tensor], None]) -> Iterator[None]:
    """Show `visit` the inputs and outputs of each submodule, and later the gradients of the outputs."""
    calls: collections.Counter[tuple[str, str]] = collections.Counter()

    def show(kind: str, path: str, values: object) -> None:
        calls[kind, path] += 1
        for place, value in enumerate(tensor for tensor in tensors.tensors_in(values) if tensor.is_floating_point()):
            visit((kind, path, calls[kind, path], place), value)
            if kind == MODULE and value.requires_grad and not value.is_leaf:
                value.register_hook(
                    functools.partial(_visit_gradient, visit, (MODULE_GRADIENT, path, calls[kind, path], place))
                )

    with boundaries.watching(model, functools.partial(show, INPUT), functools.partial(show, MODULE)):
        yield


def _visit_gradient(visit: Callable[[Key, Tensor], None], key: Key, gradient: Tensor | None) -> None:
    if gradient is not None:
        visit(key, gradient)
