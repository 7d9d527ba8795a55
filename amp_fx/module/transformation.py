"""The insides of a transformed module: its program, the route that calls take, and the graphs that it shows."""

from collections.abc import Callable
from dataclasses import replace

from amp_fx.compat import dispatcher, exports, graphs, keys, tensors, tracers
from amp_fx.module.edited import Edited
from amp_fx.module.program import Part, Program, refuse_proxies
from amp_fx.module.routes import Eager, Exported, Guarded, Route
from amp_fx.module.shortcut import MISS, Shortcut, ToAutocast, ToGraph
from amp_fx.module.views import GraphViews
from amp_fx.passes.standalone import View
from amp_fx.runtime import suspension
from amp_fx.runtime.weights import Showing
from amp_fx.support.batches import Batch

_EAGER = Eager()


class Transformation:
    """Calls take `route`, unless the graph is edited or somebody is tracing them."""

    def __init__(self, program: Program, route: Route | None = None, edit: View | None = None) -> None:
        self.program, self.views = program, GraphViews(program)
        self._route = route or (Guarded() if program.settings.capture else _EAGER)
        self._shortcuts: dict[str, Shortcut] = {}  # by the path of the module
        self.edited = Edited(replace(edit, graph=graphs.copy_of(edit.graph)), self.views) if edit else None

    def route(self, compiler: object = None) -> Route:
        """The route of a call that is made now, inside the `torch.compile` of this `compiler`."""
        self.program.follow_edits()
        if self.edited is not None:
            return self.edited
        if exports.is_tracing():
            return self._route if isinstance(self._route, Exported) else Exported()
        if tracers.traced_below_autocast() or tensors.in_func_transform():  # these need to see each operator
            return Eager(Showing.ORIGINAL_DTYPES)
        is_default = isinstance(self._route, Guarded) or not self.program.settings.capture
        return Guarded(compiler) if compiler and is_default else self._route

    @dispatcher.untraced
    def call(
        self, args: tuple[object, ...], kwargs: dict[str, object], compiler: object, part: Part | None = None
    ) -> object:
        """Run the program's own target, or else `part`."""
        path = part.path if part else ""
        shortcut = None if compiler else self._shortcuts.get(path)
        if shortcut and (result := shortcut.call(part and part.function, args, kwargs)) is not MISS:
            return result
        refuse_proxies(args)
        route, program, caller = self.route(compiler), self.program, keys.current()
        capturer = program.capturer(route.compiler) if isinstance(route, Guarded) else None
        if capturer is not None:
            capturer.served.value = None
        result = self._finished(route.call(program, Batch(args, kwargs), part))
        if program.settings.device not in dispatcher.autocast_devices():  # a shortcut reads the autocast dtype
            return result
        if capturer is None:
            if route is _EAGER and ToAutocast.is_possible(program):
                self._shortcuts[path] = ToAutocast(program, self._finished)
        elif (served := capturer.served.value) is not None and served.path == path and program.needs_only_its_graph():
            self._shortcuts[path] = ToGraph(program, served, caller)
        return result

    @dispatcher.untraced
    def call_around(self, function: Callable[..., object], batch: Batch) -> object:
        """Run the Python that leads to a call, such as hooks, under the policy."""
        if exports.is_tracing():  # the tracer is told of the call alone
            return function(*batch.args, **batch.kwargs)
        with self.program.running(has_graphs=False):
            return function(*batch.args, **batch.kwargs)

    @dispatcher.untraced
    def call_method(self, method: Callable[..., object], batch: Batch) -> object:
        """Run one of the model's other methods."""
        result = self._finished(self.route().call_method(self.program, method, batch))
        return self.program.io_types.restored(result, batch)

    def _finished(self, result: object) -> object:
        if suspension.is_suspended(result):
            return suspension.resumed_by(lambda step: self.call_method(step, Batch()), result)
        return result

    def compile(self, compiler: object) -> None:
        """Hand each graph to this compiler from now on."""
        self._route = Guarded(compiler)
        self._shortcuts.clear()

    def view(self) -> View:
        """What the module shows as its graph."""
        return self.views.main() if self.edited is None else self.edited.view

    def adopt_edits(self) -> View:
        """Let calls run the last graph that was shown and then changed. Returns what is shown now."""
        changed = [each for each in (*self.views.shown, self.view()) if each.is_changed]
        self.edited = Edited(changed[-1], self.views) if changed else None
        self._shortcuts.clear()
        return self.view()
