"""What users hold, and the path that a call takes from there."""

from amp_fx.module.applied import restore_applied
from amp_fx.module.mixed import restore

__all__ = ["restore", "restore_applied"]  # pickles name them here
