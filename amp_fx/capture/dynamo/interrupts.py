"""Ctrl-C, or the error of another signal's handler, inside a guard. Dynamo takes any error there for a failed guard."""

from collections.abc import Callable, Generator

from amp_fx.support.errors import is_interrupt
from amp_fx.support.threads import PerThread

Check = Callable[[object], bool]

_caught: PerThread[BaseException] = PerThread()


def shielded(check: Check) -> Check:
    """`check`, which keeps an interrupt for `raise_caught`.

    A signal that came while C++ ran is handled as Python starts, so before any `try` of a function. A generator starts
    inside its own. Dynamo checks the guards of a graph in one thread at a time.
    """

    def answers() -> Generator[bool, object, None]:
        answer = False
        while True:
            try:
                while True:  # a jump handles signals too, so it must be inside the `try`
                    answer = check((yield answer))
            except GeneratorExit:
                return
            except BaseException as error:
                answer = False
                if is_interrupt(error):
                    _caught.value = error

    next(running := answers())
    return running.send


def raise_caught() -> None:
    """Call this after guards have failed."""
    if (error := _caught.value) is not None:
        _caught.value = None
        raise error
