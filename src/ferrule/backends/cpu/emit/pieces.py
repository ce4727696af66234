"""Dealing a routine's functions into modules, which several threads can compile at once."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.backends.llvm.builder import Function, Module
from ferrule.system.background import team_size

# In lines. Starting on a module costs LLVM as much as some fifty do.
_SHORTEST = 150
_LONGEST_UNOPTIMISED = 4000  # as every value of such a function gets a place on the stack


class Piece(NamedTuple):
    text: str
    optimize: bool


def in_pieces(module: Module) -> list[Piece]:
    """The longest comes last. There are none if the module is best left whole."""
    functions = sorted(module.functions.values(), key=lambda f: -f.length)
    cold = [f for f in functions if "optnone" in f.attributes]
    cold = [f for f in cold if _SHORTEST // 2 <= f.length <= _LONGEST_UNOPTIMISED]
    hot = [f for f in functions if f not in cold]
    # More than one for each thread, since some threads are still busy with the libraries.
    most = 2 * team_size() - 1
    count = max(1, min(most, len(hot), sum(f.length for f in hot) // _SHORTEST))
    if count == 1 and not cold:
        return []
    groups: list[list[Function]] = [[] for _ in range(count)]
    lengths = [0] * count
    for function in hot:
        shortest = lengths.index(min(lengths))
        groups[shortest].append(function)
        lengths[shortest] += function.length
    longest, *rest = (groups[n] for n in sorted(range(count), key=lambda n: -lengths[n]))
    pieces = [*((group, True) for group in rest), (cold, False), (longest, True)]
    return [Piece(module.text(group), optimize) for group, optimize in pieces if group]
