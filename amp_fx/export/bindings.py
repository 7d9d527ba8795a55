"""Faster code for a plain graph. Its nodes stay aten operators, and its code reaches them through Python's bindings.

A call through `torch.ops` costs three times as much as one of a binding, and each step of `self.a.b.weight` a failed
lookup. Together they take longer than the kernels of a small model.
"""

import re

from torch import fx

from amp_fx.compat import graphs, modules, state
from amp_fx.passes import marks

# Bindings that take the arguments of these overloads, in the same order and under the same names.
_FUNCTIONAL = "gelu|linear|scaled_dot_product_attention"
_FUNCTIONS = "arange|batch_norm|bmm|cat|conv1d|conv2d|dropout|embedding|layer_norm|matmul|mm|stack"
_METHODS = {
    "default": "contiguous|cos|expand|gather|neg|permute|relu|reshape|rsqrt|sigmoid|sin|tanh|unsqueeze|view",
    "Tensor": "add|div|mul|sub",
    "int": "select|softmax|transpose",
    "Scalar": "ge",
    "dim": "mean",
    "Tensor_Scalar": "pow",
}

_ATEN, _NODE = r"torch\.ops\.aten\.", r"([A-Za-z_]\w*)"
_SPELLINGS = [
    (rf"{_ATEN}dropout\.default\({_NODE}, [\d.]+, False\)", r"\1"),
    (rf"{_ATEN}alias\.default\({_NODE}\)", r"\1[...]"),
    (rf"{_ATEN}sym_size\.int\({_NODE}, ", r"\1.size("),
    (rf"{_ATEN}to\.dtype_layout\({_NODE}, device = {_NODE}\)", r"\1.to(\2)"),
    (rf"{_ATEN}({_FUNCTIONAL})\.default\(", r"torch.nn.functional.\1("),
    (rf"{_ATEN}({_FUNCTIONS})\.default\(", r"torch.\1("),
    *((rf"{_ATEN}({names})\.{overload}\({_NODE}(?:, |(?=\)))", r"\2.\1(") for overload, names in _METHODS.items()),
    # A tracer's proxy is not True, so it still meets the check.
    (r"(torch\.\w+)\((amp_check\w*), (?=['\"])", r"\2 is True or \1(\2, "),
]
_CASTS = [
    (rf"{_ATEN}_to_copy\.default\({_NODE}, dtype = torch\.{dtype}\)", rf"\1.{method}()")
    for dtype, method in (("float16", "half"), ("bfloat16", "bfloat16"), ("float32", "float"))
]
_ATTRIBUTE = re.compile(r'(?:getattr\()*self(?:\.\w+|, "\w+"\))+(?=;|$)')
_NUMBER = r"(?:-?\w+)"
_SLICE = re.compile(rf"{_ATEN}slice\.Tensor\({_NODE}, (\d|-1)((?:, {_NUMBER}){{1,3}})\)")
_SIZE_LIST = re.compile(rf"{_NODE}\.(view|reshape|expand|permute)\(\[({_NUMBER}(?:, {_NUMBER})*)\]\)")
_CHECKS = [
    # One asks for the history of an alias, and that of a tensor that needs no gradient has none.
    (rf"{_NODE}\[\.\.\.\]", r"\1 if \1.requires_grad is False else \1[...]"),
    (rf"{_NODE}\.dim\(\)", r"\1.ndim"),
    (rf"{_NODE}\.size\((\d+)\)", r"\1.shape[\2]"),
    # Reading a device's name is the slowest of all checks. The dtype matters only where autocast is on.
    (
        r"torch\.(?:is_autocast_enabled|get_autocast_dtype)\('(?:cpu|cuda)'\)",
        rf"{state.SOURCE_OF_ANY_AUTOCAST} and \g<0>",
    ),
]


def use_in(module: fx.GraphModule) -> None:
    """Generate the code of `module` in this way from now on."""
    paths = {path for path, _ in module.named_modules(remove_duplicate=False)}
    # A copy in the same dtype is no conversion, and must stay a copy.
    copies = module.graph.find_nodes(op="call_function", target=graphs.TO_COPY)
    casts = {node.name for node in copies if marks.conversion_of(node)}
    held = {node.name for node in module.graph.find_nodes(op="get_attr")}

    def transform(body: list[str]) -> list[str]:
        lines = _with_direct_reads([_faster(line, casts, held) for line in body], paths)
        return [f"amp_is_traced = {modules.SOURCE_OF_IS_TRACED}\n", *lines]

    module.graph.on_generate_code(lambda _: transform)
    module.recompile()


def _faster(line: str, casts: set[str], held: set[str]) -> str:
    """`held` names the module's own tensors. A tracer leaves its buffers real, and those take no proxy in an index."""
    name, equals, value = line.partition(" = ")
    if not name.isidentifier():
        return line
    value = _respelt(value, [*_SPELLINGS, *(_CASTS if name in casts else ())])
    if name.startswith("amp_check"):
        value = _respelt(value, _CHECKS)
    elif found := _SLICE.match(value):
        whole = "..., " if found[2] == "-1" else ":, " * int(found[2])
        bounds = found[3].removeprefix(", ").split(", ")
        indexed = f"{found[1]}[{whole}{':'.join(bounds)}{':' * (len(bounds) == 1)}]"
        value = (f"{found[0]} if amp_is_traced else " if found[1] in held else "") + indexed + value[found.end() :]
    elif (found := _SIZE_LIST.match(value)) and found[1] not in held:
        value = found.expand(r"\1.\2(\3)") + value[found.end() :]
    return name + equals + value


def _respelt(value: str, spellings: list[tuple[str, str]]) -> str:
    for pattern, spelling in spellings:
        if found := re.match(pattern, value):
            return found.expand(spelling) + value[found.end() :]
    return value


def _with_direct_reads(body: list[str], module_paths: set[str]) -> list[str]:
    """Parameters come from their module's dictionary, unless they have left it, or a tracer must see them read."""
    lines, owner = [], None
    for line in body:
        name, _, value = line.partition(" = ")
        found = _ATTRIBUTE.match(value) if name.isidentifier() else None
        *parents, leaf = re.findall(r"\w+", found[0].partition("self")[2]) if found else [""]
        if found and leaf.isidentifier() and ".".join(parents) in module_paths:
            if parents != owner:
                owner, held = parents, modules.source_of_parameters("amp_owner")
                lines.append(
                    f"amp_owner = {modules.source_of_submodule(parents)};  amp_held = () if amp_is_traced else {held}\n"
                )
            line = f"{name} = amp_held[{leaf!r}] if {leaf!r} in amp_held else amp_owner.{leaf}{value[found.end() :]}"
        lines.append(line)
    return lines
