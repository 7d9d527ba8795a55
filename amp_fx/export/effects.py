"""What the model does besides computing its result. A graph does it too, or has no need to, or is refused.

1. A buffer that is assigned a value of its own shape and dtype is written to in place.
2. An argument may be changed if it is returned.
3. A value may be kept if it depends on no input's data and no random number, and if a second call changes nothing
   more. That is a cache, which the graph computes at each call.
4. Anything else is an error: state, a counter, a log, and a draw from Python's generators.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from amp_fx.capture import exporting
from amp_fx.compat import exports, graphs, modules, programs, sizes, tensors
from amp_fx.compat.patching import ABSENT
from amp_fx.export import caches, reference, small_sizes
from amp_fx.export.reference import Reference
from amp_fx.module.mixed import session_of
from amp_fx.passes import marks
from amp_fx.support import copies, randomness, snapshots, trees
from amp_fx.support.batches import Batch
from amp_fx.support.errors import AmpFxError
from amp_fx.support.reach import Reach
from amp_fx.support.snapshots import Change, Snapshot

_REFUSAL = "A plain graph cannot hold this model:"
_STATE_ADVICE = "Return such a value and take it as an argument, or write it into a buffer in place."
_FIRST_CALL_ADVICE = "If only the first call does that, call the model once before this."


class Effects:
    """Watches the traces of one module, and undoes what they change."""

    def __init__(self, mixed: nn.Module) -> None:
        self._mixed = mixed
        self.cached: list[str] = []  # what the last trace has kept, which `check_settles` must confirm as case 3
        self.names: set[str] = set()  # that the model's code spells

    def traced(self, batch: Batch, named: dict[str, object]) -> object:
        """The plain result of the call, which the tracer records. `named` has its arguments."""
        given = {name: value for name, value in named.items() if not caches.is_cache(value)}
        for name, tensor in trees.named(named).items():
            exporting.name_input(tensor, name)
        with randomness.private() as generator:
            reach = reference.reach_of(self._mixed, **{"torch's default generator": generator})
            with Snapshot(reach) as model, Snapshot(Reach(given, with_shared=False)) as arguments:
                result = self._mixed(*batch.args, **batch.kwargs)
                returned = snapshots.parts_of(result)
                _check_arguments(arguments.changes(), returned)
                changes = self._without_buffers(model.changes(), returned)
                _check_kept(changes, _tensors_in(named))
                self.cached, self.names = [change.name for change in changes], reach.names
                return reference.plain(result)

    def _without_buffers(self, changes: list[Change], returned: list[object]) -> list[Change]:
        """Carry out case 1, and give the other changes."""
        holders = {id(holder) for holder in modules.buffer_holders(session_of(self._mixed).model)}
        in_use = [*returned, *(change.new for change in changes)]  # the old value must stay what it is for these
        others = []
        for change in changes:
            old, new = change.old, change.new
            fits = id(change.place.holder) in holders and isinstance(old, Tensor) and _is_like(new, old)
            if fits and not any(tensors.share_memory(value, old) for value in in_use):
                old.copy_(new.detach())
            else:
                others.append(change)
        return others

    def check_settles(self, exported: ExportedProgram, model: Reference, example: Batch) -> None:
        """Raise unless a second call of the model gives what the first gave, and changes nothing more."""
        if not self.cached or not reference.can_run(exported, example):
            return
        writes = reference.writes_to_parameters(exported)
        module = model.beside(exported).on_copy()

        def call(batch: Batch = example) -> reference.Results:
            restored = _tensors_restored(session_of(module).model, with_parameters=writes)
            with restored, randomness.private(), randomness.borrowed(0):
                return reference.results(module, model.adapt(batch))

        with snapshots.trial(model.reach), exports.on_tracing_path():
            first, between, second = call(), Snapshot(reference.reach_of(module)), call()
            changed = [change.name for change in between.changes() if not _is_same_value(change.old, change.new)]
            is_same_later = _agrees_at_other_sizes(exported, example, call)
        if changed:
            raise AmpFxError(f"{_REFUSAL} each call changes {changed[0]}, which a graph would not. {_STATE_ADVICE}")
        if not (reference.matches(lambda: reference.run_graph(exported, example), first, second) and is_same_later):
            raise AmpFxError(
                f"{_REFUSAL} a call sets {self.cached[0]}, and the next gives another result. {_FIRST_CALL_ADVICE}"
            )


def check_example(exported: ExportedProgram, model: Reference, example: Batch) -> None:
    """Raise if the model has a source of change that no trace shows, such as a clock."""
    if reference.can_run(exported, example) and _differs(exported, example, model.beside(exported).result):
        raise AmpFxError(
            f"{_REFUSAL} the two differ for the example itself. Does the model read a clock, make a random "
            "generator of its own, or ask whether two arguments are one tensor?"
        )


def _agrees_at_other_sizes(
    exported: ExportedProgram, example: Batch, call: Callable[[Batch], reference.Results]
) -> bool:
    """What the model has kept of one call's sizes must not bear on the next."""
    leaves, found = tensors.tree_leaves((example.args, example.kwargs)), programs.dynamic_sizes(exported)
    now = {(index, dim): leaves[index].shape[dim] for places in found.values() for index, dim in places}
    other = small_sizes.resized(example, {place: size - 1 if size > 2 else size + 1 for place, size in now.items()})
    return not _differs(exported, other, call)


def _differs(exported: ExportedProgram, batch: Batch, call: Callable[[Batch], reference.Results]) -> bool:
    """Whether the graph and the model both give a result, and not the same."""
    with contextlib.suppress(Exception):
        run = functools.partial(reference.run_graph, exported, batch)
        return not reference.matches(run, run(), call(batch))
    return False


def _check_arguments(changes: list[Change], returned: list[object]) -> None:
    for change in changes:
        if change.new is not ABSENT and not any(change.place.holder is part for part in returned):
            raise AmpFxError(f"{_REFUSAL} it writes to its argument {change.name}, which a graph would not. Return it.")


def _check_kept(changes: list[Change], inputs: list[Tensor]) -> None:
    varying = _varying(inputs) if changes else set()
    for change in changes:
        if change.place.is_generator:
            raise AmpFxError(
                f"{_REFUSAL} it uses a random generator through {change.name}, and a graph would always have the same "
                "numbers. Draw them with torch.rand and its like, and set no seed in the model."
            )
        for part in snapshots.parts_of(change.new):
            is_tensor = isinstance(part, Tensor) and exports.node_of(exports.tracer(), part) in varying
            if is_tensor or sizes.is_from_data(part):
                raise AmpFxError(
                    f"{_REFUSAL} it keeps a value in {change.name} that comes from its inputs or from random numbers, "
                    f"which a graph would not. {_STATE_ADVICE} {_FIRST_CALL_ADVICE}"
                )


def _varying(inputs: list[Tensor]) -> set[fx.Node]:
    """The nodes whose values depend on the data of `inputs`, or on random numbers."""
    tracer = exports.tracer()
    found = {node for tensor in inputs if (node := exports.node_of(tracer, tensor)) is not None}
    for node in tracer.graph.nodes:
        name = marks.operator_name(node).removeprefix("aten.")
        takes_layout = name.startswith(("sym_", "new_")) or name.endswith("_like")
        read = [] if takes_layout else node.all_input_nodes[:1] if name.endswith("_as") else node.all_input_nodes
        if not found.isdisjoint(read) or ((decision := marks.decision_of(node)) and decision.is_random):
            found.add(node)
            if graphs.is_in_place(node):
                memory = graphs.storages_of(node)
                found |= {alias for alias in tracer.graph.nodes if graphs.storages_of(alias) & memory}
    return found


@contextlib.contextmanager
def _tensors_restored(model: nn.Module, *, with_parameters: bool) -> Iterator[None]:
    """Undo the writes that a graph makes too, so that two calls differ only in the model's Python state."""
    buffers = {id(holder) for holder in modules.buffer_holders(model)}
    slots = [(holder, key, holder[key]) for _, holder, key in modules.tensor_slots(model)]
    kept = [(*slot, slot[2].clone()) for slot in slots if with_parameters or not isinstance(slot[2], nn.Parameter)]
    yield
    for holder, key, tensor, values in kept:
        if id(holder) in buffers and _is_like(holder.get(key), tensor):
            holder[key] = tensor
        tensor.data = values


def _is_like(value: object, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.dtype, str(value.shape)) == (tensor.dtype, str(tensor.shape))


def _is_same_value(old: object, new: object) -> bool:
    """Objects that are made anew at each call count as the same if their tensors are."""
    plain = [
        [
            repr(leaf) if isinstance(leaf, bool | int | float | str) else type(leaf)
            for leaf in tensors.tree_leaves(value)
        ]
        for value in (old, new)
    ]
    return plain[0] == plain[1] and trees.same_bits(*(trees.named(_tensors_in(value)) for value in (old, new)))


def _tensors_in(value: object) -> list[Tensor]:
    return [copies.original(part) for part in snapshots.parts_of(value) if isinstance(part, Tensor)]
