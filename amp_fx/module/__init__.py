"""What users hold, and the routes that a call takes from there."""

from amp_fx.module.mixed import restore

__all__ = ["restore"]  # pickles name it here
