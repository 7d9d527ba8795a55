"""A call of an aten operator, as a value."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from amp_fx.compat import dispatcher
from amp_fx.compat.dispatcher import Op


@dataclass(frozen=True)
class Invocation:
    """One call of an operator, with its arguments as the dispatcher passes them."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def named(self) -> dict[str, Any]:
        """The arguments that were passed, by name."""
        names = (argument.name for argument in dispatcher.schema(self.op).arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def tensors(self) -> Iterator[Tensor]:
        """The tensor arguments, from left to right."""
        for value in (*self.args, *self.kwargs.values()):
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, Tensor):
                    yield item

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Invocation":
        """The same call on converted tensors. They are visited in the order in which autocast casts them."""

        def visit(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [visit(item) for item in value]
            return convert(value) if isinstance(value, Tensor) else value

        step = -1 if dispatcher.casts_right_to_left() else 1
        values = [visit(value) for value in (*self.args, *self.kwargs.values())[::step]][::step]
        count = len(self.args)
        return Invocation(self.op, tuple(values[:count]), dict(zip(self.kwargs, values[count:], strict=True)))

    def updated_statistics(self) -> list[Tensor]:
        """The running statistics that a normalisation writes to, which its schema does not admit."""
        named = self.named()
        if not (named.get("training") or named.get("use_input_stats")):
            return []
        return [named[name] for name in ("running_mean", "running_var") if named.get(name) is not None]
