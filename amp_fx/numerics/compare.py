"""`compare`: a transformed module against eager autocast and against float32."""

import collections
import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from tqdm import tqdm

from amp_fx.compat import modules, tensors
from amp_fx.module import away
from amp_fx.module.mixed import MixedModule, module_for, session_of
from amp_fx.module.models import Model, as_module
from amp_fx.numerics import boundaries, samples
from amp_fx.numerics.comparison import Comparison
from amp_fx.numerics.findings import BUFFER, GRADIENT, INPUT, LOSS, MODULE, MODULE_GRADIENT, OUTPUT, Failure, Findings
from amp_fx.numerics.samples import LossFunction, Sample
from amp_fx.numerics.sandbox import Outcome, Sandbox, Way, has_nan
from amp_fx.numerics.statistics import Measure
from amp_fx.policy.rulebook import default_policy
from amp_fx.support import distances, randomness, source, trees
from amp_fx.support.devices import LOW_DTYPES
from amp_fx.support.errors import ArgumentError, first_line, pass_on_interrupt

Key = tuple[str, str, int, int]  # the kind, the module, which of its calls, which of its tensors
_SMALL_UPDATE = 1e-5  # about what Adam adds to a weight, at the learning rate of a fine-tuning


def compare(
    model: Model, mixed: nn.Module, batches: Iterable[object], *, loss_fn: LossFunction | None = None
) -> Comparison:
    """Measure `mixed` against `model` under eager autocast, and against `model` in float32.

    It works on copies, so neither is changed.

    Args:
        model: the model that was transformed. If it has 16-bit weights, a copy of it is widened.
        mixed: a transformed or frozen module, or an applied model.
        batches: each a tensor, a tuple of positional arguments or a mapping of keyword arguments, with any labels.
        loss_fn: `loss_fn(result)`, `loss_fn(result, batch)` or `loss_fn(result, labels)`. With it, gradients are
            measured too.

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
    comparer, total = None, len(batches) if hasattr(batches, "__len__") else None  # type: ignore[arg-type]
    with randomness.private():  # a DataLoader draws a seed
        given = samples.read(batches, "batches", session.forward, loss_fn)
        for sample in tqdm(given, "compare", total, leave=False, unit="batch", disable=None):
            comparer = comparer or _Comparer(model, mixed, loss_fn, sample)
            comparer.add(sample)
    assert comparer is not None
    for name in comparer.singles.collapses():
        comparer.found.measures[OUTPUT, name].is_collapsed = True
    if not comparer.ran_low:
        source.warn(
            "Nothing ran in low precision, so this compares fp32 with itself. "
            f"Are the tensors on {session.settings.device}, and is casting enabled?"
        )
    return Comparison(comparer.found)


class _Comparer:
    def __init__(self, model: Model, mixed: nn.Module, loss_fn: LossFunction | None, first: Sample) -> None:
        (root, method), original = as_module(model), session_of(mixed)
        settings = dataclasses.replace(original.settings, keep_io_types=bool(original.settings.keep_io_types))
        self.found = Findings(settings.dtype, settings.device, not settings.rulebook.is_native, original.is_flat)
        self.found.other_dtypes = settings.rulebook.dtypes
        if original.is_away(first.parts.arguments):
            self.found.notice = away.notice(settings.device)
            settings = away.simulated(settings, root, first.parts.arguments, "compare")
        elif original.is_applied and not settings.asks_for_graphs:
            settings = dataclasses.replace(settings, capture=False)
        self._plain = Sandbox(root, method, loss_fn)
        self._reference = self._plain.in_float32()
        self._ours = self._plain if original.model is root else Sandbox(original.model, method, loss_fn)
        # A model that is in the low dtype already needs no second copy.
        is_low = (
            all(weight.dtype == settings.dtype for weight in root.parameters()) and self._reference is not self._plain
        )
        self._converted: Sandbox | None = Sandbox(root, method, dtype=settings.dtype, shares_weights=is_low)
        self._session = original.derived(self._ours.model, settings)
        self._mixed = module_for(self._session, like=mixed)
        own_table = default_policy(original.settings.device, quiet=True)
        self._autocast = original.succeeded_by(self._plain.model, settings.with_policy(own_table))
        self.ran_low, self.singles = False, distances.SingleScores()
        self.found.own_faults += [f"the buffer {name} is not finite to begin with" for name in _spoilt_buffers(root)]
        if loss_fn is not None:
            self.found.stuck_weights = _stuck_weights(root)

    def add(self, sample: Sample) -> None:
        expected: dict[Key, Tensor] = {}
        keep = functools.partial(
            _watching, self._reference.model, lambda key, value: expected.__setitem__(key, value.detach().clone())
        )
        fp32 = self._reference.run_fp32(sample, Way(watching=keep))
        self._plain.needs_grad = self._ours.needs_grad = self._reference.needs_grad
        self._note_own_faults(sample, fp32)
        ours = self._attempt(self._ours.run_with_scaler, sample, Way(self._session, self._mixed), fp32.buffers)
        scale = ours.scale if isinstance(ours, Outcome) else 1.0
        self._add_modules(sample, expected, scale)
        self._add_converted(sample, fp32)
        if isinstance(ours, Failure):
            self.found.failure, self.found.bit_equal, self.ran_low = self.found.failure or ours, False, True
            self.found.batch_errors.append(float("inf"))
            return
        # A policy can mend a model that plain autocast cannot run.
        autocast = self._attempt(self._plain.run, sample, Way(self._autocast, scale=scale), fp32.buffers)
        self.found.bit_equal &= isinstance(autocast, Outcome) and trees.same_bits(ours.tensors, autocast.tensors)
        if scale < 1:
            self.found.settled_scale = min(self.found.settled_scale or ours.users_scale, ours.users_scale * scale)
        for kind, actual, wanted in (
            (OUTPUT, ours.outputs, fp32.outputs),
            (BUFFER, ours.buffers, fp32.buffers),
            (GRADIENT, ours.gradients, fp32.gradients),
        ):
            for name in [name for name in wanted if name in actual and wanted[name].is_floating_point()]:
                self._add(kind, name, actual[name], wanted[name])
        self.found.batch_errors.append(distances.worst_error(ours.outputs, fp32.outputs))
        self._add_integers(ours, fp32)
        self.singles.add(ours.outputs, fp32.outputs)
        if ours.loss is not None and fp32.loss is not None and ours.users_scale == 1 and not has_nan(ours.outputs):
            self.found.loses_loss |= bool(fp32.loss.isfinite() & ~ours.loss.isfinite())
        self.ran_low |= not trees.same_bits(ours.outputs, fp32.outputs)

    def _attempt(self, run: Callable[..., Outcome], sample: Sample, *arguments: object) -> Outcome | Failure:
        """The sample has run in float32, so any error is one of precision."""
        try:
            return run(sample, *arguments)
        except Exception as error:
            pass_on_interrupt(error)
            paths = {id(module): path for path, module in self._ours.model.named_modules()}
            owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
            module = next((paths[owner] for owner in reversed(owners) if owner in paths), "")
            if any(frame.f_code is samples.loss_of.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
                module = module or LOSS
            line = source.of_stack(traceback.extract_tb(error.__traceback__))
            return Failure(str(sample), module, first_line(error), str(line))

    def _note_own_faults(self, sample: Sample, fp32: Outcome) -> None:
        arguments = sample.parts.arguments
        is_given = has_nan(trees.named((arguments.args, arguments.kwargs, sample.parts.labels)))
        if is_given or has_nan(fp32.tensors | trees.named(fp32.loss)):
            cause = "holds NaN or inf" if is_given else "gives NaN or inf in float32 too"
            self.found.own_faults.append(f"{sample} {cause}")
            source.warn(f"The fp32 run itself gives NaN for {sample}, or is given it. Those values are not measured.")

    def _add_modules(self, sample: Sample, expected: dict[Key, Tensor], scale: float) -> None:
        """Hooks would change the graphs, so modules are watched in a run that makes the same casts eagerly."""

        def measure(key: Key, value: Tensor) -> None:
            if key in expected:
                is_scaled = key[0] == MODULE_GRADIENT and scale != 1
                self._add(
                    key[0], key[1], value.detach().float() / scale if is_scaled else value.detach(), expected.pop(key)
                )

        def note_peak(gradients: tuple[Tensor | None, ...]) -> None:
            for gradient in gradients:
                if gradient is not None and gradient.dtype == torch.float16 and not gradient.is_sparse:
                    self.found.gradient_peak = max(self.found.gradient_peak, tensors.peak(gradient) / scale)

        def watch_nodes(loss: Tensor) -> None:
            for node in tensors.nodes_behind(loss):
                hooks.enter_context(node.register_prehook(note_peak))

        watching = functools.partial(_watching, self._ours.model, measure)
        with contextlib.ExitStack() as hooks:
            self._attempt(
                self._ours.run, sample, Way(self._session, None, watching, before_backward=watch_nodes, scale=scale)
            )

    def _add(self, kind: str, name: str, actual: Tensor, expected: Tensor) -> None:
        low = actual.dtype if actual.dtype in self.found.other_dtypes else self.found.dtype
        measure = self.found.measures.setdefault((kind, name), Measure(name, kind, low))
        self.ran_low |= actual.dtype in LOW_DTYPES and actual.dtype != expected.dtype
        measure.is_collapsed |= kind == OUTPUT and bool(distances.collapse(actual, expected))
        measure.has_vanished |= kind == GRADIENT and distances.has_vanished(actual, expected)
        if measure.add(actual, expected):
            direction = "backward" if kind in (GRADIENT, MODULE_GRADIENT) else "forward"
            # In an input, it arose in the code that called the module. In a buffer, in the module that holds it.
            place = name.rpartition(".")[0] if kind in (INPUT, BUFFER) else name
            self.found.first_non_finite.setdefault(direction, place)

    def _add_integers(self, ours: Outcome, fp32: Outcome) -> None:
        for name, wanted in fp32.outputs.items():
            if not (wanted.is_floating_point() or wanted.is_complex()):
                actual = ours.outputs.get(name)
                is_alike = actual is not None and actual.shape == wanted.shape
                self.found.changed_integers += int((wanted != actual).sum()) if is_alike else wanted.numel()  # type: ignore[attr-defined]
                self.found.integers += wanted.numel()

    def _add_converted(self, sample: Sample, fp32: Outcome) -> None:
        """Measure `model.to(dtype)`, unless that has failed before. Many models make float32 tensors of their own."""
        if self._converted is not None:
            self._converted.needs_grad = self._reference.needs_grad and not fp32.gradients
            if isinstance(outcome := self._attempt(self._converted.run, sample, Way()), Outcome):
                error = distances.worst_error(outcome.outputs, fp32.outputs)
                self.found.converted_error = max(self.found.converted_error or 0.0, error)
            else:
                self._converted = self.found.converted_error = None


def _spoilt_buffers(model: nn.Module) -> list[str]:
    """An infinity may be meant, as a mask or as the start of a running minimum, but not in a norm."""
    return [
        name
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(path, recurse=False)
        if tensors.has_plain_memory(buffer)
        and (buffer.isnan().any() or (isinstance(module, modules.NORM) and buffer.isinf().any()))
    ]


def _stuck_weights(model: nn.Module) -> dict[torch.dtype, float]:
    """The share of the trainable values that a small update leaves as they are, for each 16-bit dtype."""
    trainable = [weight.detach() for weight in model.parameters() if weight.requires_grad]
    stuck: collections.Counter[torch.dtype] = collections.Counter()
    for weight in trainable:
        if weight.dtype in LOW_DTYPES:
            stuck[weight.dtype] += int((weight + _SMALL_UPDATE == weight).sum())
    return {dtype: count / sum(weight.numel() for weight in trainable) for dtype, count in stuck.items() if count}


@contextlib.contextmanager
def _watching(model: nn.Module, visit: Callable[[Key, Tensor], None]) -> Iterator[None]:
    """Show `visit` the inputs and outputs of each submodule, and later the gradients of the outputs."""
    calls: collections.Counter[object] = collections.Counter()

    def show(kind: str, path: str, values: object) -> None:
        calls[kind, path] += 1
        for place, value in enumerate(tensor for tensor in tensors.tensors_in(values) if tensor.is_floating_point()):
            visit((kind, path, calls[kind, path], place), value)
            if kind == MODULE and value.requires_grad and not value.is_leaf:
                value.register_hook(functools.partial(show_gradient, path, (calls[kind, path], place)))

    def show_gradient(path: str, output: tuple[int, int], gradient: Tensor | None) -> None:
        calls[path, output] += 1  # a gradient penalty goes backward twice
        if gradient is not None:
            visit((MODULE_GRADIENT, path, hash(output), calls[path, output]), gradient)

    with boundaries.watching(model, functools.partial(show, INPUT), functools.partial(show, MODULE)):
        yield
