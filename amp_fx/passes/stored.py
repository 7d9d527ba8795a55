"""How a graph reads a frozen weight that is stored in 16 bits, or in float8.

One that is only ever cast to one dtype is narrowed: it is stored in that dtype alone, and its casts are dropped.
One that is stored rounded, and that float32 reads, is widened as late as can be.

1. A lookup, or a view that is laid out as its copy would be, reads the stored weight, and its result is widened.
2. A cast back to the stored dtype is dropped.
3. Any other call gets the whole weight, widened.
"""

import operator
from collections.abc import Container

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from amp_fx.compat import graphs, tensors
from amp_fx.passes import aliases, marks
from amp_fx.passes import float8 as float8_pass
from amp_fx.passes.marks import Conversion
from amp_fx.passes.sharing import Caster, Form
from amp_fx.runtime import float8
from amp_fx.runtime.float8 import Quantised
from amp_fx.runtime.weights import Need, Weight
from amp_fx.support.errors import AmpFxError

SCALES = marks.PREFIX + "scales"  # on the node of a weight that is stored in float8: the node of its scales


def casts_of(node: fx.Node, allowed: Container[fx.Node] | None = None) -> list[fx.Node] | None:
    """The casts and quantisations that read `node`, straight away or through views. None if anything else does."""
    found = []
    for user in node.users:
        if allowed is not None and user not in allowed:
            return None
        if (marks.conversion_of(user) or user.target is float8.quantise) and user.args[0] is node:
            found.append(user)
        elif aliases.is_view_of(user, node) and (behind := casts_of(user, allowed)) is not None:
            found += behind
        else:
            return None
    return found


def need_of(weight: fx.Node, casts: list[fx.Node] | None, device: str | None = None) -> Need:
    """The one form in which all these casts read `weight` on `device`, if there is one."""

    def need(cast: fx.Node) -> Need:
        if (conversion := marks.conversion_of(cast)) is None:
            return (_rows(cast, weight) or [None])[0]
        return conversion.dtype if conversion.device in (None, device) else None

    needs = set(map(need, casts or ()))
    return needs.pop() if len(needs) == 1 else None


def _rows(quantisation: fx.Node, weight: fx.Node) -> tuple[Quantised, slice] | None:
    return float8.rows_in(graphs.value_of(quantisation.all_input_nodes[0]), graphs.value_of(weight))


def read_as_stored(node: fx.Node, weight: Weight, device: str) -> None:
    """Tell `weight` how `node` is read. If it is narrowed, let `node` have its dtype, and drop the casts."""
    if node.users:
        weight.require(need_of(node, casts_of(node), device))
    if not weight.is_narrowed:
        return
    for quantisation in (casts_of(node) or ()) if weight.scales is not None else ():
        _read_scales(quantisation, node)
    pending = [node]
    while pending:
        view = pending.pop()
        if (value := graphs.value_of(view)) is not None:
            with tensors.no_modes():
                narrowed = tensors.tree_map_only(Tensor, lambda tensor: tensor.to(weight.stored.dtype), value)
            graphs.set_value(view, narrowed, like=view)
        for user in list(view.users):
            if float8_pass.is_written_out(user):
                continue
            if (conversion := marks.conversion_of(user)) is None:
                pending.append(user)
            elif view is node and not conversion.is_private:  # the cast of a view stays, since it may close gaps
                graphs.replace(user, node)


def _read_scales(quantisation: fx.Node, weight: fx.Node) -> None:
    """Put the stored values, and the stored scales of their rows, in the place of what would be computed."""
    scales, (_, rows) = weight.meta[SCALES], _rows(quantisation, weight)  # type: ignore[misc]
    with quantisation.graph.inserting_before(quantisation), tensors.no_modes():
        for op, *args in ((aten.view.default, [-1, 1]), (aten.slice.Tensor, 0, rows.start, rows.stop, rows.step)):
            with tensors.fake_mode_of(graphs.value_of(scales)):
                value = op(graphs.value_of(scales), *args)
            graphs.set_value(scales := scales.graph.call_function(op, (scales, *args)), value, like=weight)
            marks.inherit_origin(scales, quantisation)
    for part in list(quantisation.users):
        graphs.replace(part, scales if part.args[1] else quantisation.args[0])
    quantisation.graph.erase_node(quantisation)


# Widening


aten = torch.ops.aten

# The place of the table among the arguments.
_LOOKUPS: dict[object, int] = {
    F.embedding: 1, torch.embedding: 0, aten.embedding.default: 0, operator.getitem: 0, aten.index.Tensor: 0,
    torch.index_select: 0, "index_select": 0, aten.index_select.default: 0,
}  # fmt: skip


def read_rounded(node: fx.Node, name: str, dtype: torch.dtype, form: Form) -> None:
    """Let `node`, which the graph takes for the float32 weight `name`, be that weight in `dtype`."""
    if form is Form.SYMBOLIC:  # there are no values to go by
        with node.graph.inserting_after(node):
            wide = node.graph.call_method("float", (node,))
        node.replace_all_uses_with(wide, delete_user_cb=lambda user: user is not wide)
        return
    if node in aliases.written(node.graph):
        raise AmpFxError(f"The model writes to {name!r}, which compact=True has rounded. Freeze with example inputs.")
    with tensors.no_modes():
        _push(node, dtype, Caster(form))


def _push(node: fx.Node, dtype: torch.dtype, caster: Caster) -> None:
    value, wide = graphs.value_of(node), None
    with tensors.fake_mode_of(value):
        graphs.set_value(node, value.detach().to(dtype).requires_grad_(value.requires_grad), like=node)
    for user in sorted(node.users):
        conversion = marks.conversion_of(user)
        if conversion is not None and conversion.is_ours and conversion.dtype == dtype and not conversion.is_private:
            graphs.replace(user, node)
        elif _takes_any_dtype(user, node, value):
            _push(user, dtype, caster)
        else:
            if wide is None:
                with node.graph.inserting_before(user):
                    wide = caster.convert(node, Conversion(value.dtype, is_of_result=True))
                marks.inherit_origin(wide, user)
                graphs.value_of(wide).requires_grad_(value.requires_grad)
            user.replace_input_with(node, wide)
    if wide is None and (not node.users or (node.target in _LOOKUPS and "val" in node.meta)):
        with node.graph.inserting_after(node):  # a tracer that is still running may be about to return it
            wide = caster.convert(node, Conversion(value.dtype, is_of_result=True))
        marks.inherit_origin(wide, node)
    if wide is not None and node.op != "placeholder" and node.target is not graphs.TO_COPY:
        graphs.note_replacement(node, wide)


def _takes_any_dtype(user: fx.Node, node: fx.Node, value: Tensor) -> bool:
    result, place = graphs.value_of(user), _LOOKUPS.get(user.target)
    if not isinstance(result, Tensor) or result.dtype != value.dtype or marks.converts(user):
        return False
    is_lookup = place is not None and len(user.args) > place and user.args[place] is node
    is_view = user.all_input_nodes[0] is node and tensors.share_memory(result, value)
    return (is_lookup or is_view) and (result.is_contiguous() or (result.dim() == 2 and result.t().is_contiguous()))
