"""The routes that a call can take, from a transformed module to the model. `edited` has one more."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from amp_fx.capture import exporting
from amp_fx.compat import autograd, dispatcher, exports
from amp_fx.module import methods
from amp_fx.module.io_types import Dtypes
from amp_fx.module.program import Part, Program
from amp_fx.module.shortcut import Steps
from amp_fx.runtime import eager
from amp_fx.runtime.weights import Showing
from amp_fx.support import copies
from amp_fx.support.batches import Batch


class Route(Protocol):
    """A way to run a program. All give the same results."""

    def call(self, program: Program, batch: Batch, part: Part | None = None) -> object:
        """The result of the program's own target, or else of `part`."""

    def call_method(self, program: Program, method: Callable[..., object], batch: Batch) -> object:
        """The result of another of the model's methods, such as `generate`."""


@dataclass(frozen=True)
class Eager:
    """With no graph: the policy is applied as operators are called."""

    showing: Showing = Showing.ORIGINAL
    io_dtypes: Dtypes = None  # for keep_io_types, where they are already known

    @dispatcher.untraced
    def call(self, program: Program, batch: Batch, part: Part | None = None) -> object:
        if not program.settings.capture:
            program.learn_from(batch, part)
        result = self.call_method(program, part.function if part else program.call_target, batch)
        return program.io_types.restored(result, batch, self.io_dtypes)

    def call_method(self, program: Program, method: Callable[..., object], batch: Batch) -> object:
        with program.running(self.showing, has_graphs=False), program.weights.readable_by_python():
            result = method(*batch.args, **batch.kwargs)
        return program.weights.finish(result)


@dataclass(frozen=True)
class Guarded:
    """Through the graph whose guards hold, which is captured if there is none."""

    compiler: object = None  # that of a `torch.compile`, whose backend then gets each graph

    @dispatcher.untraced
    def call(self, program: Program, batch: Batch, part: Part | None = None) -> object:
        if (capturer := program.capturer(self.compiler)) is None:
            return Eager().call(program, batch, part)
        program.learn_from(batch, part)
        with program.running():
            result = capturer.run(part.path, part.function, batch) if part else capturer.run("", program.target, batch)
        graph = capturer.whole.value if program.settings.keep_io_types and not (part and part.path) else None
        wanted = program.io_types.of_graph(graph, batch) if graph else None
        return program.io_types.restored(program.finish(result), batch, wanted)

    def call_method(self, program: Program, method: Callable[..., object], batch: Batch) -> object:
        """The method runs as Python, and each module that it calls as graphs."""
        if (capturer := program.capturer(self.compiler, in_method=True)) is None:
            return Eager().call_method(program, method, batch)
        with program.running(), methods.routing(program.model, Steps(program, capturer)):
            result = method(*batch.args, **batch.kwargs)
        return program.finish(result)


@dataclass(frozen=True)
class Exported:
    """Into the graph that `torch.export` is recording."""

    needs_one_dtype: bool = False
    io_dtypes: Dtypes = None  # for keep_io_types, since nothing can be captured from here
    recordings: list[exporting.Recording] = field(default_factory=list)

    def call(self, program: Program, batch: Batch, part: Part | None = None) -> object:
        result = self.call_method(program, part.function if part else program.call_target, batch)
        return program.io_types.restored(result, batch, self.io_dtypes)

    def call_method(self, program: Program, method: Callable[..., object], batch: Batch) -> object:
        needs_one_dtype = self.needs_one_dtype or torch.onnx.is_in_onnx_export()
        kernels = exports.onednn(program.uses_onednn and not needs_one_dtype)  # ONNX has none of its operators
        with program.running(Showing.STORED, previewing=True, handler=eager.under_tracer), kernels:
            run = functools.partial(method, *batch.args, **batch.kwargs)
            self.recordings.append(exporting.trace(exports.tracer(), run, program.weights, needs_one_dtype))
        return self.recordings[-1].result


def run_on_copy(program: Program, batch: Batch) -> Program:
    """Make a call for real, on a copy of everything. Returns the copy, with what it has captured."""
    twin = program.for_copy(copies.copy_model(program.model))
    with (
        copies.same_randomness(),
        autograd.no_saved_tensor_hooks(),
        program.settings.state(previewing=True).installed(),
    ):
        Guarded().call(twin, batch.deep_copy())
    return twin
