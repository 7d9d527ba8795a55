"""`model.forward = transform(model.forward)`, which `nn.Module` would take for the adding of a submodule."""

import functools

from torch import nn

from amp_fx.compat import modules
from amp_fx.module.applied import Application
from amp_fx.module.mixed import MixedModule, session_of


@functools.cache
def allow() -> None:
    """From now on, a transformed module that is assigned to the name of a method takes its place."""
    nn.modules.module.register_module_module_registration_hook(_assigned)


def _assigned(parent: nn.Module, name: str, value: nn.Module | None) -> None:
    if not isinstance(value, MixedModule) or not callable(getattr(type(parent), name, None)):
        return
    session = session_of(value)
    modules.drop_next_registration(parent, value)
    if session.model is not parent:
        vars(parent)[name] = value
        return
    if session.own_forward is not None:  # the assignment has already removed it
        vars(parent)[name] = session.own_forward
    Application(session, only=name)
