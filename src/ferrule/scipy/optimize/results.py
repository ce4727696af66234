"""How a solve ended: SciPy's result objects, and the errors that failures raise."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError, require
from ferrule.tree_util import register_pytree_node, tree_map
from ferrule.typing import ArrayLike

T = TypeVar("T")


class StartError(ValueError, RuntimeError):
    """A solve that cannot start: a ValueError as in SciPy, and a RuntimeError as all failures."""


class Outcome(NamedTuple):
    """One way for a solve to end, with SciPy's `status` for it. A failure has an `error`."""

    status: int
    message: str
    error: type[Exception] | None = None


Outcomes: TypeAlias = Mapping[Any, Outcome]  # by an integer code


class OptimizeResult(Mapping[str, Any]):
    """A solver's result, whose fields are both attributes and items. It is a tree of arrays.

    Its `message` is looked up when it is read, so a compiled function can return the whole.
    """

    def __init__(
        self, fields: Mapping[str, Any], code: Array, texts: tuple[tuple[int, str], ...], key: str
    ) -> None:
        self._fields, self._code, self._texts, self._key = dict(fields), code, texts, key

    def __getitem__(self, name: str) -> Any:
        if name != self._key:
            return self._fields[name]
        texts = np.vectorize(dict(self._texts).get, [object])(np.asarray(self._code))
        return texts.tolist()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"this result has no field {name!r}")
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name == self._key or name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter([self._key, *self._fields])

    def __len__(self) -> int:
        return 1 + len(self._fields)

    def text_or_none(self) -> object:
        """The message, unless it is traced."""
        try:
            return self[self._key]
        except ConcretizationError:
            return None

    def __repr__(self) -> str:
        try:
            fields = dict(self)
        except (ConcretizationError, TypeError):  # traced, or a tree of something else
            fields = self._fields
        width = max(map(len, fields))
        return "\n".join(f"{name:>{width}}: {value}" for name, value in fields.items())

    def with_fields(self, **fields: object) -> OptimizeResult:
        """A copy with these fields added or replaced."""
        return OptimizeResult(self._fields | fields, self._code, self._texts, self._key)


def _flatten(result: OptimizeResult) -> tuple[list[Any], tuple[Any, ...]]:
    words = {name: x for name, x in result._fields.items() if isinstance(x, str)}
    arrays = {name: x for name, x in result._fields.items() if name not in words}
    static = tuple(arrays), tuple(words.items()), result._texts, result._key
    return [*arrays.values(), result._code], static


def _unflatten(static: tuple[Any, ...], children: Any) -> OptimizeResult:
    (names, words, texts, key), (*values, code) = static, children
    return OptimizeResult(dict([*zip(names, values, strict=True), *words]), code, texts, key)


register_pytree_node(OptimizeResult, _flatten, _unflatten)


def verdict(
    outcomes: Outcomes,
    code: Array,
    throw: bool,
    wording: Callable[[str], Callable[[int], str]] | None = None,
    detail: ArrayLike = 0,
) -> Array:
    """1 for a success. A failure raises its error; or if not `throw`, gives NaN.

    `wording(message)` may make the error's text a function of the integer `detail`.
    """
    one, failed = xp.ones(()), xp.asarray(False)
    for value, (_, message, error) in outcomes.items():
        if error is not None:
            failed = failed | (is_this := code == int(value))
            if throw:
                text = wording(message) if wording else message
                one = require(one, ~is_this, text, error, detail=detail)
    return xp.where(failed, math.nan, one)


def judged(values: T, factor: Array) -> T:
    """The floating `values` times a `verdict`, so that their derivatives need its checks too."""
    return tree_map(lambda x: x * factor.astype(xp.finfo(x.dtype).dtype), values)


def report(
    outcomes: Outcomes,
    code: Array,
    throw: bool,
    answers: Mapping[str, Any],
    key: str = "message",
    /,
    **others: object,
) -> OptimizeResult:
    """The result of a solve that ended with `code`. Its `answers` are NaN if it failed."""
    factor = verdict(outcomes, code, throw)
    status = sum(xp.where(code == int(value), x.status, 0) for value, x in outcomes.items())
    fields = {name: judged(x, factor) for name, x in answers.items()}
    fields = {"success": factor == 1, "status": status, **fields, **others}
    texts = tuple((int(value), outcome.message) for value, outcome in outcomes.items())
    return OptimizeResult(fields, code, texts, key)


def first_of(*cases: tuple[Array, int], otherwise: ArrayLike = 0) -> Array:
    """The code of the first case whose condition holds. A solve that goes on has the code 0."""
    code = xp.asarray(otherwise)
    for condition, value in reversed(cases):
        code = xp.where(condition, int(value), code)
    return code


def choose(condition: Array, this: T, that: T) -> T:
    """`where`, on trees."""
    return tree_map(lambda x, y: xp.where(condition, x, y), this, that)
