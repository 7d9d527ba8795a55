"""For export: a static cache that was allocated in the model's dtype takes 16-bit values.

Eager autocast raises there, but fake tensors do not, so the exported program would be made, and could not run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WIDENED = ((torch.float32, torch.float16), (torch.float32, torch.bfloat16))


class WideningWrites(torch.overrides.TorchFunctionMode):
    """Converts what `index_copy_` writes to the dtype of its destination. Dynamo traces this."""

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if function is Tensor.index_copy_ and len(args) == 4 and (args[0].dtype, args[3].dtype) in _WIDENED:
            # For `to`, a strict export would add a check of the dtype, and get it wrong.
            args = (*args[:3], torch.empty_like(args[3], dtype=args[0].dtype).copy_(args[3]))
        return function(*args, **kwargs or {})
