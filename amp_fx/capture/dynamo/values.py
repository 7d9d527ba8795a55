"""Makes Dynamo take each value as eager mode does, and guard it, or else break the graph. Each patch says why."""

import functools
import inspect
import math
import os
import sys
import types
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import exc
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, TupleVariable
from torch._dynamo.variables.base import VariableTracker as Variable
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental.symbolic_shapes import DimDynamic

from amp_fx.capture.dynamo.tracing import FRAMES, VARIABLES, Original, ScriptBreak, Tracing, around, behind, break_graph
from amp_fx.compat import graphs, modules, patching, tensors
from amp_fx.runtime.weights import TRACED_AS, StandIn
from amp_fx.support import source

NUMPY = "Dynamo would compute NumPy's values with PyTorch, under other rules"
INNER_COMPILE = "the model has a torch.compile of its own here"
EXACT_NUMPY_TYPES = ("float64", "int64", "bool")  # which compute as Python's own do
READS = {"LOAD_GLOBAL": 0, "LOAD_DEREF": 0, "LOAD_ATTR": 1, "BINARY_SUBSCR": 2}  # with the operands that each takes
_DESCRIPTORS = (
    types.MethodDescriptorType | types.WrapperDescriptorType | types.GetSetDescriptorType | types.MemberDescriptorType
)


@around(f"{VARIABLES}.builder:_automatic_dynamic")
def _choose_sizes(tracing: Tracing, choose: Original, *args: object, **kwargs: object) -> object:
    """Dynamo's own `dynamic=True` would make every number symbolic too, which slows each call."""
    if not tracing.is_dynamic:
        return choose(*args, **kwargs)
    with torch._dynamo.config.patch(assume_static_by_default=False):
        chosen = choose(*args, **kwargs)
    # Two sizes that happen to be equal would share a symbol.
    chosen.dynamic_sizes[:] = [DimDynamic.DYNAMIC if kind is DimDynamic.DUCK else kind for kind in chosen.dynamic_sizes]
    return chosen


@around(f"{VARIABLES}.builder:VariableBuilder._wrap")
def _wrap(tracing: Tracing, wrap: Original, builder: VariableBuilder, value: Any) -> Variable:
    """NumPy's values would become tensors, and promote as such. A frozen weight would be an unknown subclass.

    And neither a class's definitions nor a method such as `Tensor.tanh` would have a guard.
    """
    tracing.definitions.note_value(value)
    if issubclass(type(value), _DESCRIPTORS):
        builder.install_guards(GuardBuilder.ID_MATCH)
    elif type(value) is types.MethodWrapperType:
        install_guard(AttrSource(builder.source, "__name__").make_guard(GuardBuilder.EQUALS_MATCH))
    if issubclass(type(value), Tensor) and TRACED_AS in vars(value):
        return _wrap_frozen_weight(tracing, wrap, builder, value)
    if type(value) is StandIn:
        break_graph("a view of a frozen weight is made outside the graph")
    refuse_subclass(value)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic) and type(value).__name__ in EXACT_NUMPY_TYPES:
        builder.install_guards(GuardBuilder.EQUALS_MATCH if type(value).__name__ != "bool" else GuardBuilder.ID_MATCH)
        return ConstantVariable.create(value.item())
    if numpy and isinstance(value, numpy.generic | numpy.ndarray) and not tracing.reports_is_compiling:
        break_graph(NUMPY)
    return wrap(builder, value)


def _wrap_frozen_weight(tracing: Tracing, wrap: Original, builder: VariableBuilder, shown: Tensor) -> Variable:
    """Trace and guard the plain tensor that it looks like. Python and the graph still get the weight itself."""
    plain = getattr(shown, TRACED_AS)
    tracing.frozen_weights[id(plain)] = shown
    with patching.Replaced(builder, "install_guards", lambda _: lambda *guards: None):
        variable = wrap(builder, plain)
    guarded, layouts = AttrSource(builder.source, TRACED_AS), builder.tx.output.input_source_to_sizes_strides
    layouts[guarded] = layouts[builder.source]
    install_guard(guarded.make_guard(GuardBuilder.TENSOR_MATCH))
    return variable


@around(f"{VARIABLES}.builder:VariableBuilder.wrap_module")
def _wrap_module(tracing: Tracing, wrap: Original, builder: VariableBuilder, module: torch.nn.Module) -> Variable:
    """A scripted or compiled module would be inlined, and an edit of a GraphModule would not be seen."""
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
        raise ScriptBreak(f"{getattr(module, 'original_name', 'it')} is a TorchScript module")
    own = vars(module)
    is_compiled = any(modules.is_compiled(own.get(name)) for name in ("forward", modules.CALL_OVERRIDE))
    if is_compiled and module is not tracing.entered and not tracing.reports_is_compiling:
        break_graph(INNER_COMPILE)
    if graphs.has_own_graph(module):  # `recompile()` changes its class, which no guard watches
        install_guard(AttrSource(builder.source, "code").make_guard(GuardBuilder.EQUALS_MATCH))
    return wrap(builder, module)


def refuse_subclass(tensor: object) -> None:
    """Autocast casts only what such a tensor passes on to an operator, which no graph shows."""
    if isinstance(tensor, Tensor) and tensors.has_own_dispatch(tensor):
        break_graph(f"a {type(tensor).__name__} decides for itself which operators run")


@around(f"{VARIABLES}.dicts:ConstDictVariable.getitem_const_raise_exception_if_absent")
def _look_up(tracing: Tracing, look_up: Original, table: Any, frame: Translator, key: Variable) -> Variable:
    """A `KeyError` leaves no guard, so a graph would go on missing a key, or a variable of the environment."""
    if table.source and key not in table:
        table.call_method(frame, "__contains__", [key], {})
    return look_up(table, frame, key)


@around(f"{FRAMES}:InstructionTranslatorBase._load_attr")
def _load_attribute(tracing: Tracing, load: Original, frame: Translator, name: str) -> None:
    """An `AttributeError` leaves no guard either. And Dynamo has its own idea of `x.T`, whatever the class says."""
    owner = frame.stack[-1]
    is_patched = isinstance(vars(Tensor).get(name), property) and hasattr(torch._C.TensorBase, name)
    if is_patched and isinstance(owner.realize(), TensorVariable):
        break_graph(f"Tensor.{name} has been replaced")
    try:
        load(frame, name)
    except exc.ObservedAttributeError:
        guard_absence(owner, name)
        raise


def read_in_backward(step: Original, frame: Translator, opname: str) -> bool:
    """Guards are checked in forward, and a number or a flag outside `ctx` may have changed by the time of backward."""
    owner = frame.stack[-READS[opname]].realize() if READS[opname] else None
    goes_on, found = step(frame), frame.stack[-1].realize()
    is_fixed = owner is not None and (
        owner.source is None or isinstance(owner, TensorVariable | TupleVariable) or behind(owner) is math
    )
    is_plain = isinstance(found, ConstantVariable | SymNodeVariable) and not isinstance(behind(found), torch.dtype)
    if is_plain and found.source and not is_fixed and not frame.f_code.co_filename.startswith(source.PREFIXES):
        break_graph("a custom backward reads a value that may change after forward")
    return goes_on


def guard_absence(owner: Variable, name: str) -> None:
    """Use the graph only while `owner` lacks this attribute."""
    if owner.source and "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))
    elif owner.source:  # as in torch 2.11
        install_guard(AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))


@around(f"{FRAMES}:is_stdlib")
def _is_fixed(tracing: Tracing, is_stdlib: Original, module: object) -> bool:
    """Nothing that the standard library reads of its own globals is guarded, and `os.getenv` reads the environment."""
    return module is not os and is_stdlib(module)
