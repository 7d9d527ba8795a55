"""The programs that `torch.export` makes: how to read, edit and load them."""

import collections
import contextlib
import logging
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from amp_fx.compat import graphs, sizes, tensors
from amp_fx.compat.dispatcher import Op
from amp_fx.compat.patching import patch

AT_LEAST_TWO = "amp_fx.at_least_two"  # the key under which such a check has its message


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
    if not isinstance(node.target, Op):
        return False
    names = (argument.name for argument in node.target._schema.arguments)
    named = dict(zip(names, node.args, strict=False)) | node.kwargs
    return bool(
        named.get("dropout_p")
        or (named.get("train") and named.get("p", 1))
        or (named.get("training") and named.get("running_mean"))
    )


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
        program.range_constraints[symbol] = node.shape_env.var_to_range[symbol] = type(known)(
            min(known.lower, 2), known.upper
        )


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


def require_at_least_two(program: torch.export.ExportedProgram, given: fx.Node, dim: int) -> None:
    """Add a check on a dynamic size, which the program's own range for it would let pass."""
    size, message = graphs.value_of(given).shape[dim], f"{given.name} must have size at least 2 in dimension {dim}"
    found = _prepend(program, given, torch.ops.aten.sym_size.int, (given, dim), size)
    holds = _prepend(program, found, operator.ge, (found, 2), size >= 2)
    _prepend(program, holds, torch.ops.aten._assert_scalar.default, (holds, message), None).meta[AT_LEAST_TWO] = message
    program.graph_module.recompile()


def require_dtypes(program: torch.export.ExportedProgram) -> None:
    """Add a check on the dtype of each floating input, since the casts in the graph are for that one."""
    for given in user_inputs(program):
        if isinstance(value := graphs.value_of(given), torch.Tensor) and value.is_floating_point():
            check = _prepend(program, given, torch.ops.aten._assert_tensor_metadata.default, (given,), None)
            check.kwargs = {"dtype": value.dtype}
    program.graph_module.recompile()


def _prepend(
    program: torch.export.ExportedProgram, after: fx.Node, target: Any, args: tuple[Any, ...], value: object
) -> fx.Node:
    with program.graph.inserting_after(max(after, *program.graph.find_nodes(op="placeholder"))):
        node = program.graph.call_function(target, args)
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
def quiet_logs() -> Iterator[None]:
    """Silence the tracebacks and notes that loading and converting log about absent libraries."""
    loggers = [logging.getLogger(name) for name in ("torch.export", "torch.onnx", "onnxscript")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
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
