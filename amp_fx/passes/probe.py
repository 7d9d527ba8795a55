"""Learns what one node does, by running it on fake tensors: the rules it reaches, and what it writes to."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any, Never, NoReturn

import torch
from torch import Tensor, fx

from amp_fx.compat import dispatcher, graphs, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.passes.regions import CallSite
from amp_fx.policy import products, rules
from amp_fx.policy.products import Float8Product
from amp_fx.policy.rulebook import Rulebook, Verdict
from amp_fx.policy.rules import CallInstead, CastOperands, Rule
from amp_fx.runtime import context, eager
from amp_fx.runtime.context import Call, Handler, PassOn
from amp_fx.support.devices import FLOAT8
from amp_fx.support.errors import AmpFxError, first_line, pass_on_interrupt
from amp_fx.support.invocation import Invocation, count_flops

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


@dataclass
class Hit:
    """An operator with a rule, reached from the node."""

    op: Op
    verdict: Verdict
    device: str
    enabled: bool
    casts: list[tuple[Tensor, torch.dtype]] = field(default_factory=list)  # in the order they are made
    cached: bool = True  # whether weights go through autocast's cache
    overload: Op | None = None
    result_dtype: torch.dtype | None = None  # some registered kernels cast the result back
    given: list[Tensor] = field(default_factory=list)
    statistics: list[Tensor] = field(default_factory=list)
    result: object = None
    product: Float8Product | None = None
    obstacle_to_float8: str = ""

    @property
    def changes_call(self) -> bool:
        """Whether the rule changes the call, which it does not if all is already as it wants."""
        return bool(self.casts or self.overload or self.result_dtype or self.product)


@dataclass
class Observation:
    """What a node did. Positions count its node arguments, in the order of `operands`."""

    inputs: list[object]
    hits: list[Hit] = field(default_factory=list)
    obstacle: str = ""  # why the node cannot be made explicit
    result: object = None
    writes: frozenset[int] = frozenset()
    pure: bool = False
    is_random: bool = False
    returns_its_cast: bool = False
    flops: dict[torch.dtype, int] = field(default_factory=dict)

    @property
    def direct_hit(self) -> Hit | None:
        """The one operator that the node is no more than a spelling of."""
        if len(self.hits) != 1:
            return None
        hit = self.hits[0]
        passed = [id(value) for value in self.inputs if isinstance(value, Tensor)]
        same_inputs = sorted(passed) == sorted(map(id, hit.given))
        same_result = list(map(id, tensors.tree_leaves(self.result))) == list(map(id, tensors.tree_leaves(hit.result)))
        return hit if same_inputs and same_result else None


def operands(node: fx.Node) -> list[fx.Node]:
    """Each use of another node among the arguments of `node`."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)  # type: ignore[arg-type]
    return found


def invoke(node: fx.Node, values: list[object], **extra: object) -> object:
    """Call the target of `node`, with `values` for its `operands`."""
    remaining = iter(values)
    args, kwargs = _thawed(graphs.values_in((node.args, node.kwargs), lambda _: next(remaining)))
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs | extra)
    return node.target(*args, **kwargs | extra)


def _thawed(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _thawed(item) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(_thawed, value))
    return value


def signature(node: fx.Node, describe: Callable[[object], object]) -> tuple[object, str]:
    """A key shared by nodes that make the same call, on values that `describe` finds alike."""
    distinct: dict[fx.Node, int] = {}

    def entry(operand: fx.Node) -> object:
        return distinct.setdefault(operand, len(distinct)), tensors.tree_map(describe, graphs.value_of(operand))

    return node.target, repr(graphs.values_in((node.args, node.kwargs), entry))


class Prober:
    """Probes with concrete sizes, where PyTorch runs the same C++ as in eager mode. Results are memoised."""

    def __init__(self, rulebook: Rulebook, weights: Container[int] = ()) -> None:
        self._rulebook, self._weights = rulebook, weights  # by storage
        self._mode = tensors.new_fake_mode()
        self._seen: dict[object, Observation] = {}

    def observe(self, node: fx.Node, site: CallSite, **extra: object) -> Observation:
        """What `node` does at `site`, with `extra` keyword arguments added."""
        key = (signature(node, concrete_description), site, repr(extra), self.weights_among(node))
        if key not in self._seen:
            self._seen[key] = self._run(node, site, extra)
        return self._seen[key]

    def weights_among(self, node: fx.Node) -> tuple[int, ...]:
        """The positions of the `operands` that are weights, or are in the memory of one, if float8 has to know."""
        given = enumerate(operands(node)) if self._weights else ()
        return tuple(
            place for place, operand in given if any(map(self._weights.__contains__, graphs.storages_of(operand)))
        )

    @contextlib.contextmanager
    def at(self, site: CallSite, handler: Handler = eager.under_tracer) -> Iterator[None]:
        """Run fake tensors as they would run at `site`."""
        call = context.Call(self._rulebook, scope=site.overrides, handler=handler)
        with warnings.catch_warnings(), torch.set_grad_enabled(site.grad), context.running(call, site.state):
            warnings.simplefilter("ignore")
            yield

    def _run(self, node: fx.Node, site: CallSite, extra: dict[str, object]) -> Observation:
        seen = Observation([])
        log = _OperatorLog()
        try:
            with self._mode, tensors.cpp_dispatcher():
                fresh = functools.cache(lambda operand: tensors.tree_map(concrete_copy, graphs.value_of(operand)))
                seen.inputs = [fresh(operand) for operand in operands(node)]
                weights = tensors.tensors_in([seen.inputs[place] for place in self.weights_among(node)])
                with self.at(site, _Observer(seen, log, {*map(tensors.storage_id, weights)})), log:
                    seen.result = invoke(node, seen.inputs, **extra)
        except AmpFxError:
            raise
        except Exception as error:
            pass_on_interrupt(error)
            seen.obstacle = f"it does not run on fake tensors ({first_line(error)})"
            seen.writes = frozenset(range(len(operands(node))))
            return seen
        written = log.written | {tensors.storage_id(tensor) for hit in seen.hits for tensor in hit.statistics}
        seen.writes = frozenset(
            position
            for position, value in enumerate(seen.inputs)
            if written.intersection(map(tensors.storage_id, tensors.tensors_in(value)))
        )
        seen.pure = log.pure and not seen.writes
        seen.flops, seen.is_random = log.flops, log.is_random
        if any(
            hit.op is _ATTENTION for hit in seen.hits
        ):  # whichever kernel is picked, and however wide that is inside
            seen.flops = {tensors.tensors_in(seen.result)[0].dtype: sum(log.flops.values())}
        if seen.direct_hit and seen.direct_hit.product:
            seen.flops = {FLOAT8: sum(log.flops.values())}
        copies = {tensors.storage_id(copy) for _, copy in log.copies}
        seen.returns_its_cast = any(tensors.storage_id(tensor) in copies for tensor in tensors.tensors_in(seen.result))
        return seen


def concrete_description(value: object) -> object:
    """A key that is equal for two values of which `concrete_copy` makes the same."""
    if not isinstance(value, Tensor):
        return tensors.example_number(value)
    if value.layout != torch.strided or value.is_nested:
        return id(value)
    numbers = [tensors.example_number(size) for size in (*value.shape, *value.stride())]
    return f"{value.dtype} {value.device} {value.requires_grad} {numbers}"


def concrete_copy(value: object, requires_grad: bool | None = None) -> object:
    """A new value like a traced one, with the sizes that it had at capture."""
    if not isinstance(value, Tensor):
        return tensors.example_number(value)
    if value.layout != torch.strided:
        raise NotImplementedError(f"a {value.layout} tensor")
    shape, strides = ([tensors.example_number(size) for size in sizes] for sizes in (value.shape, value.stride()))
    with torch.inference_mode(False):
        copy = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
        # Not a leaf, since the node may write to it.
        is_tracked = value.requires_grad if requires_grad is None else requires_grad and value.is_floating_point()
        return tensors.as_non_leaf(copy) if is_tracked else copy


class _OperatorLog(tensors.TorchDispatchMode):
    """Watches the operators that reach a kernel, and reads their schemas."""

    def __init__(self) -> None:
        super().__init__()
        self.written: set[int] = set()
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.flops: dict[torch.dtype, int] = {}
        self.pure, self.is_random = True, False

    def __torch_dispatch__(
        self, op: Op, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        invocation = Invocation(op, args, kwargs or {})
        result = invocation()
        if op.namespace == "prim":
            return result
        named = invocation.named()
        mutated = [
            named.get(argument.name)
            for argument in dispatcher.schema(op).arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.written.update(map(tensors.storage_id, tensors.tensors_in([mutated, invocation.updated_statistics()])))
        is_idle = "dropout_p" in dispatcher.argument_names(op) and not named.get("dropout_p")
        self.is_random |= (
            torch.Tag.nondeterministic_seeded in op.tags and not is_idle and named.get("train") is not False
        )
        self.pure &= op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
        if op is graphs.TO_COPY:
            self.copies.append((args[0], result))
        count_flops(self.flops, invocation, result)
        return result


def _refuse_effect(effect: Never, op: Op) -> NoReturn:
    """Raise for an effect that no `Hit` can record, whose call would otherwise stay as it is."""
    raise AmpFxError(f"amp_fx cannot write the effect {type(effect).__name__} on {op} into a graph.")


class _Observer:
    """Takes the place of the intercepting kernel, and records what it would do."""

    def __init__(self, seen: Observation, log: _OperatorLog, weights: Container[int]) -> None:
        self._seen, self._log, self._weights = seen, log, weights
        self._arrivals: list[tuple[Invocation, object]] | None = None

    def __call__(self, call: Call, invocation: Invocation, pass_on: PassOn) -> object:
        op, device = invocation.op, eager.device_of(invocation)
        if self._arrivals is not None:  # inside a registered kernel
            result = pass_on(True)
            self._arrivals.append((invocation, result))
            return result
        if device is None:
            return pass_on(True)
        enabled = torch.is_autocast_enabled(device)
        verdict = call.rulebook.verdict(op, device, call.scope)
        if verdict is None:
            if enabled and call.rulebook.hides_calls(op, device):
                self._seen.obstacle = eager.hidden_reason(dispatcher.packet_name(op))
            return pass_on(False)
        hit = Hit(op, verdict, device, enabled, given=list(invocation.tensors()))
        hit.statistics = invocation.updated_statistics()
        self._seen.hits.append(hit)
        if enabled and verdict.rule is None:
            hit.result = self._follow_kernel(hit, invocation, pass_on)
            return hit.result
        rule = verdict.rule if enabled and verdict.rule else Rule.KEEP
        low = verdict.low_dtype(torch.get_autocast_dtype(device))
        effect = rules.effect_of(rule, invocation, device, low)
        if enabled and verdict.dtype == FLOAT8:
            found = products.in_float8(
                invocation, device, low, lambda given: tensors.storage_id(given) in self._weights
            )
            effect, hit.obstacle_to_float8 = (effect, found) if isinstance(found, str) else (found, "")

        def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            hit.casts.append((tensor, dtype))
            return tensor.to(dtype)

        match effect:
            case CallInstead(other):
                hit.overload = other.op
            case Float8Product():
                hit.product = effect
            case CastOperands() | None:
                pass  # `cast` records all that they do
            case _:
                _refuse_effect(effect, op)
        hit.result = eager.apply(effect, invocation, device, cast)
        return hit.result

    def _follow_kernel(self, hit: Hit, invocation: Invocation, pass_on: PassOn) -> object:
        """Describe a kernel that no row describes, provided that it only casts and calls its operator."""
        start, self._arrivals = len(self._log.copies), []
        result = pass_on(True)
        arrivals, self._arrivals = self._arrivals, None
        copies = self._log.copies[start:]
        origin = {id(copy): original for original, copy in copies}
        inner, returned = arrivals[-1] if arrivals else (None, None)

        def plain(call: Invocation) -> list[object]:
            leaves = tensors.tree_leaves(call.named())
            return [id(origin.get(id(leaf), leaf)) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        recast = result.dtype if isinstance(result, Tensor) and origin.get(id(result)) is returned else None
        same_result = list(map(id, tensors.tree_leaves(result))) == list(map(id, tensors.tree_leaves(returned)))
        if inner is None or inner.op is not hit.op or plain(inner) != plain(invocation) or not (recast or same_result):
            self._seen.obstacle = f"the autocast kernel of {hit.op} does more than cast"
            return result
        arrived = set(map(id, inner.tensors())) - set(map(id, hit.given))
        hit.casts = [(original, copy.dtype) for original, copy in copies if id(copy) in arrived]
        hit.result_dtype = recast
        hit.cached = not dispatcher.has_python_autocast_kernel(hit.op, hit.device)
        return result
