"""The programs that `torch.export` makes: how to read, edit and load them."""

import collections
import contextlib
import inspect
import logging
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn

from amp_fx.compat import dispatcher, graphs, sizes, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.compat.patching import patch

if TYPE_CHECKING:
    import sympy

# For TorchScript, which knows neither `operator.is_` nor `== None`.
UNWRAP_OPTIONAL, IS, IS_NOT = (getattr(torch.ops.aten, name) for name in ("_unwrap_optional", "__is__", "__isnot__"))
SIZE_LIMIT = "amp_fx.size_limit"  # the key under which a check of ours on sizes has its message


def module_of(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """An ordinary module that runs `program`, and that takes other dtypes than it was exported with."""
    module = unlifted = program.module()
    if hasattr(unlifted, "_guards_fn"):  # otherwise its hooks check the shapes of the inputs
        module = fx.GraphModule(unlifted, graphs.copy_of(unlifted.graph))
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            graphs.drop_metadata_assertions(inner.graph.nodes)
            inner.recompile()
    for refusing in ("train", "eval"):
        vars(module).pop(refusing, None)
    return module.train(any(map(is_in_training_mode, module.graph.nodes)))


def is_in_training_mode(node: fx.Node) -> bool:
    """Whether `node` drops values or updates statistics, as it would not after `eval()`."""
    named = _arguments(node)
    return bool(named.get("dropout_p") or (has_training_mode(node) and (named.get("train") or named.get("training"))))


def has_training_mode(node: fx.Node) -> bool:
    """Whether `node` has a flag that `train()` and `eval()` set, and that changes what it does."""
    named = _arguments(node)
    if "running_mean" in named:
        return named["running_mean"] is not None
    return bool({"train", "training"} & named.keys() and named.get("p", named.get("dropout", 1)))


def is_idle_dropout(node: fx.Node) -> bool:
    """Whether `node` is a dropout with a probability of zero."""
    return "train" in (named := _arguments(node)) and named.get("p") == 0


def _arguments(node: fx.Node) -> dict[str, object]:
    names = dispatcher.argument_names(node.target) if isinstance(node.target, Op) else ()
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def argument_names(unlifted: fx.GraphModule) -> list[str]:
    """The names of the arguments of `ExportedProgram.module()`."""
    return unlifted.graph._codegen.pytree_info.orig_args  # type: ignore[attr-defined]


def drop_provenance(program: torch.export.ExportedProgram) -> None:
    """Drop where each node came from.

    That names the author's files, and can outweigh a small model's weights.
    """
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            for key in ("stack_trace", "from_node", "source_fn_stack", "custom", "nn_module_stack", "torch_fn"):
                node.meta.pop(key, None)


@contextlib.contextmanager
def following_outputs(program: torch.export.ExportedProgram) -> Iterator[None]:
    """A block in which the graphs of `program` are edited. Its signature names its outputs."""
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        yield
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            module.recompile()


def forget_least_size(program: torch.export.ExportedProgram, size: sizes.Size) -> None:
    """Drop a lower bound that follows only from the tracer's taking each dynamic size to be at least 2."""
    node: Any = getattr(size, "node", None)
    if sizes.fixed_number(size) is None and (symbol := node.expr) in program.range_constraints:
        known = program.range_constraints[symbol]
        program.range_constraints[symbol] = wider = type(known)(min(known.lower, 2), known.upper)
        if symbol.is_Symbol:
            node.shape_env.var_to_range[symbol] = wider


def allow_inputs(
    program: torch.export.ExportedProgram, traced: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> None:
    """Drop the conditions that would refuse these arguments, for which the program has been found to hold."""
    named = inspect.signature(traced.forward).bind(*args, **kwargs).arguments | kwargs
    scope = {"L": named, "math": math, "torch": torch}
    program._guards_code[:] = [condition for condition in program._guards_code if eval(condition, scope)]
    leaves, found = tensors.tree_leaves((args, kwargs)), dynamic_sizes(program).items()
    given = {size: leaves[index].shape[dim] for size, ((index, dim), *_) in found if size.is_Symbol}
    if (env := _shape_env(program)) is not None:
        env.guards[:] = [guard for guard in env.guards if env.simplify(guard.expr).subs(given) != False]  # noqa: E712


def add_conditions(program: torch.export.ExportedProgram, conditions: Iterable[str]) -> None:
    """Add to the checks of a file."""
    program._guards_code.extend(conditions)


def other_conditions(program: torch.export.ExportedProgram) -> list[str]:
    """The conditions on sizes that are no ranges, in words."""
    import sympy

    inputs, env = user_inputs(program), _shape_env(program)
    found = dynamic_sizes(program).items()
    words = {size: sympy.Symbol(f"{inputs[index].name}.size({dim})") for size, ((index, dim), *_) in found}
    return [str(guard.xreplace(words)) for guard in sizes.guards_on(env, words.keys())] if env else []


def _shape_env(program: torch.export.ExportedProgram) -> Any:
    given = (size for node in user_inputs(program) for tensor in graphs.tensors_of(node) for size in tensor.shape)
    return next((size.node.shape_env for size in given if hasattr(size, "node")), None)


@contextlib.contextmanager
def text_kept_out_of_code(program: torch.export.ExportedProgram) -> Iterator[None]:
    """A block in which `program` lacks its example, if a string in that would end the quotes of PyTorch's checks.

    Without an example, the arguments are checked by hooks, and no code is generated for that.
    """
    example = program.example_inputs
    parts = (
        part for path, leaf in tensors.tree_flatten_with_path(example)[0] for part in (*tensors.key_names(path), leaf)
    )
    if any(isinstance(part, str) and '"' in repr(part) for part in parts):
        program.example_inputs = None
    try:
        yield
    finally:
        program.example_inputs = example


def drop_unread_weights(program: torch.export.ExportedProgram) -> None:
    """Drop the weights that no node reads, such as a pooler's whose result is not returned."""
    specs = program.graph_signature.input_specs
    written = {spec.target for spec in program.graph_signature.output_specs}
    for node, spec in list(zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)):
        if (
            spec.kind.name in ("PARAMETER", "BUFFER", "CONSTANT_TENSOR")
            and not node.users
            and spec.target not in written
        ):
            program.graph.erase_node(node)
            specs.remove(spec)
            program.state_dict.pop(spec.target, None)
            program.constants.pop(spec.target, None)
    program.graph_module.recompile()


def user_inputs(program: torch.export.ExportedProgram) -> list[fx.Node]:
    """The placeholder for each leaf of the call's arguments."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind.name == "USER_INPUT"]


def takes(node: fx.Node, name: str) -> bool:
    """Whether `node` calls an operator that has this keyword argument."""
    arguments = node.target._schema.arguments if isinstance(node.target, Op) else ()
    return any(argument.name == name and argument.kwarg_only for argument in arguments)


def require(program: torch.export.ExportedProgram, condition: "sympy.Basic", message: str) -> None:
    """Add a check on dynamic sizes, which the program's own ranges for them would let pass."""
    graph, before = program.graph, set(program.graph.nodes)
    tracer, known = fx.proxy.GraphAppendingTracer(graph), {}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for symbol, ((index, dim), *_) in dynamic_sizes(program).items():
            if symbol in condition.free_symbols:
                size = graph.call_function(torch.ops.aten.sym_size.int, (user_inputs(program)[index], dim))
                known[symbol] = tracer.proxy(size)
        holds = sizes.computed(condition, known).node
        check = graph.call_function(torch.ops.aten._assert_scalar.default, (holds, message))
    for node in graph.nodes:
        if node not in before:
            node.meta["val"] = None if node is check else node.target(*graphs.values_in(node.args))
    check.meta[SIZE_LIMIT] = message
    program.graph_module.recompile()


def dynamic_sizes(program: torch.export.ExportedProgram) -> "dict[sympy.Expr, list[tuple[int, int]]]":
    """Each size that can vary, with the inputs and dimensions that have it."""
    places: dict[sympy.Expr, list[tuple[int, int]]] = {}
    for index, node in enumerate(user_inputs(program)):
        for dim, size in enumerate(getattr(graphs.value_of(node), "shape", ())):
            if sizes.fixed_number(size) is None:
                places.setdefault(size.node.expr, []).append((index, dim))
    return places


def require_uncast(program: torch.export.ExportedProgram, dtype: torch.dtype) -> None:
    """Add a check that no autocast block around the call would cast a tensor of this dtype."""
    inputs = program.graph.find_nodes(op="placeholder")
    like = next(tensor for node in inputs for tensor in graphs.tensors_of(node))
    with tensors.fake_mode_of(like):
        value = like.detach().new_empty(1, dtype=dtype)
    probe = _prepend(program, inputs[-1], torch.ops.aten.empty.memory_format, ([1],), value, graphs.CHECK)
    probe.kwargs = {"dtype": dtype, "device": like.device}
    cast = _prepend(program, probe, torch.ops.aten.prelu.default, (probe, probe), value, graphs.CHECK)
    _prepend(program, cast, torch.ops.aten._assert_tensor_metadata.default, (cast,), None).kwargs = {"dtype": dtype}
    program.graph_module.recompile()


def drop_fixed_outputs(program: torch.export.ExportedProgram, *kinds: type) -> None:
    """Return None for each plain value of these kinds, which a file cannot give."""
    output = program.graph.output_node()
    output.args = (tuple(None if isinstance(leaf, kinds) else leaf for leaf in output.args[0]),)  # type: ignore[union-attr]
    for spec in program.graph_signature.output_specs:
        if isinstance(getattr(spec.arg, "value", None), kinds):
            spec.arg.value = None  # type: ignore[union-attr]
    program.graph_module.recompile()


def detach_outputs(program: torch.export.ExportedProgram) -> None:
    """Let no gradient flow back from the results."""
    output = program.graph.output_node()
    with following_outputs(program), program.graph.inserting_before(output):
        for node in output.all_input_nodes:
            if isinstance(value := graphs.value_of(node), torch.Tensor):
                detached = program.graph.call_function(torch.ops.aten.detach.default, (node,))
                detached.meta["val"] = value
                output.replace_input_with(node, detached)


def require_dtypes(program: torch.export.ExportedProgram) -> None:
    """Add a check on the dtype of each floating input, since the casts in the graph are for that one."""
    for given in user_inputs(program):
        if isinstance(value := graphs.value_of(given), torch.Tensor) and value.is_floating_point():
            check = _prepend(program, given, torch.ops.aten._assert_tensor_metadata.default, (given,), None)
            check.kwargs = {"dtype": value.dtype}
    program.graph_module.recompile()


def _prepend(
    program: torch.export.ExportedProgram,
    after: fx.Node,
    target: Any,
    args: tuple[Any, ...],
    value: object,
    name: str | None = None,
) -> fx.Node:
    with program.graph.inserting_after(max(after, *program.graph.find_nodes(op="placeholder"))):
        node = program.graph.create_node("call_function", target, args, name=name)
    node.meta["val"] = value
    return node


def make_scriptable(node: fx.Node) -> None:
    """Respell a call for TorchScript, which picks overloads itself and lacks some arguments."""
    op: Any = node.target
    if op is torch.ops.aten._assert_scalar.default:
        graphs.retarget(node, torch._assert)
    elif op is graphs.TO_COPY and set(node.kwargs) == {"dtype"}:
        graphs.retarget(node, torch.ops.aten.to)
    else:
        graphs.retarget(node, op.overloadpacket)
    node.kwargs = {key: value for key, value in node.kwargs.items() if key not in ("layout", "pin_memory")}


class _ContainerNames(collections.UserDict[str, type]):
    def __init__(self, known: dict[str, type]) -> None:
        self.data = known

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> type:
        return dict


@patch("torch.utils._pytree:SERIALIZED_TYPE_TO_PYTHON_TYPE")
def _any_container(known: dict[str, type]) -> _ContainerNames:
    """A file may name the output class of a library that is not loaded, and a dictionary has the same items."""
    return _ContainerNames(known)


reading_any_container = _any_container.applied


@contextlib.contextmanager
def quiet_logs(*names: str) -> Iterator[None]:
    """Silence these loggers. By default, those with which loading and converting tell of absent libraries."""
    loggers = [logging.getLogger(name) for name in names or ("torch.export", "torch.onnx", "onnxscript")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def dynamic_shapes_of(program: torch.export.ExportedProgram, module: torch.nn.Module) -> Any:
    """The `dynamic_shapes` with which `module` gets the dynamic sizes that `program` has."""
    args, kwargs = program.example_inputs
    shapes = torch.export.ShapesCollection()
    for node, example in zip(user_inputs(program), tensors.tree_leaves((args, kwargs)), strict=True):
        if isinstance(example, torch.Tensor):
            traced = enumerate(graphs.value_of(node).shape)
            shapes[example] = {dim: torch.export.Dim.AUTO for dim, size in traced if sizes.fixed_number(size) is None}
    return shapes.dynamic_shapes(module, args, kwargs)
