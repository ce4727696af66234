"""What becomes of the result of `x += y`, as far as the bytecode around it tells."""

from __future__ import annotations

import bisect
import dis
import functools
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Literal, TypeAlias

# "dead": nothing can come of it. "carried": an earlier line of a loop reads it. "live": a later
# line may. "stored": it is not in a local variable, but in a global, an attribute or an item.
Fate: TypeAlias = Literal["dead", "carried", "live", "stored"]

_ENDS = ("RETURN", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_OUTLETS = (
    *("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF"),
    *("YIELD_VALUE", "RAISE_VARARGS"),
)


@functools.lru_cache(1024)
def fate_of(code: CodeType, offset: int) -> Fate:
    """Of the augmented assignment that the instruction at `offset` computes."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    store = next(place for place, each in enumerate(instructions) if each.offset > offset)
    is_local = instructions[store].opname.startswith("STORE_FAST")
    if not is_local or not {"locals", "vars", "eval", "exec"}.isdisjoint(code.co_names):
        return "stored"
    if code.co_argcount and _has_no_outlet(instructions):
        return "dead"
    loads = list(_later_loads(code, instructions, store))
    return "dead" if not loads else "carried" if min(loads) < store else "live"


def _accesses(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """Each "LOAD", "STORE" or "DELETE" of a local variable. From Python 3.13 there may be two."""
    if "_FAST" not in instruction.opname:
        return []
    kinds = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return list(zip(kinds, names, strict=False))


def _is_update(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")


def _later_loads(
    code: CodeType, instructions: Sequence[dis.Instruction], store: int
) -> Iterator[int]:
    """The places that may load what `store` stores, or what further updates make of it."""
    (_, name), *rest = _accesses(instructions[store])
    if ("LOAD", name) in rest:
        yield store
    # The load and the store of an update's target start where the update does.
    updates = {
        update.positions[::2]
        for update, after in itertools.pairwise(instructions)
        if _is_update(update) and update.positions and _accesses(after)[:1] == [("STORE", name)]
    }
    offsets = [each.offset for each in instructions]
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending, seen = [store + 1], {store}
    while pending:
        if (place := pending.pop()) in seen or place == len(instructions):
            continue
        seen.add(place)
        here = instructions[place]
        kinds = [kind for kind, variable in _accesses(here) if variable == name]
        if here.positions and here.positions[::2] in updates:
            del kinds[:1]  # the update's own load or store
        if kinds[:1] == ["LOAD"]:
            yield place
        if set(kinds) <= {"LOAD"}:
            targets = [each.target for each in handlers if each.start <= here.offset < each.end]
            targets += [here.argval] if here.opcode in dis.hasjrel else []
            pending += [bisect.bisect_left(offsets, offset) for offset in targets]
            pending += [] if here.opname.startswith(_ENDS) else [place + 1]


def _has_no_outlet(instructions: Sequence[dis.Instruction]) -> bool:
    """Whether the function returns no value, stores only locals, and calls nothing for effect.

    Its author can only have meant it to update its arguments in place.
    """
    for before, here in itertools.pairwise(instructions):
        if here.opname == "RETURN_VALUE" and (before.argrepr != "None" or here.is_jump_target):
            return False
        is_statement = here.opname == "POP_TOP" and "CALL" in before.opname
        extends_list = here.opname == "BINARY_OP" and before.opname == "BUILD_LIST"
        if here.opname in _OUTLETS or is_statement or extends_list:
            return False
    return True
