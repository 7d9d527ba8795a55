"""`keep_io_types`: the dtypes that a model's outputs have with casting off."""

import functools
from typing import TYPE_CHECKING

import torch

from amp_fx.policy.settings import Settings
from amp_fx.runtime.weights import Showing, Weights
from amp_fx.support import results
from amp_fx.support.batches import Batch
from amp_fx.support.devices import LOW_DTYPES

if TYPE_CHECKING:
    from amp_fx.module.program import Program

Dtypes = list[torch.dtype] | None


class IoTypes:
    """A capture tells them, for each kind of call. Where none can, what is in the low dtype is taken to be float32."""

    def __init__(self, program: "Program") -> None:
        self._program = program
        self._known: dict[object, Dtypes] = {}

    def captured(self, batch: Batch) -> Dtypes:
        """The dtypes for this call, if it is one graph."""
        program, settings = self._program, self._program.settings
        plain = Settings(rulebook=settings.rulebook, dtype=settings.dtype, enabled=False)
        with program.weights.showing(Showing.ORIGINAL):
            found = program.variant(weights=Weights(program.model), settings=plain).whole_graph(batch)
        result = found and found.lowered.signature.result
        return result.dtypes if result else None

    def restored(self, result: object, batch: Batch, *, may_capture: bool) -> object:
        """`result`, which is that of a call of the whole model with `batch`, in those dtypes."""
        kind = tuple(results.dtypes(result)), tuple(each.dtype for each in batch.tensors())
        if may_capture and kind not in self._known:
            self._known[kind] = self.captured(batch)
        return self.converted(result, self._known.get(kind))

    def converted(self, result: object, wanted: Dtypes = None) -> object:
        """`result` in the dtypes `wanted`, if they are known and fit."""
        given, low = results.dtypes(result), self._program.settings.cast_to()
        if wanted is None or len(wanted) != len(given):
            wanted = [torch.float32 if each == low else each for each in given]
        return results.with_dtypes(result, wanted)

    def starts_low(self, batch: Batch) -> bool:
        """Whether an output may be in 16 bits because an argument or a weight is, so that only a capture can tell."""
        return self._has_low_weights or any(each.dtype in LOW_DTYPES for each in batch.tensors())

    @functools.cached_property
    def _has_low_weights(self) -> bool:
        frozen = self._program.weights.by_name().values()
        return any(each.dtype in LOW_DTYPES for each in frozen or self._program.model.parameters())
