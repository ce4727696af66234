"""Why each trace of a compiled function was needed, and how long it took."""

from __future__ import annotations

import collections
import contextlib
import logging
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ferrule.arguments import FlatFunction, describe_argument, parameter_name
from ferrule.core.source import Source, current_source
from ferrule.core.types import ShapedArray
from ferrule.jitting.changes import listed, replaced
from ferrule.jitting.guards import Guards
from ferrule.jitting.keys import exactly, structure_key
from ferrule.tree_util import PyTreeDef, format_structure

_logger = logging.getLogger("ferrule.jit")
_MOST_COMPARED = 16


@dataclass
class Compilation:
    """One trace of the function `name`, for the call at `source`.

    `seconds` counts compiling too, unless the call was inside a transformation, which does that.
    """

    name: str
    reason: str
    source: Source
    seconds: float = 0.0
    _is_logged: bool = field(default=False, repr=False, compare=False)

    def __repr__(self) -> str:
        return f"{self.source}: jit({self.name}) took {self.seconds:.3f} s, since {self.reason}"

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def log(self) -> None:
        if not self._is_logged:
            self._is_logged = True
            _logger.info("%s", repr(self))


class Signature(NamedTuple):
    """What a trace is found by."""

    tree: PyTreeDef
    static: Mapping[int | str, object]
    structure: Hashable
    settings: Any
    inputs: Sequence[ShapedArray]
    weak: Sequence[bool]


class History:
    def __init__(self) -> None:
        self.compilations: list[Compilation] = []
        self.kept: collections.deque[Signature] = collections.deque(maxlen=_MOST_COMPARED)
        # Why the latest trace could not be kept, if it could not.
        self.obstacle: str | None = None

    def explain(
        self, call: FlatFunction, signature: Signature, stale: Guards | None
    ) -> Compilation:
        """The record of a trace about to be made. `stale` are the guards of one that would do."""
        if stale is not None:
            reason = listed(stale.changes()) or "something that it reads has changed"
        elif self.obstacle or not self.kept:
            reason = self.obstacle or "this is its first call"
        else:
            nearest = min(reversed([*self.kept]), key=lambda old: _distance(old, signature))
            reason = listed(list(_changes(call, nearest, signature))) or "its arguments are new"
        return Compilation(call.name, reason, current_source())


def _other_statics(old: Signature, new: Signature) -> list[int | str]:
    pairs = ((key, old.static[key], x) for key, x in new.static.items() if key in old.static)
    return [key for key, a, b in pairs if a is not b and exactly(a) != exactly(b)]


def _other_leaves(old: Signature, new: Signature) -> list[int]:
    if old.structure != new.structure:
        return []
    before, after = (zip(x.inputs, x.weak, strict=True) for x in (old, new))
    return [n for n, (a, b) in enumerate(zip(before, after, strict=True)) if a != b]


def _distance(old: Signature, new: Signature) -> tuple[bool, int]:
    count = len(_other_statics(old, new)) + len(_other_leaves(old, new))
    return old.structure != new.structure, count + (old.settings != new.settings)


def _changes(call: FlatFunction, old: Signature, new: Signature) -> Iterator[str]:
    for key in _other_statics(old, new):
        name = f"the static argument {parameter_name(call.function, key) or key}"
        yield replaced(name, old.static[key], new.static[key])
    if old.structure != new.structure:
        yield from _other_structures(call, old.tree, new.tree)
    for number, leaf in enumerate(_other_leaves(old, new)):
        # Naming a leaf takes a walk over all of them, and only the first few are shown.
        name = call.describe_input(leaf) if number < _MOST_COMPARED else "another"
        yield f"{name} was {_leaf(old, leaf)} and is {_leaf(new, leaf)}"
    before, after = set(old.settings[::2]), set(new.settings[::2])
    yield from (f"{setting.name} is now on" for setting in after - before)
    yield from (f"{setting.name} is now off" for setting in before - after)


def _leaf(signature: Signature, number: int) -> str:
    type_ = signature.inputs[number]
    if signature.weak[number]:
        return f"a Python {type(type_.dtype.type(0).item()).__name__}"
    return str(type_)


def _other_structures(call: FlatFunction, old: PyTreeDef, new: PyTreeDef) -> Iterator[str]:
    before, after = _by_argument(old), _by_argument(new)
    if before.keys() != after.keys():
        for key in before | after:
            if key not in before or key not in after:
                change = "is now given" if key in after else "is no longer given"
                yield f"{describe_argument(call.function, key)} {change}"
        return
    others = [key for key in after if structure_key(before[key]) != structure_key(after[key])]
    for key in others:
        first, second = format_structure(before[key]), format_structure(after[key])
        name = describe_argument(call.function, key)
        if first == second:
            yield f"{name} has its keys in another order, or other static data"
        else:
            yield f"{name} was {first:.200} and is {second:.200}"
    if not others:
        yield "its keywords come in another order"


def _by_argument(tree: PyTreeDef) -> dict[int | str, PyTreeDef]:
    args, kwargs = tree.children()
    return dict(
        [*enumerate(args.children()), *zip(kwargs.entries(), kwargs.children(), strict=True)]
    )
