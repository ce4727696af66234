"""`sow`, `reap`, `plant` and `harvest`: reading and replacing values deep inside a function."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from ferrule import Array, Primitive, io_callback, lax, tree_util
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Interpreter, Marker, Params

P = ParamSpec("P")
T = TypeVar("T")

_MODES = ("strict", "clobber", "append")
_OTHER_MODES = 'Use mode="append" to keep every value, or mode="clobber" for the last.'
_TWICE = f"twice in strict mode. Give each value its own name. {_OTHER_MODES}"

_sow_p = Marker("sow", per_example=True)


def sow(x: T, *, tag: Hashable, name: Hashable, mode: str = "strict") -> T:
    """`x`, a tree of arrays, which a harvest of this `tag` can read or replace by its `name`.

    Sowing a name again raises in "strict" mode, keeps the last value in "clobber" mode, and
    stacks the values in "append" mode.
    """
    if mode not in _MODES:
        raise ValueError(located(f"sow has no mode {mode!r}. Use one of {_MODES}."))
    if not isinstance(name, Hashable):
        raise TypeError(located(f"the name of a sown value cannot be {name!r:.60}. Use a string."))
    if not _sow_p.heard:
        return x
    leaves, tree = tree_util.tree_flatten(x)
    marked = _sow_p.mark(*leaves, tag=tag, name=name, mode=mode, tree=tree)
    return tree_util.tree_unflatten(tree, marked)


class _Site(NamedTuple):
    """A place where a name is appended to, with the loops around it."""

    name: Hashable
    loops: tuple[Any, ...]

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def block(self) -> tuple[int, ...]:
        """Identifies the loop body that it is in."""
        return tuple(map(id, self.loops))


@dataclass(frozen=True)
class _Reached:
    """The key in `state` of which examples of a `vmap` have sown a strict name."""

    name: Hashable


class _Harvest(Interpreter):
    """Serves one call. `state` has the value of each name so far; None if it is not reaped."""

    name = "harvest"
    check_types = False
    accepts_padding = True
    markers = (_sow_p,)

    def __init__(self, tag: Hashable, plants: Mapping[Hashable, Any], reaps: bool) -> None:
        self.tag, self.plants, self.reaps = tag, plants, reaps
        self.modes: dict[Hashable, str] = {}

    def apply(self, primitive: Primitive, operands: list[Array], params: Params) -> list[Array]:
        if primitive is not _sow_p or params["tag"] != self.tag:
            return super().apply(primitive, operands, params)
        name, mode, masked = params["name"], params["mode"], params["masked"]
        self._check(name, mode, masked)
        if masked and mode == "strict":
            self._check_examples(name, operands[-1])
        value = params["tree"].unflatten(operands[:-1])
        kept = self.reaps and name not in self.plants
        if mode == "append":
            site = _Site(name, self.loops)
            if name in self.plants:
                value = _planted_row(name, self.plants[name], value, self._position(site))
            if kept or name in self.plants:
                self.collected.append((site, value))
            return tree_util.tree_leaves(value)
        if name in self.plants:
            value = _planted(name, self.plants[name], value, operands[-1].ndim)
        if kept and masked:
            self.state[name] = _where_reached(operands[-1], value, self.state.get(name))
        else:
            self.state[name] = value if kept else None
        return tree_util.tree_leaves(value)

    def _check(self, name: Hashable, mode: str, masked: bool) -> None:
        problem = None
        if self.modes.setdefault(name, mode) != mode:
            problem = f"in both {self.modes[name]} and {mode} mode. Choose one."
        elif mode == "strict" and self.loops:
            problem = f"in strict mode in a loop, so more than once. {_OTHER_MODES}"
        # Under vmap the branches of a cond run one after the other, each for its own examples.
        elif (
            mode == "strict"
            and name in self.state
            and not (masked and _Reached(name) in self.state)
        ):
            problem = _TWICE
        elif mode == "append" and any(loop.length is None for loop in self.loops):
            problem = (
                "in append mode in a loop of unknown length. Use scan, fori_loop with fixed "
                'bounds, or mode="clobber".'
            )
        elif mode == "append" and masked:
            problem = (
                "in append mode in a branch that only some examples of a vmap take. "
                "Put the vmap outside the harvest."
            )
        if problem is not None:
            raise ValueError(self._message(name, problem))

    def _message(self, name: Hashable, problem: str) -> str:
        return located(f"{name!r} (tag {self.tag!r}) is sown {problem}")

    def _check_examples(self, name: Hashable, reached: Array) -> None:
        """Only the running program can tell whether one example of a vmap comes here twice."""
        key, message = _Reached(name), self._message(name, _TWICE)

        def fail() -> None:
            raise ValueError(message)

        if key in self.state:
            again = xp.any(reached & self.state[key])
            lax.cond(again, lambda: io_callback(fail, None), lambda: None)
        self.state[key] = reached | self.state.get(key, False)

    def unset(self, key: Hashable, like: object, construct: str) -> Any:
        if construct == "branch" and like is not None and not isinstance(key, _Reached):
            raise ValueError(
                located(
                    f"{key!r} is sown in one branch here but not in another, so it may have no "
                    'value. Sow it in every branch, or also before them with mode="clobber".'
                )
            )
        return super().unset(key, like, construct)

    def _position(self, site: _Site) -> list[Any]:
        """Where `_stacked` will put the value of `site`."""
        *earlier, own = _blocks([*_appended(site.name, self.collected), (site, None)])
        start = sum(b[0][0].loops[0].length if b[0][0].loops else len(b) for b in earlier)
        position = [*(loop.step for loop in site.loops), len(own) - 1]
        return [position[0] + start if start else position[0], *position[1:]]


def _appended(name: Hashable, collected: Sequence[Any]) -> list[tuple[_Site, Any]]:
    return [(site, value) for site, value in collected if site.name == name]


def _blocks(entries: Sequence[tuple[_Site, Any]]) -> list[list[tuple[_Site, Any]]]:
    return [list(block) for _, block in itertools.groupby(entries, lambda entry: entry[0].block)]


def _stacked(name: Hashable, entries: Sequence[tuple[_Site, Any]]) -> Any:
    """One axis for each loop, and one for repeats within its body; the blocks are concatenated."""

    def combined(combine: Callable[..., Array], trees: Sequence[Any], axis: int) -> Any:
        try:
            return tree_util.tree_map(lambda *xs: combine(xs, axis), *trees)
        except ValueError as error:
            found = " and ".join(dict.fromkeys(map(_described, trees)))
            raise ValueError(
                located(f"the values appended to {name!r} do not stack: {found}. Use two names.")
            ) from error

    blocks = _blocks(entries)
    outermost = [block[0][0].block[0] for block in blocks if block[0][0].loops]
    if len(set(outermost)) < len(outermost):
        raise ValueError(
            located(f"{name!r} is appended to in different parts of nested loops. Use two names.")
        )
    pieces = []
    for block in blocks:
        depth, trees = len(block[0][0].loops), [tree for _, tree in block]
        pieces.append(trees[0] if depth and len(trees) == 1 else combined(xp.stack, trees, depth))
    return pieces[0] if len(pieces) == 1 else combined(xp.concatenate, pieces, 0)


def _where_reached(reached: Array, value: object, earlier: object) -> Any:
    def choose(new: Array, old: Array) -> Array:
        return xp.where(reached.reshape(reached.shape + (1,) * (new.ndim - reached.ndim)), new, old)

    earlier = tree_util.tree_map(xp.zeros_like, value) if earlier is None else earlier
    return tree_util.tree_map(choose, value, earlier)


def _described(tree: object) -> str:
    return str(tree_util.tree_map(lambda x: f"{x.dtype}{list(x.shape)}", tree)).replace("'", "")


def _map_planted(fit: Callable[..., Array], name: Hashable, planted: Any, like: object) -> Any:
    """`fit(array, old)` for each leaf of `like`, and its planted array in the same dtype."""
    sown, tree = tree_util.tree_flatten(like)
    try:
        leaves: list[Any] = tree.flatten_up_to(planted)
        arrays = list(map(xp.asarray, leaves))
    except (TypeError, ValueError) as error:
        raise TypeError(
            located(
                f"the value planted for {name!r} is {planted!r:.60}, but what is sown there is "
                f"{_described(like)}. Plant arrays in the same structure."
            )
        ) from error
    for array, old in zip(arrays, sown, strict=True):
        integers = array.dtype.kind in "iu" and old.dtype.kind in "iu"
        if not integers and not np.can_cast(array.dtype, old.dtype, "same_kind"):
            raise TypeError(
                located(
                    f"the value planted for {name!r} has dtype {array.dtype}, but what is sown "
                    f"there has {old.dtype}. Convert it with astype()."
                )
            )
    return tree.unflatten(
        fit(x.astype(old.dtype), old) for x, old in zip(arrays, sown, strict=True)
    )


def _wrong_shape(name: Hashable, found: object, expected: str) -> ValueError:
    return ValueError(
        located(
            f"the value planted for {name!r} has shape {found}, but what is sown there has "
            f"{expected}. Plant the shape that reap gives."
        )
    )


def _planted(name: Hashable, planted: object, like: object, batch_axes: int = 0) -> Any:
    """What replaces `like`. One example's worth may serve all those of a `vmap`."""

    def whole(array: Array, old: Array) -> Array:
        if array.shape not in [old.shape[axis:] for axis in range(batch_axes + 1)]:
            raise _wrong_shape(name, array.shape, f"shape {old.shape}")
        return xp.broadcast_to(array, old.shape)

    return _map_planted(whole, name, planted, like)


def _planted_row(name: Hashable, planted: object, like: object, position: Sequence[Any]) -> Any:
    """What replaces `like` in append mode: the entry of `planted` at `position`."""

    def entry(array: Array, old: Array) -> Array:
        # Whether the leading axes fit is known, and checked, only when the function has ended.
        depth = array.ndim - old.ndim
        fits = depth > 0 and 0 <= len(position) - depth <= 1 and array.shape[depth:] == old.shape
        if not fits:
            raise _wrong_shape(name, array.shape, f"a row of shape {old.shape} for each append")
        if 0 in array.shape[:depth]:
            return old
        starts, sizes = [*position[:depth], *[0] * old.ndim], (1,) * depth + old.shape
        return lax.dynamic_slice(array, starts, sizes).reshape(old.shape)

    return _map_planted(entry, name, planted, like)


def _harvesting(f: Callable[..., Any], tag: Hashable, reaps: bool) -> Callable[..., Any]:
    if not callable(f):
        raise TypeError(located(f"a harvest takes a function, not {f!r:.60}. Do not call it."))

    def harvested(plants: Mapping[Hashable, Any], /, *args: object, **kwargs: object) -> Any:
        if not isinstance(plants, Mapping):
            raise TypeError(
                located(
                    f"the first argument must be a dict of values to plant, not {plants!r:.60}. "
                    "Pass {} to plant nothing."
                )
            )
        interpreter = _Harvest(tag, plants, reaps)
        run = interpreter.run(f, *args, **kwargs)
        for name in plants:
            if name not in interpreter.modes:
                raise ValueError(
                    located(
                        f"{name!r} is planted, but never sown with the tag {tag!r}. "
                        f"Plant only the names that are: {list(interpreter.modes)}."
                    )
                )
        values = {name: x for name, x in run.state.items() if not isinstance(name, _Reached)}
        for name in interpreter.modes:
            if not (entries := _appended(name, run.collected)):
                continue
            values[name] = _stacked(name, entries)
            if name in plants:
                _planted(name, plants[name], values[name])  # which checks the number of rows
        return run.result, {name: x for name, x in values.items() if name not in plants}

    harvested.__name__ = getattr(f, "__name__", "harvested")
    return harvested


def harvest(f: Callable[..., Any], *, tag: Hashable) -> Callable[..., Any]:
    """A function `(plants, *args) -> (out, reaped)`; `plants` and `reaped` are dicts by name.

    The values in `plants` replace those sown under their names. All the others are reaped.
    """
    return _harvesting(f, tag, reaps=True)


def plant(f: Callable[..., T], *, tag: Hashable) -> Callable[..., T]:
    """A function `(plants, *args) -> out`, in which `plants[name]` replaces what `f` sows."""
    harvested = _harvesting(f, tag, reaps=False)

    @functools.wraps(harvested)
    def planted(plants: Mapping[Hashable, Any], /, *args: object, **kwargs: object) -> Any:
        return harvested(plants, *args, **kwargs)[0]

    return planted


def reap(f: Callable[P, object], *, tag: Hashable) -> Callable[P, dict[Hashable, Any]]:
    """A function of the arguments of `f` that gives what it sows, as a dict by name."""
    harvested = _harvesting(f, tag, reaps=True)

    @functools.wraps(f, updated=())
    def reaped(*args: P.args, **kwargs: P.kwargs) -> dict[Hashable, Any]:
        return harvested({}, *args, **kwargs)[1]

    return reaped
