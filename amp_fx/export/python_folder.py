"""A folder of Python source and safetensors weights."""

import pprint
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, fx, nn

from amp_fx.compat import graphs
from amp_fx.export import gradients, modes, plain, portable
from amp_fx.export.tracing import Trace
from amp_fx.support.errors import ArgumentError

_INIT = '''"""A mixed-precision model. `load()` gives a `torch.nn.Module`."""

from .model import Model, load

__all__ = ["Model", "load"]
'''

_MODEL = '''"""A mixed-precision model, in which every cast is written out. It needs torch and safetensors."""

{imports}

WEIGHTS = Path(__file__).with_name("weights.safetensors")
PARAMETERS = {parameters}
TIED = {tied}
STRIDES = {strides}


def load(device={device!r}):
    """The model, with its weights, ready to call."""
    return Model().to(device)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.training = {training}
        tensors = {{}}
        for name, tensor in load_file(WEIGHTS).items():
            layout = torch.empty_strided(tensor.shape, STRIDES.get(name, tensor.stride()), dtype=tensor.dtype)
            tensor = layout.copy_(tensor)
            tensors[name] = torch.nn.Parameter(tensor, requires_grad=False) if name in PARAMETERS else tensor
        for name, tensor in (tensors | {{alias: tensors[name] for alias, name in TIED.items()}}).items():
            *parents, leaf = name.split(".")
            module = self
            for parent in parents:
                if not hasattr(module, parent):
                    module.add_module(parent, torch.nn.Module())
                module = getattr(module, parent)
            if isinstance(tensor, torch.nn.Parameter):
                module.register_parameter(leaf, tensor)
            else:
                module.register_buffer(leaf, tensor)

{methods}
'''


def check_replaceable(path: Path) -> None:
    """Raise unless the files that would be replaced are those of an earlier export."""
    is_export = (path / "__init__.py").is_file() and _INIT.splitlines()[0].encode() in (
        path / "__init__.py"
    ).read_bytes()
    for name in () if is_export else ("__init__.py", "model.py", "weights.safetensors"):
        if (path / name).exists():
            raise ArgumentError(f"Cannot write {path}: it has a {name} that no export made. Choose another folder.")


def write(trace: Trace, path: Path) -> None:
    """Write a package that can be imported from wherever it is put."""
    from safetensors.torch import save_file

    module = plain.module_of(trace)
    gradients.inline_grad_regions(module)
    portable.anchor_to_inputs(module)
    modes.add_checks(module, trace.modes, trace.settings, is_traced_again=False)
    weights = plain.tensors_of(module)
    first_names: dict[tuple[object, ...], str] = {}
    for name, tensor in weights.items():
        first_names.setdefault(_identity(tensor), name)
    stored = {name: weights[name] for name in first_names.values()}
    parameters = [name for name in stored if isinstance(stored[name], nn.Parameter)]
    tied = {name: first_names[_identity(weights[name])] for name in weights if name not in stored}
    strides = {name: tensor.stride() for name, tensor in stored.items() if _is_permuted(tensor)}
    imports = {"import torch", "from pathlib import Path", "from safetensors.torch import load_file"}
    text = _MODEL.format(
        methods="\n\n".join(_methods("forward", module, imports)),
        imports="\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        parameters=pprint.pformat(parameters),
        training=module.training,
        tied=pprint.pformat(tied),
        strides=pprint.pformat(strides),
        device=next((tensor.device.type for tensor in stored.values()), "cpu"),
    )
    path.mkdir()
    (path / "__init__.py").write_text(_INIT, encoding="utf-8")
    (path / "model.py").write_text(text, encoding="utf-8")
    save_file(
        {name: tensor.detach().cpu().contiguous().clone() for name, tensor in stored.items()},
        path / "weights.safetensors",
    )


def load(trace: Trace, path: Path) -> Callable[..., object]:
    """The folder, ready to call. Importing it would leave a cache in it."""
    scope: dict[str, Any] = {"__file__": str(path / "model.py"), "__name__": "model"}
    exec(compile((path / "model.py").read_bytes(), scope["__file__"], "exec"), scope)
    return plain.called_like_the_model(scope["load"](*(tensor.device for tensor in trace.example.tensors()[:1])))


def _methods(name: str, module: fx.GraphModule, imports: set[str]) -> list[str]:
    """The method for the graph of `module`, and one for each of its subgraphs."""
    inner, graph = [], graphs.copy_of(module.graph)
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(body := graphs.attribute(module, node.target), fx.GraphModule):
            node.target = f"{name}_{node.name}"
            inner += _methods(node.target, body, imports)
    code = graph.python_code("self")
    imports.update(graphs.import_lines(code))
    body = re.sub(r";  (\w+ = )+None$", "", code.src.strip(), flags=re.MULTILINE).replace(
        "def forward(", f"def {name}(", 1
    )
    return [textwrap.indent(body, "    "), *inner]


def _identity(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _is_permuted(tensor: Tensor) -> bool:
    """Whether the layout must be restored, as channels-last must: it decides how kernels round."""
    return tensor.stride() != tensor.contiguous().stride() and 0 not in tensor.stride()
