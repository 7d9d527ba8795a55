"""Where accuracy is lost, and the policy that gets it back."""

from amp_fx.numerics.compare import compare
from amp_fx.numerics.comparison import Comparison
from amp_fx.numerics.search import TuneError
from amp_fx.numerics.tune import tune

__all__ = ["Comparison", "TuneError", "compare", "tune"]
