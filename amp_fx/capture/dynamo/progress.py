"""A sign of life while a model is captured, and a record afterwards."""

import contextlib
import logging
import re
import sys
import threading
from collections.abc import Iterator

from tqdm import tqdm

_log = logging.getLogger("amp_fx")


def log_capture(module: str, seconds: float, failed_guards: list[str]) -> None:
    """The one INFO record of a capture. `failed_guards` are Dynamo's, for each earlier graph."""
    reasons = dict.fromkeys(
        re.sub(r"^[\d/]+: ", "", each).partition("\n")[0].partition("  #")[0].strip() for each in failed_guards
    )
    because = f"guard failed: {'; '.join(reasons)}" if reasons else "it had no graph"
    _log.info("captured %s in %.2f s (%s)", module, seconds, because)


@contextlib.contextmanager
def shown_if_slow() -> Iterator[None]:
    """After two seconds, and on a terminal only, show that capture is under way."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    done = threading.Event()

    def tick() -> None:
        with tqdm(bar_format="amp_fx: capturing the model [{elapsed}]", delay=2, leave=False) as bar:
            while not done.wait(0.5):
                bar.update()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
