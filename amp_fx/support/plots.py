"""Figures, for which matplotlib is an extra."""

from typing import Any

from amp_fx.support.errors import AmpFxError


def subplots(rows: int) -> tuple[Any, Any]:
    """A figure and its axes, one above the other."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise AmpFxError('plot needs matplotlib. Install the plot extra: pip install ".[plot]" in a clone.') from None
    figure, axes = pyplot.subplots(rows, sharex=True, figsize=(9, 2 + 2 * rows), layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice
    return figure, axes
