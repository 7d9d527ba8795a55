"""Tells the code of PyTorch and of amp_fx from the user's."""

import os
from types import CodeType

import torch

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
PREFIXES = (OURS, os.path.dirname(torch.__file__) + os.sep, "<eval_with_key>", "<amp_fx")


def is_torch_or_ours(code: CodeType) -> bool:
    """Code that either of them has generated counts too."""
    return code.co_filename.startswith(PREFIXES)
