"""One graph from Dynamo: how it is lowered, and how it runs."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx, nn

from amp_fx.capture import flat_graphs
from amp_fx.capture.breaks import GraphFailed
from amp_fx.capture.dynamo import frontend
from amp_fx.capture.dynamo.tracing import Tracing
from amp_fx.compat import dispatcher, graphs, modules, switches, tensors
from amp_fx.passes import marks, peephole
from amp_fx.passes.lower import Argument, Attribute, Constant, Input, Output, Result, Signature, Target, Traced, lower
from amp_fx.passes.regions import CallSite
from amp_fx.passes.sharing import Form
from amp_fx.policy.settings import Settings
from amp_fx.runtime import context
from amp_fx.runtime.frozen_weights import FrozenWeights
from amp_fx.runtime.weights import plain_of
from amp_fx.support import copies, trees
from amp_fx.support.batches import Batch
from amp_fx.support.errors import is_worth_a_plain_run

Block = Callable[[], AbstractContextManager[object]]

_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Span:
    """The part of a call that one graph holds."""

    root: str  # the module in which it starts
    batch: Batch | None  # the arguments, if it is all of that module's call
    tracing: Tracing


class Captured:
    """One graph that Dynamo captured, lowered and ready to run. Every tensor that it reads is an input."""

    def __init__(
        self,
        module: fx.GraphModule,
        examples: list[object],
        span: Span,
        model: nn.Module,
        settings: Settings,
        frozen: FrozenWeights | None,
        form: Form,
        backend: frontend.Backend | None,
    ) -> None:
        self.root, self.is_whole, self._frozen = span.root, span.batch is not None, frozen
        self.fake_outputs: Sequence[object] = graphs.values_in(module.graph.output_node().args[0])
        self.changed_objects = frontend.objects_with_side_effects()
        self.io_dtypes: list[torch.dtype] | None = None  # what the model gives without casting, once that is known
        self._shares_casts = form.shares_weights
        self._may_run_again = span.tracing.is_call
        given = [span.tracing.frozen_weights.get(id(example), example) for example in examples]
        self.needs_grad = frozen is None or frozen.needs_grad(given)
        _name_modules(module, model, span.root)
        flat_graphs.restore_origins(module.graph.nodes, model)
        signature = _signature(module.graph, given, model, span.batch)
        target = (
            Target(form, recomputes=settings.recompute)
            if frozen is None
            else self._folding(frozen, form, given, signature)
        )
        pairs, is_weight = (
            zip(given, signature.inputs, strict=True),
            context.Call(settings.rulebook, model=model).is_weight,
        )
        weights = [traced.value for real, traced in pairs if isinstance(real, Tensor) and is_weight(real)]
        traced = Traced(module.graph, module, CallSite.current(), signature, weights=tensors.tensors_in(weights))
        self.lowered = lower(traced, settings.rulebook, target)
        span.tracing.definitions.reads_backends |= backend is not None or any(map(_has_backends, module.graph.nodes))
        self._backends = switches.backends() if span.tracing.definitions.reads_backends else None
        kept = self.lowered.folding.kept if self.lowered.folding else []
        self._kept_weights = [place for place, index in enumerate(kept) if given[index] is not examples[index]]
        self._compiled = None if backend is None else self._handed_to(backend, module, examples, given)

    def _folding(self, frozen: FrozenWeights, form: Form, given: list[object], signature: Signature) -> Target:
        inputs = list(enumerate(zip(given, signature.inputs, strict=True)))
        fixed = {
            place: real
            for place, (real, traced) in inputs
            if isinstance(real, Tensor) and tensors.has_fixed_shape(traced.value)
        }
        lasting = [
            place for place, (_, traced) in inputs if self.is_whole and isinstance(traced.origin, Attribute | Constant)
        ]
        rounded = {place: weight for place, tensor in fixed.items() if (weight := frozen.rounded(tensor))}
        frozen.warn_of_outsiders(
            traced.origin.value for traced in signature.inputs if isinstance(traced.origin, Constant)
        )
        return Target(form, constant_inputs=frozen.constant_inputs(fixed, lasting), rounded_inputs=rounded)

    @property
    def runs_alone(self) -> bool:
        """Whether it needs no autocast block around it, and no backend."""
        lowered = self.lowered
        return self._compiled is None and lowered.final_state is lowered.site.state and not lowered.opaque_nodes()

    def run(self, without_casting: Block, *given: object) -> Sequence[object]:
        """The outputs, computed with autocast off."""
        lowered, inference = self.lowered, torch.is_inference_mode_enabled()
        if self._shares_casts and (call := context.active.value) is not None:
            call.casts.follow_autocast()
        with without_casting():
            try:
                inputs: Sequence[object] = given
                if (folding := lowered.folding) is not None and self._frozen is not None:
                    inputs = [*map(given.__getitem__, folding.kept)]
                    for place in self._kept_weights:
                        inputs[place] = plain_of(inputs[place])  # type: ignore[arg-type]
                    inputs += self._frozen.constants(folding.recipe, given)
                outputs = (self._compiled or lowered.function)(*inputs)
                if self._compiled is not None and folding is not None and self._frozen is not None:
                    self._frozen.forgive_reads(folding.recipe)
            except BaseException as error:
                # The graph's inference_mode ends with its variable, and then puts back the keys of this block.
                if torch.is_inference_mode_enabled() != inference:
                    traceback.clear_frames(error.__traceback__)
                torch.set_grad_enabled(lowered.site.grad)  # a graph has no `finally` around its blocks
                if self._backends is not None:
                    switches.restore_attention(self._backends)
                if self._may_run_again and is_worth_a_plain_run(error) and not lowered.writes_to_inputs:
                    raise GraphFailed from None
                raise
        if lowered.final_state is not lowered.site.state:
            lowered.final_state.install(over=lowered.site.state)
        return outputs  # type: ignore[return-value]

    def prepare(self, given: Sequence[object]) -> None:
        """Get ready to run on these inputs. Casting must be off."""
        if self.lowered.folding is not None and self._frozen is not None:
            self._frozen.prepare(self.lowered.folding.recipe, given)

    def learn_result(
        self, outputs: Sequence[object], batch: Batch, result: object, *, mutated_python_state: bool
    ) -> None:
        """Complete the signature, once Dynamo has built the model's `result` from the graph's `outputs`."""
        produced = {id(output): Output(place) for place, output in reversed(list(enumerate(outputs)))}
        leaves, tree = tensors.tree_flatten(result)
        given = _arguments(batch)
        found = [produced.get(id(leaf)) or given.get(id(leaf)) or leaf for leaf in leaves]
        signature = self.lowered.signature
        stands_alone = (
            self.changed_objects is not None
            and not mutated_python_state
            and all(isinstance(leaf, (Output, Argument, *_LITERALS)) for leaf in found)
            and all(produced[id(output)] in found for output in outputs)
            and all(given.origin or not isinstance(given.value, Tensor) for given in signature.inputs)
        )
        described = Result(found if stands_alone else None, tree, trees.dtypes(result))
        self.lowered = replace(self.lowered, signature=replace(signature, result=described))

    def _handed_to(
        self, backend: frontend.Backend, traced: fx.GraphModule, examples: list[object], given: list[object]
    ) -> Callable[..., object]:
        """Let the user's `torch.compile` backend compile the rewritten graph."""
        with dispatcher.without_casting():
            peephole.drop_decided(self.lowered.body)
            module = graphs.with_graph(self.lowered.owner, self.lowered.body)
            if (folding := self.lowered.folding) is not None and self._frozen is not None:
                constants = list(map(frontend.as_static_input, self._frozen.constants(folding.recipe, given)))
                examples = [*(examples[place] for place in folding.kept), *constants]
                module = frontend.with_static_inputs(module, traced, len(constants))
            return backend(module, examples)


def _has_backends(node: fx.Node) -> bool:
    """Whether a backend's switch may bear on the layout of this call's result, or on how it was opened up."""
    is_opened = isinstance(node.target, dispatcher.Op | dispatcher.HigherOrderOp) or node.op == "get_attr"
    return is_opened or any(tensor.dim() > 2 for tensor in graphs.tensors_of(node)) or "conv" in str(node.target)


def _signature(graph: fx.Graph, examples: list[object], model: nn.Module, batch: Batch | None) -> Signature:
    names = {id(holder[key]): name for name, holder, key in reversed(list(modules.tensor_slots(model)))}
    given = _arguments(batch or Batch())

    def origin(node: fx.Node, example: object) -> Argument | Attribute | Constant | None:
        if not isinstance(example, Tensor) or frontend.stands_for_number(node):
            return None
        if batch is not None and frontend.local_behind(node) in ("args", "kwargs"):
            return given.get(id(example))
        if id(example) in names:
            return Attribute(names[id(example)])
        return None if batch is None else Constant(example)

    placeholders = list(zip(graph.find_nodes(op="placeholder"), examples, strict=True))
    inputs = tuple(Input(node.name, graphs.value_of(node), origin(node, each)) for node, each in placeholders)
    fakes = {id(example): graphs.value_of(node) for node, example in placeholders}

    def described(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return fakes[id(leaf)] if id(leaf) in fakes else copies.shape_only(leaf)
        return leaf if isinstance(leaf, _LITERALS) else ...  # an object, which is not kept alive

    return Signature(inputs, Batch(*tensors.tree_map(described, (batch.args, batch.kwargs))) if batch else Batch())


def _arguments(batch: Batch) -> dict[int, Argument]:
    paths, _ = tensors.tree_flatten_with_path((batch.args, batch.kwargs))
    return {id(leaf): Argument(path) for path, leaf in reversed(paths) if isinstance(leaf, Tensor)}


def _name_modules(module: fx.GraphModule, model: nn.Module, root: str) -> None:
    """Dynamo's paths start at a local variable, but it also notes the id of each module."""
    paths = {id(module): path for path, module in model.named_modules()}
    for node in graphs.all_nodes(module):
        stack = reversed(graphs.module_stack(node))
        known = (path if key is None else paths[key] for key, path in stack if key is None or key in paths)
        marks.set_module(node, next(known, root))
