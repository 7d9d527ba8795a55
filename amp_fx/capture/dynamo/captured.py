"""One graph from Dynamo: how it is lowered, and how it runs."""

import functools
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx, nn

from amp_fx.capture import origins
from amp_fx.capture.dynamo import frontend, patches
from amp_fx.capture.dynamo.cache import CompiledFrame
from amp_fx.compat import dispatcher, graphs, modules, switches, tensors
from amp_fx.passes import marks, peephole
from amp_fx.passes.lower import Traced, lower
from amp_fx.passes.regions import Site
from amp_fx.passes.sharing import Form
from amp_fx.passes.signature import Argument, Attribute, Constant, Input, Output, Result, Signature
from amp_fx.policy.settings import Settings
from amp_fx.runtime.weights import Weights
from amp_fx.support import copies, trees
from amp_fx.support.batches import Batch
from amp_fx.support.threads import OnePerThread

Block = Callable[[], AbstractContextManager[object]]

_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Frame:
    """The part of a call that one graph holds."""

    root: str  # the module in which it starts
    batch: Batch | None  # the arguments, if it is all of that module's call
    tracing: patches.Tracing


class Captured:
    """For a backend of Dynamo's to make. Dynamo passes every tensor that the graph reads as an input."""

    def __init__(
        self,
        module: fx.GraphModule,
        examples: list[object],
        frame: Frame,
        settings: Settings,
        form: Form,
        weights: Weights,
        backend: frontend.Backend | None,
    ) -> None:
        self.root, self.is_whole = frame.root, frame.batch is not None
        self.fake_outputs: Sequence[object] = graphs.values_in(module.graph.output_node().args[0])
        self.changed_objects = frontend.objects_with_side_effects()
        self.frame: CompiledFrame | None = None  # if a call can go straight to it
        self._switches = switches.current()
        self.needs_grad = weights.needs_grad(examples)
        _name_modules(module, weights.model, frame.root)
        origins.restore(module.graph.nodes, weights.model)
        signature = _signature(module.graph, examples, weights.model, frame.batch)
        static = {
            place: example
            for place, (example, each) in enumerate(zip(examples, signature.inputs, strict=True))
            if isinstance(example, Tensor) and tensors.has_fixed_shape(each.value)
        }
        lasting = [
            place for place, each in enumerate(signature.inputs) if isinstance(each.origin, Attribute | Constant)
        ]
        constant_inputs = weights.constant_inputs(static, lasting if self.is_whole else ())
        rounded = {place: weight for place, each in static.items() if (weight := weights.rounded(each))}
        traced = Traced(module.graph, module, Site.current(), signature)
        self.lowered = lower(
            traced,
            settings.rulebook,
            form,
            constant_inputs=constant_inputs,
            rounded_inputs=rounded,
            recomputes=settings.recompute,
            keeps_round_trips=settings.as_in_format_1,
        )
        self._compiled = None if backend is None else self._handed_to(backend, module, examples, weights)

    def run(self, weights: Weights, without_casting: Block, *given: object) -> Sequence[object]:
        """The outputs, computed with autocast off."""
        lowered, inference = self.lowered, torch.is_inference_mode_enabled()
        try:
            with without_casting():
                inputs: Sequence[object] = given
                if (folding := lowered.folding) is not None:
                    inputs = [*map(given.__getitem__, folding.kept), *weights.constants(folding.recipe, given)]
                outputs = (self._compiled or lowered.function)(*inputs)
        except BaseException as error:
            if torch.is_inference_mode_enabled() != inference:
                traceback.clear_frames(error.__traceback__)  # the graph's inference_mode ends with its variable
            torch.set_grad_enabled(lowered.site.grad)  # a graph has no `finally` around its blocks
            switches.restore_attention(self._switches)
            raise
        if lowered.final_state is not lowered.site.state:
            lowered.final_state.install(over=lowered.site.state)
        return outputs  # type: ignore[return-value]

    def allow_shortcut(self, outcome: frontend.FrameResult, scope: dict[str, object], weights: Weights) -> None:
        """If a failed run changes nothing, so that it can be made again. `scope` has the frame's globals."""
        lowered = self.lowered
        is_plain = self._compiled is None and lowered.final_state is lowered.site.state and not lowered.opaque_nodes()
        if is_plain and not lowered.writes_to_inputs:
            block = OnePerThread(dispatcher.without_casting)
            self.frame = CompiledFrame(outcome, scope, functools.partial(self.run, weights, block.get))

    def learn_result(self, outputs: Sequence[object], batch: Batch, result: object, *, left_traces: bool) -> None:
        """Complete the signature, once Dynamo has built the model's `result` from the graph's `outputs`."""
        produced = {id(each): Output(place) for place, each in reversed(list(enumerate(outputs)))}
        leaves, tree = tensors.tree_flatten(result)
        given = _arguments(batch)
        found = [produced.get(id(leaf)) or given.get(id(leaf)) or leaf for leaf in leaves]
        signature = self.lowered.signature
        stands_alone = (
            self.changed_objects is not None
            and not left_traces
            and all(isinstance(each, (Output, Argument, *_LITERALS)) for each in found)
            and all(produced[id(each)] in found for each in outputs)
            and all(each.origin or not isinstance(each.value, Tensor) for each in signature.inputs)
        )
        described = Result(found if stands_alone else None, tree, trees.dtypes(result))
        self.lowered = replace(self.lowered, signature=replace(signature, result=described))

    def _handed_to(
        self, backend: frontend.Backend, traced: fx.GraphModule, examples: list[object], weights: Weights
    ) -> Callable[..., object]:
        """Let the user's `torch.compile` backend compile the rewritten graph."""
        with dispatcher.without_casting():
            peephole.drop_decided(self.lowered.body)
            module = graphs.with_graph(self.lowered.owner, self.lowered.body)
            if (folding := self.lowered.folding) is not None:
                constants = list(map(frontend.as_static_input, weights.constants(folding.recipe, examples)))
                examples = [*(examples[place] for place in folding.kept), *constants]
                module = frontend.with_static_inputs(module, traced, len(constants))
            return backend(module, examples)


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
    paths = {id(each): path for path, each in model.named_modules()}
    for node in graphs.all_nodes(module):
        stack = reversed(graphs.module_stack(node))
        known = (path if key is None else paths[key] for key, path in stack if key is None or key in paths)
        marks.set_module(node, next(known, root))
