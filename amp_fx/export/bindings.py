"""Faster code for a plain graph: its nodes stay aten operators, and its code calls their bindings.

A call through `torch.ops` costs three times as much as one of a Python binding, and each step of
`self.a.b.weight` a failed lookup. Together they take longer than the kernels of a small model.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amp_fx.compat import dispatcher, graphs, modules, state, tensors
from amp_fx.passes import checks

aten = torch.ops.aten

_CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}
# Arguments whose `repr` is their source. That of a node is its variable, while FX generates code.
_PRINTABLE = (fx.Node, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


def use_in(module: fx.GraphModule) -> None:
    """Generate the code of `module`, and of copies of its graph, in this way from now on."""
    paths = {path for path, _ in module.named_modules(remove_duplicate=False)}
    module.graph.set_codegen(graphs.EditingCodeGen(functools.partial(_respelt, paths)))
    module.recompile()


def _respelt(module_paths: set[str], body: list[str], nodes: Iterable[fx.Node]) -> list[str]:
    """`body`, with a faster statement for each node that has one.

    Parameters come from their module's dictionary, unless they have left it, or a tracer must see
    them read.
    """
    named = {repr(node): node for node in nodes}
    items, last_owner = [f"amp_is_traced = {modules.SOURCE_OF_IS_TRACED}\n"], None
    for item in body:
        node = named.get(item.partition(" = ")[0])
        if node is not None and node.op == "get_attr":
            *owner, leaf = str(node.target).split(".")
            if leaf.isidentifier() and ".".join(owner) in module_paths:
                if owner != last_owner:
                    items.append(_owner_lookup(last_owner := owner))
                item = f"{node!r} = amp_held[{leaf!r}] if {leaf!r} in amp_held else amp_owner.{leaf}"
        elif node is not None and (expression := _expression(node)):
            item = f"{node!r} = {expression}"
        items.append(item)
    return _with_checks_joined(items)


def _with_checks_joined(items: list[str]) -> list[str]:
    """Checks that follow each other share a line, so that a reader can pass over them."""
    lines = "".join(items).splitlines(keepends=True)
    joined: list[str] = []
    for line in (line for line in lines if not line.startswith("#")):  # FX's comments only number the nodes
        if joined and all(text.startswith(graphs.CHECK) for text in (joined[-1], line)):
            joined[-1] = f"{joined[-1].rstrip()};  {line}"
        else:
            joined.append(line)
    return joined


def _owner_lookup(names: list[str]) -> str:
    owner, held = modules.source_of_submodule(names), modules.source_of_parameters("amp_owner")
    return f"amp_owner = {owner};  amp_held = () if amp_is_traced else {held}\n"


def _expression(node: fx.Node) -> str | None:
    """The faster way to write the call that `node` makes, or None to leave it to FX."""
    spelling = _SPELLINGS.get(node.target) if node.op in ("call_function", "call_method") else None
    if spelling is None or (spelling.needs_tensor and not (node.args and _is_tensor(node.args[0]))):
        return None
    leaves = tensors.tree_leaves((node.args, node.kwargs))
    return spelling.write(node) if all(isinstance(leaf, _PRINTABLE) for leaf in leaves) else None


def _is_tensor(argument: object) -> bool:
    """Whether this is a node that gives a tensor. Those that a later pass makes may lack values."""
    if not isinstance(argument, fx.Node):
        return False
    if isinstance(argument.target, dispatcher.Op):
        returns = dispatcher.schema(argument.target).returns
        return [str(result.type) for result in returns] == ["Tensor"]
    return isinstance(graphs.value_of(argument), Tensor)


def _call(callee: str, args: Sequence[object], kwargs: dict[str, Any]) -> str:
    keywords = (f"{name} = {value!r}" for name, value in kwargs.items())
    return f"{callee}({', '.join([*map(repr, args), *keywords])})"


def _function(node: Any, namespace: str = "torch") -> str:
    return _call(f"{namespace}.{node.target.overloadpacket.__name__}", node.args, node.kwargs)


def _functional(node: fx.Node) -> str:
    return _function(node, "torch.nn.functional")


def _method(node: Any, args: Sequence[object] = ()) -> str:
    callee = f"{node.args[0]!r}.{node.target.overloadpacket.__name__}"
    return _call(callee, args or node.args[1:], node.kwargs)


def _method_of_sizes(node: fx.Node) -> str:
    """`x.view(2, 3)`. A tracer leaves buffers real, and those take proxies only in a list."""
    match node.args:
        case [fx.Node(op=op), list(sizes)] if op != "get_attr" and not node.kwargs:
            return _method(node, sizes)
    return _method(node)


def _slice(node: fx.Node) -> str | None:
    """`x[:, 1:3]`. A tracer leaves buffers real, and those take no proxy in an index."""
    match node.args:
        case [fx.Node() as tensor, int(dim), *bounds] if dim >= -1 and bounds and not node.kwargs:
            before = "..., " if dim == -1 else ":, " * dim
            span = f"{bounds[0]!r}:" if len(bounds) == 1 else ":".join(map(repr, bounds))
            indexed = f"{tensor!r}[{before}{span}]"
            traced = _call(f"torch.ops.{node.target}", node.args, {})
            return f"{traced} if amp_is_traced else {indexed}" if tensor.op == "get_attr" else indexed
    return None


def _dropout(node: fx.Node) -> str:
    match node.args:
        case [fx.Node() as tensor, float() | int(), False]:
            return repr(tensor)
    return _function(node)


def _cast(node: Any) -> str | None:
    """`x.half()`. A copy in the same dtype is no cast, and must stay a copy."""
    source, dtype = graphs.value_of(node.args[0]), node.kwargs.get("dtype")
    is_cast = len(node.kwargs) == 1 and isinstance(source, Tensor) and source.dtype != dtype
    return f"{node.args[0]!r}.{_CASTS[dtype]}()" if is_cast and dtype in _CASTS else None


def _move(node: fx.Node) -> str | None:
    is_move = list(node.kwargs) == ["device"] and isinstance(node.kwargs["device"], fx.Node)
    return f"{node.args[0]!r}.to({node.kwargs['device']!r})" if is_move else None


def _size(node: fx.Node) -> str:
    tensor, *dims = node.args
    if checks.is_check(node) and len(dims) == 1:
        return f"{tensor!r}.shape[{dims[0]!r}]"
    return _call(f"{tensor!r}.size", dims, node.kwargs)


def _alias(node: fx.Node) -> str:
    """`x[...]`. A check asks only for its history, which a tensor that needs no gradient lacks."""
    name = repr(node.args[0])
    shortcut = f"{name} if {name}.requires_grad is False else " if checks.is_check(node) else ""
    return f"{shortcut}{name}[...]"


def _assertion(node: fx.Node) -> str | None:
    """An assert that is called only to fail. A tracer's proxy is not True, so it still meets it."""
    if not checks.is_check(node):
        return None
    return f"{node.args[0]!r} is True or {_call('torch._assert', node.args, node.kwargs)}"


def _probing(node: Any) -> str | None:
    """A step of the check for autocast, which is skipped while that is off."""
    is_last = node.target is getattr and getattr(node.args[0], "target", None) is torch.prelu
    is_first = node.target == "new_empty" and any(user.target is torch.prelu for user in node.users)
    value = graphs.value_of(node.args[0])
    if not checks.is_check(node) or not (is_first or is_last or node.target is torch.prelu):
        return None
    if is_last:
        return f"{value.dtype!r} if {node.args[0]!r} is None else {node.args[0]!r}.dtype"
    if not is_first:
        return f"None if {node.args[0]!r} is None else {_call('torch.prelu', node.args, {})}"
    is_off = f"not ({state.SOURCE_OF_ANY_AUTOCAST} or amp_is_traced or {node.args[0]!r}.is_mps)"
    return f"None if {is_off} else {_call(f'{node.args[0]!r}.new_empty', node.args[1:], node.kwargs)}"


class _Spelling(NamedTuple):
    write: Callable[[fx.Node], str | None]
    needs_tensor: bool = True  # as the first argument: `aten.mul` also takes a number there


def _overloads(names: str, overload: str = "default") -> tuple[object, ...]:
    return tuple(getattr(getattr(aten, name), overload) for name in names.split())


# The bindings of these overloads take their arguments, in the same order and under the same names.
_FUNCTIONAL = _overloads("gelu linear scaled_dot_product_attention")
_FUNCTIONS = _overloads("arange batch_norm bmm cat conv1d conv2d embedding layer_norm matmul mm stack")
_METHODS = (
    *_overloads("contiguous cos gather neg relu rsqrt sigmoid sin tanh unsqueeze"),
    *_overloads("add div mul sub", "Tensor"),
    *_overloads("select softmax transpose", "int"),
    *(aten.ge.Scalar, aten.mean.dim, aten.pow.Tensor_Scalar),
)
_SPELLINGS: dict[object, _Spelling] = {
    **dict.fromkeys(_FUNCTIONAL, _Spelling(_functional, needs_tensor=False)),
    **dict.fromkeys(_FUNCTIONS, _Spelling(_function, needs_tensor=False)),
    **dict.fromkeys(_METHODS, _Spelling(_method)),
    **dict.fromkeys(_overloads("expand permute reshape view"), _Spelling(_method_of_sizes)),
    aten.alias.default: _Spelling(_alias),
    aten.dropout.default: _Spelling(_dropout),
    aten.slice.Tensor: _Spelling(_slice),
    aten.sym_size.int: _Spelling(_size),
    aten.to.dtype_layout: _Spelling(_move),
    graphs.TO_COPY: _Spelling(_cast),
    # What checks are made of.
    "dim": _Spelling(lambda node: f"{node.args[0]!r}.ndim"),
    "size": _Spelling(_size),
    graphs.ASSERT: _Spelling(_assertion, needs_tensor=False),
    **dict.fromkeys(("new_empty", torch.prelu, getattr), _Spelling(_probing)),
}
