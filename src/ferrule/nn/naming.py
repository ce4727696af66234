"""Where each `parametrized` function keeps its parameters.

Functions of one name are numbered in order of first use, and stored files depend on that. A call
that skips a layer would so renumber the later ones. Therefore a model remembers which layer had
which path, and where that leaves a doubt, the call raises.
"""

from __future__ import annotations

import collections
import re
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from ferrule.core.source import Source, located

Path: TypeAlias = tuple[str, ...]

_NUMBER = r"_[1-9]\d*"


class Layer(Protocol):
    name: str
    # Whether the user chose the name, and the line that made the layer if a model was running.
    _named: bool
    _made_at: Source | None


class _Inline(NamedTuple):
    """A layer that is made again in each call: the `number`th from its line, under one caller."""

    origin: Hashable
    number: int


class _Layout(NamedTuple):
    """The parameters that one call asked for, and the path that it gave to each layer."""

    parameters: frozenset[Path]
    folders: dict[Hashable, Path]


_layouts: weakref.WeakKeyDictionary[Layer, list[_Layout]] = weakref.WeakKeyDictionary()


class Names:
    """Those of one call of `root`, which makes new parameters or is given `stored` ones."""

    def __init__(self, root: Layer, stored: Mapping[str, object] | None = None) -> None:
        self.folders: dict[Layer, Path] = {root: ()}
        self.parameters: set[Path] = set()
        self._root, self._stored = root, dict(_shapes(stored or {}, ()))
        self._by_identity: dict[Hashable, Path] = {}
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self._stored_folders = {path[:n] for path in self._stored for n in range(1, len(path))}
        fitting = list(filter(self._fits, _layouts.get(root, [])))
        most = max((len(x.parameters) for x in fitting), default=0)
        self._known = [x.folders for x in fitting if len(x.parameters) == most > 0]

    def path(self, callers: Sequence[Layer], name: str) -> Path:
        """Of a parameter of the last of `callers`. A function that has none is given no name."""
        folder: Path = ()
        for layer in callers:
            if layer not in self.folders:
                identity = self._identity(layer, folder)
                place = self._place(layer, identity, folder)
                self.folders[layer] = self._by_identity[identity] = place
            folder = self.folders[layer]
        if (path := (*folder, name)) in self.folders.values():
            message = f"{'/'.join(path)!r} names a parameter and a function. Rename one."
            raise ValueError(located(message))
        self.parameters.add(path)
        return path

    def finish(self) -> None:
        """Raise if a layer may have had another's parameters, and remember a layout that is new."""
        unused = sorted(self._stored_folders - {*self.folders.values(), *self._skipped()})
        for layer, path in self.folders.items():
            for other in unused:
                if self._is_in_doubt(layer, path, other):
                    raise ValueError(
                        located(
                            f"this call of {self._root.name} leaves {'/'.join(other)!r} unused, "
                            f"and nothing shows which layer it skipped, so {'/'.join(path)!r} may "
                            "be another layer's weights. Give each layer its stored name with "
                            "name=, or first call init_parameters as it was called for these "
                            "parameters. If only the last layers are skipped, remove their entries."
                        )
                    )
        layout = _Layout(frozenset(self.parameters), self._by_identity)
        layouts = _layouts.setdefault(self._root, [])
        is_whole = not self._known and self._stored.keys() <= self.parameters
        if is_whole and layout not in layouts:
            layouts[:] = [*filter(_is_alive, layouts), layout]

    def _fits(self, layout: _Layout) -> bool:
        """Whether the stored parameters could be that call's. Others may lie beside them."""
        own = set(layout.folders.values())
        numbered_further = not {*map(_unnumbered, own)}.isdisjoint(
            map(_unnumbered, self._stored_folders - own)
        )
        return _is_alive(layout) and layout.parameters <= set(self._stored) and not numbered_further

    def _identity(self, layer: Layer, folder: Path) -> Hashable:
        if layer._made_at is None:
            return weakref.ref(layer)
        origin = folder, layer.name, layer._made_at.file, layer._made_at.line
        self._counts[origin] += 1
        return _Inline(origin, self._counts[origin])

    def _place(self, layer: Layer, identity: Hashable, folder: Path) -> Path:
        taken, path, number = {*self.folders.values(), *self.parameters}, (*folder, layer.name), 0
        while path in taken:
            number += 1
            path = (*folder, f"{layer.name}_{number}")
        if known := [x for x in self._known if identity in x]:
            paths = [x[identity] for x in known]
            path = path if path in paths else paths[-1]
            self._known = [x for x in known if x[identity] == path]
            is_its_own = path not in taken
        else:
            held = {other for x in self._known for other in x.values()}
            # A name that the user gave to a single layer says which one is meant.
            alone = not any(_is_numbered(x, folder, layer.name) for x in held - {path})
            is_its_own = path not in held or (layer._named and alone)
        if not is_its_own:
            raise ValueError(
                located(
                    f"the parameters {'/'.join(path)!r} were made for another layer than the one "
                    "that now asks for them. Call init_parameters so that it reaches this layer; "
                    "or, if the two are meant to be one, give both the same name=."
                )
            )
        return path

    def _skipped(self) -> Iterator[Path]:
        """Paths of the layers that are known not to have run. Those of one line look alike."""
        for folders in self._known:
            for identity, path in folders.items():
                if not (isinstance(identity, _Inline) and self._counts[identity.origin]):
                    yield path

    def _is_in_doubt(self, layer: Layer, used: Path, other: Path) -> bool:
        """Whether `other` could be the true folder of the layer that has read from `used`."""
        if not used or not _is_numbered(other, used[:-1], layer.name):
            return False
        read = [path for path in self.parameters if path[: len(used)] == used]
        return all(self._stored.get(other + x[len(used) :]) == self._stored[x] for x in read)


def _is_numbered(path: Path, folder: Path, name: str) -> bool:
    """Whether `path` is one that a layer called `name` could be given in `folder`."""
    return path[:-1] == folder and bool(re.fullmatch(rf"{re.escape(name)}({_NUMBER})?", path[-1]))


def _unnumbered(path: Path) -> Path:
    return *path[:-1], re.sub(rf"{_NUMBER}$", "", path[-1])


def _is_alive(layout: _Layout) -> bool:
    return all(x() is not None for x in layout.folders if isinstance(x, weakref.ref))


def _shapes(stored: Mapping[str, object], folder: Path) -> Iterator[tuple[Path, tuple[int, ...]]]:
    for name, value in stored.items():
        if isinstance(value, Mapping):
            yield from _shapes(value, (*folder, str(name)))
        else:
            yield (*folder, str(name)), getattr(value, "shape", ())
