"""The structure of a function: its dominators, loops, live registers and paths that stop."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ferrule.frontends.llvm.syntax import Function, Instruction

RETURNED = "%returned value"
_STOPS = re.compile(
    r"_FortranA(Stop|Exit|Abort|FailImage|ReportFatal).*|abort|_?exit|__assert_(fail|rtn)"
    r"|__cxa_throw|_ZN?St.*__throw_.*|llvm\.(ubsan)?trap"
)


@dataclass(eq=False)
class Target:
    """A basic block, or another place that control can go to, with the registers `live` there.

    `number` is its place in reverse postorder. If it is the header of a loop, `body` has the loop's
    blocks. If every path from it ends the program or throws, `stop` is the instruction that does.
    """

    instructions: list[Instruction] = field(default_factory=list)
    phis: list[Instruction] = field(default_factory=list)
    label: str = ""
    successors: list[Target] = field(default_factory=list)
    live: set[str] = field(default_factory=set)
    number: int = -1
    dominator: Target | None = None
    ways_in: int = 0
    body: set[Target] = field(default_factory=set)
    stop: Instruction | None = None

    def dominates(self, other: Target | None) -> bool:
        while other is not None and other.number > self.number:
            other = other.dominator
        return other is self


RETURN = Target(live={RETURNED})


def entry_of(function: Function, stop_in: Callable[[str], Instruction | None]) -> Target:
    """The entry block. `stop_in` tells where a function that never returns stops."""
    blocks = {
        label: Target(
            [x for x in instructions if x.op != "phi"],
            [x for x in instructions if x.op == "phi"],
            label,
        )
        for label, instructions in function.blocks.items()
    }
    for block in blocks.values():
        block.successors = [blocks[label] for label in block.instructions[-1].labels]
    entry = next(iter(blocks.values()))
    _find_stops(_postorder(entry), stop_in)
    order = _postorder(entry)[::-1]
    for number, block in enumerate(order):
        block.number = number
    _find_dominators(order)
    _find_loops(order)
    _find_live_registers(order)
    return entry


def _onward(block: Target) -> Iterator[Target]:
    return (x for x in block.successors if x.stop is None)


def _postorder(entry: Target) -> list[Target]:
    order, seen, path = [], {entry}, [(entry, _onward(entry))]
    while path:
        following = next((x for x in path[-1][1] if x not in seen), None)
        if following is None:
            order.append(path.pop()[0])
        else:
            seen.add(following)
            path.append((following, _onward(following)))
    return order


def _find_stops(postorder: list[Target], stop_in: Callable[[str], Instruction | None]) -> None:
    for block in postorder:
        calls = [x for x in block.instructions if x.callee]
        fatal = [x for x in calls if _STOPS.fullmatch(x.callee or "") or stop_in(x.callee or "")]
        if fatal:
            block.stop = fatal[0]
        elif block.instructions[-1].op == "unreachable":
            block.stop = (calls or block.instructions)[-1]
        elif block.successors and all(x.stop for x in block.successors):
            block.stop = block.successors[0].stop


def _find_dominators(order: list[Target]) -> None:
    """By the iteration of Cooper, Harvey and Kennedy."""
    has_changed = True
    while has_changed:
        has_changed = False
        for block in order:
            for following in _onward(block):
                common = following.dominator or block
                while not common.dominates(block):
                    assert common.dominator is not None
                    common = common.dominator
                has_changed |= common is not following.dominator
                following.dominator = common


def _find_loops(order: list[Target]) -> None:
    before: dict[Target, list[Target]] = {block: [] for block in order}
    for block in order:
        for following in _onward(block):
            before[following].append(block)
            following.ways_in += following.number > block.number
    for header in order:
        pending = [latch for latch in before[header] if header.dominates(latch)]
        header.body = {header} if pending else set()
        while pending:
            if (block := pending.pop()) not in header.body:
                header.body.add(block)
                pending += before[block]


def _find_live_registers(order: list[Target]) -> None:
    """A phi is set by the jump to its block. Registers of the entry block never change."""

    def used(instruction: Instruction) -> set[str]:
        return {x.value for x in instruction.operands if isinstance(x.value, str)}

    defined = {block: {x.name for x in block.instructions} for block in order}
    changing = {x.name for block in order[1:] for x in (*block.phis, *block.instructions)}
    for block in order:
        block.live = set().union(*map(used, block.instructions))
        for phi in (phi for following in _onward(block) for phi in following.phis):
            value = phi.operands[phi.labels.index(block.label)].value
            block.live |= {value} if isinstance(value, str) else set()
        block.live = {x for x in block.live if x in changing and x not in defined[block]}
    has_changed = True
    while has_changed:
        has_changed = False
        for block in reversed(order):
            for following in _onward(block):
                set_here = defined[block] | {phi.name for phi in following.phis}
                if further := {x for x in following.live - block.live if x not in set_here}:
                    block.live |= further
                    has_changed = True
