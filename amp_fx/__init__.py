"""Mixed precision as explicit, bit-exact torch.fx graphs. The names in `__all__` are the public API."""

from amp_fx.apply import apply, remove
from amp_fx.autocast import autocast
from amp_fx.export import export
from amp_fx.freeze import freeze
from amp_fx.numerics import Comparison, TuneError, compare, tune
from amp_fx.policy import Policy
from amp_fx.report import Report, explain
from amp_fx.support.errors import AmpFxError
from amp_fx.to_graph import to_graph
from amp_fx.transform import transform
from amp_fx.watch import Watcher, watch

__version__ = "0.2.0"

__all__ = [
    "AmpFxError",
    "Comparison",
    "Policy",
    "Report",
    "TuneError",
    "Watcher",
    "apply",
    "autocast",
    "compare",
    "explain",
    "export",
    "freeze",
    "remove",
    "to_graph",
    "transform",
    "tune",
    "watch",
]
