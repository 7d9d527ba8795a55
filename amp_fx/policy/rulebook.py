"""A policy at work on one device: which rule an operator gets there. The precedence is in docs/policies.md."""

import functools
from dataclasses import dataclass, field, replace

import torch

from amp_fx.compat import dispatcher, locks
from amp_fx.compat.dispatcher import Op
from amp_fx.policy import files, operators, products
from amp_fx.policy.files import Document
from amp_fx.policy.overrides import Override
from amp_fx.policy.policy import Policy, Row, document_of, mirrored_device, rows, without_overrides
from amp_fx.policy.rules import Rule
from amp_fx.support import source
from amp_fx.support.devices import FLOAT8
from amp_fx.support.errors import AmpFxError

Scope = tuple[int, ...]  # the overrides whose modules are running, outermost first, by their place in the policy

_STOCK_DEVICES = ("cpu", "cuda", "xpu", "mps", "mtia", "maia")


@dataclass(frozen=True)
class Verdict:
    """The rule for an operator. With none, it has an autocast kernel that no row describes."""

    rule: Rule | None
    reason: str
    is_override: bool = False
    dtype: torch.dtype | None = None  # for `lower`, in place of the region's own

    def low_dtype(self, of_region: torch.dtype) -> torch.dtype:
        """The 16-bit dtype of the call. A product in float8 has that of its region."""
        return of_region if self.dtype in (None, FLOAT8) else self.dtype  # type: ignore[return-value]


@dataclass(frozen=True)
class Rulebook:
    """`policy` holds for the tensors of `device`. Regions for other devices follow their own tables."""

    device: str
    policy: Policy
    simulated: str | None = None  # the accelerator that the CPU stands for
    _verdicts: dict[tuple[Op, str, Scope], Verdict | None] = field(default_factory=dict, compare=False, repr=False)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Rulebook, (self.device, self.policy, self.simulated)

    @locks.cached_property
    def is_native(self) -> bool:
        """Whether eager autocast alone would do what this rulebook asks."""
        return self.policy == _own_policy(self.device)

    @locks.cached_property
    def has_native_table(self) -> bool:
        """Whether autocast itself follows the table, so that only overrides are left to us."""
        return without_overrides(self.policy) == _own_policy(self.device)

    @locks.cached_property
    def needs_only_autocast(self) -> bool:
        """Whether it asks for no more than regions around modules, so that no operator has to be intercepted."""
        return self.has_native_table and not any(found.ops or found.dtype == FLOAT8 for found in self.policy.overrides)

    @locks.cached_property
    def dtypes(self) -> frozenset[torch.dtype]:
        """Those that overrides name."""
        return frozenset(override.dtype for override in self.policy.overrides if override.dtype is not None)

    @locks.cached_property
    def overrides_operators_everywhere(self) -> bool:
        """Whether an override of operators holds outside any module that it names."""
        return any(not override.selects_modules for override in self.policy.overrides)

    def disabling_override(self, scope: Scope) -> Override | None:
        """The innermost override of whole modules in `scope`, if it turns casting off."""
        found = self._innermost(scope)
        return found if found and found.rule is not Rule.LOWER else None

    def _innermost(self, scope: Scope) -> Override | None:
        overrides = self.policy.overrides
        return next((overrides[index] for index in reversed(scope) if not overrides[index].ops), None)

    def widens(self, scope: Scope) -> bool:
        """Whether that override is one to fp32."""
        override = self.disabling_override(scope)
        return override is not None and override.rule is Rule.FP32

    def overrides_operators(self, scope: Scope) -> bool:
        """Whether any override of `scope` needs to see operators: it names some, or a dtype."""
        return any(self.policy.overrides[index].ops or self.policy.overrides[index].dtype for index in scope)

    def verdict(self, op: Op, device: str, scope: Scope = ()) -> Verdict | None:
        """None means that `op` has no rule, though the operators that it calls may."""
        if operators.is_custom(op):  # its author can register a kernel at any time
            return self._decide(op, device, scope)
        key = (op, device, scope)
        if key not in self._verdicts:
            self._verdicts[key] = self._decide(op, device, scope)
        return self._verdicts[key]

    def follow_registrations(self) -> None:
        """Decide again on the operators that have got an autocast kernel meanwhile."""
        for (op, device, scope), verdict in list(self._verdicts.items()):
            if verdict is None and dispatcher.has_autocast_kernel(op, device):
                self._verdicts[op, device, scope] = self._decide(op, device, scope)

    def hides_calls(self, op: Op, device: str) -> bool:
        """Whether the kernel of `op` may call operators that have rules, unseen by fake tensors."""
        inner = None if dispatcher.is_composite(op) else operators.CALLS.get(dispatcher.packet_name(op))
        return operators.hides_calls(op, device) or bool(inner and self.verdict(dispatcher.overloads(inner)[0], device))

    def watched(self) -> list[str]:
        """The dispatcher names of all the operators that may get a verdict, or that may hide one."""
        document = document_of(self.policy)
        devices = {self.device, "cpu", "cuda", mirrored_device(document) or "cpu"}
        registered = [name for device in devices for name in dispatcher.autocast_op_names(device)]
        return [
            *(found for name in _rows(document) for found in operators.dispatcher_names(name)),
            *registered,
            *self.overridden(),
        ]

    def overridden(self) -> list[str]:
        """The dispatcher names of the operators that overrides name, or give a dtype to."""
        names = [name for override in self.policy.overrides for name in override.ops]
        if self.dtypes:
            names += [name for name, row in _rows(document_of(self.policy)).items() if row.rule is Rule.LOWER]
            names += [*products.NAMES, *products.COMPOSITES]
        return [found for name in names for found in operators.dispatcher_names(name)]

    def idle_overrides(self) -> list[Override]:
        """The overrides of PyTorch's own operators, and those to a dtype, that no call so far has come under."""
        asked = [
            ({str(op), dispatcher.packet_name(op)}, scope, found)
            for (op, _, scope), found in list(self._verdicts.items())
        ]

        def is_idle(index: int, override: Override) -> bool:
            inside = [(names, found) for names, scope, found in asked if index in scope or not override.selects_modules]
            if override.ops:
                is_torchs = all(name.startswith("aten.") for name in override.ops)
                return is_torchs and not any(names & _reached(override) for names, _ in inside)
            return override.dtype is not None and not any(found and found.rule is Rule.LOWER for _, found in inside)

        return [override for index, override in enumerate(self.policy.overrides) if is_idle(index, override)]

    def _decide(self, op: Op, device: str, scope: Scope) -> Verdict | None:
        document = document_of(self.policy if device == self.device else _own_policy(device))
        registered = (
            Verdict(None, f"its {device} autocast kernel") if dispatcher.has_autocast_kernel(op, device) else None
        )
        if dispatcher.schema(op).is_mutable:
            return registered
        names = (str(op), dispatcher.packet_name(op))
        if FLOAT8 in self.dtypes and names[1] in products.COMPOSITES:  # float8 meets the product inside
            inner = self.verdict(dispatcher.overloads(f"{products.COMPOSITES[names[1]]}.default")[0], device, scope)
            named = _winning_override(document.overrides, names, scope)
            if inner is not None and inner.dtype == FLOAT8 and (named is None or named.dtype == FLOAT8):
                return None
        if override := _winning_override(document.overrides, names, scope):
            return Verdict(override.rule, override_reason(override), True, override.dtype)
        if self.simulated == "cuda" and names[1] in operators.RECURRENT:
            return Verdict(Rule.LOWER, "cuDNN's kernel")
        if registered and (device not in _STOCK_DEVICES or names[1] in operators.MORE_THAN_CASTS):
            return registered
        row = next(filter(None, map(_rows(document).get, names)), None)
        if row and (row.mirrors is None or dispatcher.has_autocast_kernel(op, row.mirrors)):
            around = self._innermost(scope) if row.rule is Rule.LOWER and device == self.device else None
            if around is None or around.dtype is None:
                return Verdict(row.rule, row.table)
            # A 16-bit dtype is that of the region by now, unless the author has opened another inside.
            return Verdict(row.rule, override_reason(around), True, FLOAT8 if around.dtype == FLOAT8 else None)
        mirrored = mirrored_device(document)
        if names[0].endswith(".vec") and "upsample" in names[0]:  # it works out sizes; tracers would split it further
            return self.verdict(dispatcher.overloads(f"{names[1]}.default")[0], device, scope)
        if names[1] in operators.ENDS_IN and (mirrored or device) != "cpu":
            last = self.verdict(dispatcher.overloads(operators.ENDS_IN[names[1]])[0], device, scope)
            if last is not None and last.rule in (Rule.FP32, Rule.FP32_SET_OPT_DTYPE):
                return last
        if operators.is_custom(op) or mirrored == device:
            return registered
        if mirrored and dispatcher.has_autocast_kernel(op, mirrored):
            raise AmpFxError(
                f"This PyTorch has a {mirrored} autocast kernel for {op}, which the {mirrored} table does not "
                f"describe, so it cannot be followed on {device}. Give it a rule with Policy.override(ops=...)."
            )
        return None


def default_policy(device: str, *, quiet: bool = False) -> Policy:
    """The policy for `device` when the user names none."""
    policy = _own_policy(device)
    if policy == Policy.load("cuda") and device != "cuda" and not quiet:
        source.warn(f"{device} has no autocast rules of its own, so CUDA's table is used. Pass policy= to choose.")
    return policy


def override_reason(override: Override) -> str:
    """How a report names `override`."""
    dtype = f" to {override.precision}" if override.dtype else ""
    return f"override of {override}{dtype}" + (f": {override.reason}" if override.reason else "")


def _own_policy(device: str) -> Policy:
    backend_rules = device not in _STOCK_DEVICES and any(
        name.startswith("aten::") for name in dispatcher.autocast_op_names(device)
    )
    return _policy_for(device, backend_rules)


@functools.cache
def _policy_for(device: str, backend_rules: bool) -> Policy:
    if backend_rules:
        return Policy(Document())  # no rows, so each of the backend's kernels is probed
    return Policy.load(device if device in files.built_in_names() else "cuda")


def _rows(document: Document) -> dict[str, Row]:
    return rows(replace(document, overrides=()))


def _winning_override(overrides: tuple[Override, ...], names: tuple[str, ...], scope: Scope) -> Override | None:
    matching = [
        (override.selects_modules, index)
        for index, override in enumerate(overrides)
        if set(names) & _reached(override) and (index in scope or not override.selects_modules)
    ]
    return overrides[max(matching)[1]] if matching else None


def _reached(override: Override) -> set[str]:
    inner = (products.COMPOSITES.get(name, name) for name in override.ops) if override.dtype == FLOAT8 else ()
    return {*override.ops, *inner}
