"""The `except` and `finally` blocks around the code that Dynamo is tracing. A graph has none of them."""

import enum
import itertools
from collections.abc import Iterator
from types import CodeType

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.ctx_manager import GenericContextWrappingVariable

from amp_fx.support import source

_NOT_FROM_KERNELS = {"AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "StopIteration", "TypeError"}


class Handling(enum.IntEnum):
    """What would happen to an error of a kernel."""

    NONE = 0
    CLEANS_UP = 1
    CATCHES = 2
    CATCHES_OUT_OF_MEMORY = 3


def around(frame: InstructionTranslatorBase) -> Handling:
    """The strongest handler of the user's, in this frame or in those that it is inlined into."""
    found = Handling.NONE if frame.parent is None else around(frame.parent)
    if frame.f_code.co_filename.startswith(source.PREFIXES):
        return found
    for block in frame.block_stack:
        if isinstance(block.with_context, GenericContextWrappingVariable):
            is_torchs = type(block.with_context.cm_obj).__module__.startswith("torch.")
            found = found if is_torchs else max(found, Handling.CLEANS_UP)
    entry, seen = frame.current_instruction.exn_tab_entry, set()
    while entry is not None and id(entry.target) not in seen:
        seen.add(id(entry.target))
        if entry.target.opname == "PUSH_EXC_INFO":
            found = max(found, _kind(frame, entry.target))
        entry = entry.target.exn_tab_entry
    return (
        Handling.CATCHES_OUT_OF_MEMORY if seen and found is Handling.CATCHES and _names_memory(frame.f_code) else found
    )


def _names_memory(code: CodeType) -> bool:
    """By the error's class, or by its message."""
    words = (word.lower().replace(" ", "") for word in (*code.co_names, *code.co_consts) if isinstance(word, str))
    return any("outofmemory" in word for word in words)


def _kind(frame: InstructionTranslatorBase, start: Instruction) -> Handling:
    def from_(first: Instruction) -> Iterator[Instruction]:
        following = itertools.islice(frame.instructions, frame.indexof[first], None)
        return (
            instruction
            for instruction in following
            if instruction.opname not in ("PUSH_EXC_INFO", "NOP", "EXTENDED_ARG")
        )

    clause, names = from_(start), set[str]()
    while True:
        step = next(clause)
        if step.opname.startswith(("LOAD_", "BUILD_TUPLE")):
            names |= {step.argval} if isinstance(step.argval, str) else set()
        elif step.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH") and not names <= _NOT_FROM_KERNELS:
            return Handling.CATCHES
        elif step.opname == "CHECK_EXC_MATCH":
            clause, names = from_(next(instruction.target for instruction in clause if instruction.target)), set()
        elif step.opname in ("WITH_EXCEPT_START", "RERAISE") and not names:
            return Handling.NONE
        else:
            return Handling.CATCHES if step.opname == "POP_TOP" and not names else Handling.CLEANS_UP
