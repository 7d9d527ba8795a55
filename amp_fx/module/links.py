"""What ties a module to the applications of `amp_fx.apply` that it is part of."""

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from amp_fx.module.applied import Application

LINK = "_amp_fx_link"  # the attribute that holds a module's `Link`


class Link:
    """A module can be shared by several models. Called on its own, it follows the last application."""

    def __init__(self) -> None:
        self.applications: list[Application] = []
        self.keys: tuple[int, ...] = ()  # theirs, in a form that Dynamo takes for a constant
        self.attributes: dict[str, tuple[object, object]] = {}  # what the module had of its own, and what it has now

    def follow(self, applications: "list[Application]") -> None:
        """Make the module part of these, and of no others."""
        self.applications, self.keys = applications, tuple(map(id, applications))


def link_of(module: object) -> Link | None:
    """None for a module that is no part of an applied model."""
    return vars(module).get(LINK) if isinstance(module, nn.Module) else None


def application_of(module: object) -> "Application | None":
    """The application whose whole model `module` is."""
    link = link_of(module)
    return next((each for each in link.applications if each.model is module), None) if link else None
