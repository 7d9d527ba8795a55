"""The errors that amp_fx raises, and helpers that make their messages useful."""

import difflib
import functools
import signal
import traceback
from collections.abc import Iterable

import torch

_KERNEL_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError)  # what PyTorch's operators raise
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")  # not every allocator has the class


class AmpFxError(RuntimeError):
    """The base of every error that amp_fx raises. One about a bad argument is a `ValueError` too.

    Example:
        >>> try:
        ...     amp_fx.transform(torch.nn.Linear(2, 2), device="gpu")
        ... except amp_fx.AmpFxError as error:
        ...     isinstance(error, ValueError)
        True
    """


class ArgumentError(AmpFxError, ValueError):
    """An argument, or a file that an argument names, cannot be used."""


class NoGraphError(AmpFxError, AttributeError):
    """No graph can be shown yet. Tools that look at every attribute of a module skip it."""


class TracingMismatch(AmpFxError):
    """A tracer believed in another dtype than a real run gives, so what follows in its graph may be wrong."""


def is_worth_a_plain_run(error: BaseException) -> bool:
    """Whether a kernel has raised `error`, and for another reason than a lack of memory."""
    is_of_kernel = isinstance(error, _KERNEL_ERRORS) and not isinstance(error, AmpFxError | torch.OutOfMemoryError)
    return is_of_kernel and not any(words in str(error) for words in _OUT_OF_MEMORY) and not is_interrupt(error)


def is_interrupt(error: BaseException) -> bool:
    """Whether `error` is Ctrl-C or comes from the handler of a signal, and so says nothing of the code that it met."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = [handler.func if isinstance(handler, functools.partial) else handler for handler in handlers]
    codes = [getattr(function, "__code__", None) for function in (*functions, *(type(f).__call__ for f in functions))]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def pass_on_interrupt(error: BaseException | None) -> None:
    """For a handler of any error. Raise the interrupt that has caused this one, if there is one."""
    while error is not None:
        if is_interrupt(error):
            raise error from None
        error = error.__cause__ or error.__context__


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, which offers the nearest known name if there is one."""
    nearest = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of somebody else's error."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
