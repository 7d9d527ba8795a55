"""Dynamo's guards, without those that cannot change a result. Each one is checked at every call."""

from torch._dynamo import guards
from torch._dynamo.symbolic_convert import InstructionTranslator


def drop_idle_hook_guards(needs_grad: bool) -> None:
    """For a backend to call. Dynamo watches six dictionaries in each module, of which inference needs two."""
    installed = InstructionTranslator.current_tx().output.guards.inner
    on_no_hooks = [each for each in installed if each.create_fn is guards.GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT]
    empty = {each.name for each in on_no_hooks}
    for guard in on_no_hooks:
        hooks, with_kwargs, _ = guard.name.rpartition("_with_kwargs")
        describes_no_hook = bool(with_kwargs) and hooks in empty
        never_runs = not needs_grad and guard.name.endswith(("._backward_hooks", "._backward_pre_hooks"))
        if describes_no_hook or never_runs:
            installed.discard(guard)
