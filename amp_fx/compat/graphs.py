"""The nodes and metadata that PyTorch's tracers put into FX graphs."""

import copy
import functools
import keyword
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import fx

from amp_fx.compat import dispatcher, tensors
from amp_fx.compat.dispatcher import HigherOrderOp

ENTER_AUTOCAST: Callable[..., Any] = torch.amp._enter_autocast
EXIT_AUTOCAST: Callable[..., Any] = torch.amp._exit_autocast
IS_AUTOCAST_AVAILABLE: Callable[..., Any] = torch._C._is_autocast_available
SET_GRAD_ENABLED: Callable[..., Any] = torch._C._set_grad_enabled
ENTER_INFERENCE: Callable[..., Any] = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE: Callable[..., Any] = torch.autograd.grad_mode._exit_inference_mode
ASSERT: Callable[..., None] = torch._assert
ASSERTIONS = (ASSERT, torch.ops.aten._assert_scalar.default, torch.ops.aten._assert_tensor_metadata.default)
TO_COPY: Any = torch.ops.aten._to_copy.default

ORIGIN_KEYS = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")
TRACER_KEYS = {
    *ORIGIN_KEYS, "creation_timestamp", "example_value", "from_node", "grapharg", "is_wrapped", "original_aten",
    "seq_nr", "tensor_dict", "tensor_meta", "unbacked_bindings", "val",
}  # fmt: skip

TRACED_VALUES = frozenset(("example_value", "val"))  # a symbolic trace has neither
CHECK = "amp_check"  # starts the name of each node of a check. Names outlive metadata, in pickles and in copies
# Keys of `node.meta` that are set while Dynamo traces.
OUTCOME = "amp_fx.outcome"  # of a condition that a guard has decided
DECIDES = "amp_fx.decides"  # on all that such a condition is computed from
IS_ASSERT = "amp_fx.is_assert"  # on what Dynamo has made of an assert statement


def value_of(node: fx.Node) -> Any:
    """The fake value that the tracer computed for `node`, or None."""
    return node.meta.get("example_value", node.meta.get("val"))


def values_in(arguments: object, value: Callable[[fx.Node], object] = value_of) -> Any:
    """`arguments`, with each node replaced by its value."""
    return fx.map_arg(arguments, value)  # type: ignore[arg-type, type-var]


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors in the value of `node`."""
    return tensors.tensors_in(value_of(node))


def is_in_place(node: fx.Node) -> bool:
    """Whether `node` is an operator that writes to an argument."""
    return isinstance(node.target, dispatcher.Op) and node.target._schema.is_mutable


def draws(node: fx.Node) -> bool:
    """Whether `node` is an operator that may draw random numbers."""
    return isinstance(node.target, dispatcher.Op) and torch.Tag.nondeterministic_seeded in node.target.tags


def base_of(tensor: fx.Proxy) -> fx.Proxy:
    """A node for what `tensor` is a view of, which is None unless it is one."""
    return tensor._base


def storages_of(node: fx.Node) -> set[int]:
    """The memory that the value of `node` is in."""
    return set(map(tensors.storage_id, tensors_of(node)))


def set_value(node: fx.Node, value: object, *, like: fx.Node) -> None:
    """Record a new node's fake value under the key that `like` uses."""
    node.meta["example_value" if "example_value" in like.meta else "val"] = value


def drop_metadata_assertions(nodes: Iterable[fx.Node]) -> None:
    """Erase the checks by which an exported graph pins the dtypes that it was traced with."""
    for node in list(nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            checked = node.all_input_nodes
            node.graph.erase_node(node)
            while checked and not checked[0].users and checked[0].name.startswith(CHECK):
                probe, checked = checked[0], checked[0].all_input_nodes
                probe.graph.erase_node(probe)


def higher_order_name(node: fx.Node) -> str | None:
    """`cond`, say, if `node` calls an operator that takes subgraphs."""
    return node.target.name() if isinstance(node.target, HigherOrderOp) else None


def attribute(owner: Any, path: Any) -> Any:
    """What a `get_attr` node with this target yields."""
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


def subgraphs(node: fx.Node, owner: torch.nn.Module) -> list[fx.GraphModule]:
    """The graphs among the arguments of `node`, in order."""
    found = (attribute(owner, arg.target) for arg in node.all_input_nodes if arg.op == "get_attr")
    return [target for target in found if isinstance(target, fx.GraphModule)]


def all_nodes(module: torch.nn.Module) -> list[fx.Node]:
    """The nodes of `module` and of its subgraphs."""
    return [node for inner in module.modules() if isinstance(inner, fx.GraphModule) for node in inner.graph.nodes]


def with_graph(owner: torch.nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """A module that runs `graph`: `owner` itself, with what Dynamo has noted on it, if that is its graph."""
    if not isinstance(owner, fx.GraphModule) or owner.graph is not graph:
        return fx.GraphModule(owner, graph)
    owner.recompile()
    return owner


def checkpoint_context(body: fx.GraphModule) -> Callable[..., Any] | None:
    """The `context_fn` of a selective checkpoint, which Dynamo moves onto the subgraph."""
    return body.meta.get("_checkpoint_context_fn")


def module_calls(node: fx.Node) -> dict[str, tuple[str, type | str]]:
    """The path and class of each module that was running at `node`, outermost first, under a key for that call."""
    return node.meta.get("nn_module_stack") or {}


def module_stack(node: fx.Node) -> list[tuple[int | None, str]]:
    """The same modules, with their ids where the tracer was Dynamo, whose paths start at a local variable."""
    keys = [(key.partition("@")[0], path) for key, (path, _) in module_calls(node).items()]
    return [(int(key) if key.isdigit() and key != path else None, path) for key, path in keys]


def annotations(node: fx.Node | None = None) -> dict[str, Any]:
    """What `torch.fx.traceback.annotate` has put on `node`, or would put on the next one."""
    return (fx.traceback.get_current_meta() if node is None else node.meta).get("custom", {})


def generate(graph: fx.Graph) -> tuple[fx.graph.PythonCode, Callable[..., Any]]:
    """The Python code for `graph`, and the function `forward(self, ...)` that it defines."""
    code = graph.python_code(root_module="self")
    namespace = dict(code.globals)
    fx.graph_module._exec_with_source(code.src, namespace)
    return code, namespace["forward"]


def plain_codegen(graph: fx.Graph) -> bool:
    """Whether the arguments of the generated function are simply the placeholders of `graph`."""
    return type(graph._codegen) is fx.graph.CodeGen


def mark_static(tensor: torch.Tensor) -> None:
    """Say that `tensor` keeps its address, so that CUDA graphs need not copy it. This can be a node."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


def is_erased(node: fx.Node) -> bool:
    """Whether `node` has left its graph."""
    return node._erased


def as_function(node: fx.Node) -> Callable[..., Any]:
    """A function that makes the call of `node`. A module that it calls becomes its first argument."""
    if callable(node.target):
        return node.target
    name = node.target if node.op == "call_method" else "__call__"
    if node.op == "call_module":
        with node.graph.inserting_before(node):
            node.args = (get_attr(node.graph, node.target), *node.args)
    return functools.partial(_call_method, name)


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def retarget(node: fx.Node, function: Callable[..., Any]) -> None:
    """Make `node` a call of `function`, and keep `Graph.find_nodes` right."""
    table = node.graph._find_nodes_lookup_table
    table.remove(node)
    node.op, node.target = "call_function", function
    table.insert(node)


def replace(node: fx.Node, result: Any) -> None:
    """Let `result` take the place of `node`, also for a tracer that is still running and may hold it."""
    node.replace_all_uses_with(result)
    note_replacement(node, result)
    node.graph.erase_node(node)


def note_replacement(node: fx.Node, result: object) -> None:
    """Tell a tracer that is still running to move on from `node` to `result`."""
    node.meta["amp_fx.replaced_by"] = result


def replacement_of(node: fx.Node) -> Any:
    """What `note_replacement` has noted, or None."""
    return node.meta.get("amp_fx.replaced_by")


class LazyGraphModule(fx.GraphModule):
    """A `GraphModule` that starts without a graph. Subclasses provide `graph`, `code` and `recompile`."""

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)
        blank = vars(fx.GraphModule(torch.nn.Module(), fx.Graph()))
        generated = ("_graph", "_code", "_lineno_map", "_prologue_start")
        vars(self).update({name: value for name, value in blank.items() if name not in generated})

    @property
    def _graph(self) -> fx.Graph:  # type: ignore[override]
        return self.graph

    @property
    def _code(self) -> str:  # type: ignore[override]
        return self.code


def has_own_graph(module: object) -> TypeGuard[fx.GraphModule]:
    """Whether `module` is a GraphModule that simply runs its graph."""
    return isinstance(module, fx.GraphModule) and not isinstance(module, LazyGraphModule)


def copy_of(graph: fx.Graph) -> fx.Graph:
    """A graph with nodes of its own, and the same targets and metadata."""
    copied = fx.Graph()
    copied.output(copied.graph_copy(graph, {}))
    copied.set_codegen(copy.deepcopy(graph._codegen))
    return copied


def get_attr(graph: fx.Graph, path: str) -> fx.Node:
    """A node that reads `path`."""
    return graph.create_node("get_attr", safe_path(path))


def safe_path(path: str) -> str:
    """FX writes module names into its code unescaped, so odd ones have to escape themselves."""
    is_plain = re.fullmatch(r"[\w.]*", path) and not any(map(keyword.iskeyword, path.split(".")))
    return path if is_plain else _Path(path)


class _Path(str):
    def split(self, *args: Any, **kwargs: Any) -> list[str]:  # type: ignore[override]
        return [_Name(part) for part in super().split(*args, **kwargs)]


class _Name(str):
    def isidentifier(self) -> bool:
        return super().isidentifier() and not keyword.iskeyword(self)

    def __format__(self, spec: str) -> str:
        return self.encode("unicode_escape").decode().replace('"', '\\"') if not self.isidentifier() else str(self)


def index(graph: fx.Graph, node: fx.Node, path: Sequence[Any], name: str | None = None) -> fx.Node:
    """Nodes that follow a pytree key path into the value of `node`."""
    for key, step in zip(path, tensors.key_names(tuple(path)), strict=True):
        function = getattr if hasattr(key, "name") else operator.getitem
        node = graph.create_node("call_function", function, (node, step), name=name)  # type: ignore[arg-type]
    return node


def import_lines(code: fx.graph.PythonCode) -> list[str]:
    """The imports that the source from `Graph.python_code` needs, without those that it never uses."""
    used = {name: value for name, value in code.globals.items() if re.search(rf"(?<![\w.]){name}\b(?! ?=)", code.src)}
    return fx.graph_module._format_import_block(used, torch.package.sys_importer).splitlines()


def write_folder(module: fx.GraphModule, folder: Path, name: str) -> None:
    """`GraphModule.to_folder`, which by itself imports nothing but torch."""
    module.to_folder(folder, name)
    file = folder / "module.py"
    file.write_text("\n".join([*import_lines(module.recompile()), file.read_text()]))


class EditingCodeGen(fx.graph.CodeGen):
    """Generates a graph's code as usual, but lets `edit` change the body, given the graph's nodes.

    The statement `name = expression` of a node is one item of the body, and `repr(node)` is that
    name. Unlike a hook of `Graph.on_generate_code`, it sees the nodes of whichever copy it is in.
    """

    def __init__(self, edit: Callable[[list[str], Iterable[fx.Node]], list[str]]) -> None:
        super().__init__()
        self._edit = edit

    def _gen_python_code(self, nodes: Any, *args: Any, **kwargs: Any) -> fx.graph.PythonCode:
        plain, users_hook = fx.graph.CodeGen(), self._body_transformer or list
        plain._body_transformer = lambda body: users_hook(self._edit(body, nodes))
        return plain._gen_python_code(nodes, *args, **kwargs)


class ShortNames(fx.graph.CodeGen):
    """Calls each function of ours by its own name, and each argument by the model's."""

    def _gen_python_code(self, nodes: Any, root: str, namespace: Any, **options: Any) -> fx.graph.PythonCode:  # type: ignore[override]
        for node in nodes:
            if node.op == "placeholder" and node.name.startswith(CHECK):
                namespace.create_name(node.target, node)
            elif node.op == "call_function" and (getattr(node.target, "__module__", None) or "").startswith("amp_fx"):
                namespace.create_name(node.target.__name__, node.target)
        return super()._gen_python_code(nodes, root, namespace, **options)


def with_full_names(graph: fx.Graph) -> fx.Graph:
    """`graph`, whose code is no longer written by `ShortNames`. Any hook on its generation stays."""
    if isinstance(short := graph._codegen, ShortNames):
        graph.set_codegen(plain := fx.graph.CodeGen())
        plain._body_transformer = short._body_transformer
    return graph
