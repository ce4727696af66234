"""`find_by_value`: naming the operation that made the NaN, or any given value, in a result.

The function runs at full speed, and only its result is tested. If that holds the value, it runs
twice more: to find which element the value came from, and to report it with the operands in hand.
"""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from ferrule import Array, Primitive, eval_program, lax, tree_util
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import (
    Axes,
    DeferredProgram,
    Equation,
    Interpreter,
    Marker,
    Noted,
    Operands,
    Params,
    Source,
    at_source,
    current_source,
    function_name,
    mapping_by,
    require_callable,
    stage,
    staging,
)
from ferrule.interpreters.origins import LATEST, MOVED, Numbering, Tracking, holds

P = ParamSpec("P")
T = TypeVar("T")

_BATCH = "the examples of vmap"  # the scope of a loop that stands for one
_MOST_BATCHES = 4
_PRINT = "debug_callback"


class FoundValue(Exception):
    """An operation made a value that `find_by_value` was looking for.

    It has the `value`, the `primitive`, its NumPy `operands`, its `params`, the `result` that
    holds the value, and the user's line as `source`. `steps` has the step of each loop around it,
    and `example` its place in each batch, outermost first. If no operation can be named,
    `primitive` is None and `result` is the function's.
    """

    value: np.generic
    primitive: Primitive | None = None
    operands: Sequence[np.ndarray] = ()
    params: Params | None = None
    result: np.ndarray
    source: Source
    steps: tuple[int, ...] = ()
    example: tuple[int, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process must be able to send it, and a primitive cannot be pickled.
        return FoundValue, self.args


def find_by_value(
    f: Callable[P, T], values: complex | Collection[complex], *, anywhere: bool = False
) -> Callable[P, T]:
    """`f`, raising `FoundValue` for the operation that made one of `values` in its result.

    With `anywhere`, that is the first operation to make one, even if the result never gets it.
    To search a backward pass too, write `find_by_value(grad(f), values)`.

    >>> import ferrule.numpy as xp
    >>> from ferrule.interpreters import FoundValue, find_by_value
    >>> def f(x):
    ...     return xp.where(x > 0, xp.log(x), xp.sqrt(x)).sum()
    >>> try:
    ...     find_by_value(f, xp.nan)(xp.array([1.0, -1.0]))
    ... except FoundValue as found:
    ...     print(found.primitive)
    sqrt
    """
    listed = np.asarray(list(values) if isinstance(values, (set, frozenset)) else values)
    if listed.dtype.kind not in "iufc":
        raise TypeError(
            located(f"find_by_value looks for numbers, not {values!r:.60}. Write [np.nan, np.inf].")
        )
    require_callable("find_by_value", f)
    wanted = np.ravel(listed).tolist()
    if anywhere:
        return _Reporting(wanted)(f)

    @functools.wraps(f, updated=())
    def searched(*args: P.args, **kwargs: P.kwargs) -> T:
        search = _search_now if staging.is_eager() else _search_later
        return search(_Culprit(function_name(f), wanted), f, args, kwargs)

    return searched


# --- Running the function


class _Watch(Interpreter):
    """Changes nothing, but takes arguments as the later runs will, and notes the effects."""

    name = "find_by_value"
    check_types, accepts_padding = False, True

    def __init__(self) -> None:
        self.effects: set[Primitive] = set()

    def enters(self, primitive: Primitive) -> bool:
        return primitive.name.startswith("custom_")  # whose Python may branch on values

    def apply(self, primitive: Primitive, operands: list[Array], params: Params) -> list[Array]:
        self.effects |= Equation(primitive, [], [], params, self.source).effects
        return super().apply(primitive, operands, params)


class _Again(Interpreter):
    """Prints nothing a second time, and opens what is only other operations, as `from_jax` is."""

    name = "find_by_value"
    check_types, accepts_padding = False, True

    def enters(self, primitive: Primitive) -> bool:
        return primitive.name != "remat_loop"  # whose inner loops would then pass for the user's

    def apply(self, primitive: Primitive, operands: list[Array], params: Params) -> list[Array]:
        if primitive.name == _PRINT:
            return []
        if primitive.builtin or "impl" in primitive.rules or None not in primitive.lowerings:
            return super().apply(primitive, operands, params)
        return tree_util.tree_leaves(self(primitive.lowerings[None])(*operands, **params))


def _search_now(culprit: _Culprit, f: Callable[..., T], args: Any, kwargs: Any) -> T:
    result = (watch := _Watch())(f)(*args, **kwargs)
    arrays = [x for x in tree_util.tree_leaves(result) if _is_numeric(x)]
    if culprit.is_in(arrays):
        with mapping_by(_in_turn):
            culprit.name_it(lambda: _Again()(f)(*args, **kwargs), arrays, watch.effects, ())
    return result


def _search_later(culprit: _Culprit, f: Callable[..., T], args: Any, kwargs: Any) -> T:
    """Inside a transformation, where it is a program that runs again, on the values it had."""
    returned: list[Any] = []

    def flat() -> list[Array]:
        returned[:] = tree_util.tree_flatten(_Watch()(f)(*args, **kwargs))
        return [x for x in returned[0] if isinstance(x, Array)]

    with mapping_by(_in_turn):
        program, captures = stage(flat, [], f"find_by_value({culprit.function})")
    arrays = eval_program(program, *captures)

    def describe(example: tuple[int, ...], values: list[np.ndarray], held: Any) -> NoReturn:
        own, inputs = held.get(), values[: len(captures)]
        again = _Again()(functools.partial(eval_program, own))
        culprit.name_it(lambda: again(*inputs), values[len(inputs) :], own.effects, example)

    # As a parameter, the program is given the symbolic sizes of the call.
    _call_if(
        culprit.is_in(arrays), describe, [*captures, *arrays], DeferredProgram(lambda: program)
    )
    leaves, tree = returned
    given = iter(arrays)
    return tree.unflatten(
        [staging.with_weak(next(given), x.weak) if isinstance(x, Array) else x for x in leaves]
    )


def _is_numeric(leaf: object) -> bool:
    is_numpys = isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "iufc"
    return is_numpys or isinstance(leaf, (Array, float, complex))


def _in_turn(function: Callable[..., list[Array]], xs: Operands, size: int) -> list[Array]:
    """A `vmap` as a loop, whose step is then the example."""
    source = current_source()
    with at_source(source._replace(scopes=(*source.scopes, _BATCH))):
        return lax.scan(lambda _, row: (None, function(*row)), None, list(xs), size)[1]


class _Culprit:
    """The operation that made one of `values` in the result of a call of `function`."""

    def __init__(self, function: str, values: Sequence[complex]) -> None:
        self.function, self._values, self._source = function, values, current_source()

    def is_in(self, arrays: Sequence[Any]) -> Array:
        tests = (holds(xp.asarray(x), self._values) for x in arrays)
        return functools.reduce(
            xp.logical_or, [x.any() for x in tests if x is not None], xp.bool_(False)
        )

    def name_it(
        self,
        run: Callable[[], object],
        results: Sequence[Any],
        effects: Collection[Primitive],
        example: tuple[int, ...],
    ) -> NoReturn:
        why = "No operation made it: it is an argument, a constant, or from Python or NumPy."
        for effect in effects:
            if effect.name not in (_PRINT, _report_p.name) and not isinstance(effect, Marker):
                why = (
                    f"To find its origin would run {effect.name} again. Pass anywhere=True, which "
                    "stops at the first operation that makes one."
                )
                break
        else:
            noted = tree_util.tree_leaves(Tracking(self._values)(run)(), lambda x: type(x) is Noted)
            notes = [int(xp.max(x.note, initial=0)) for x in noted if type(x) is Noted]
            if note := max(notes, default=0):
                (search := _AtNumber(self._values, LATEST - note, example))(run)()
                for found in search.found:
                    raise found
                why = "It did not come again in a second run."
        result = next(np.asarray(x) for x in results if self.is_in([x]))
        index = _first(np.asarray(holds(xp.asarray(result), self._values)))
        what = f"{self._source}: the result of {self.function}() has {result[index]}"
        error = FoundValue(f"{what}{_place(index, example, ())}. {why}")
        error.value, error.result, error.source = result[index], result, self._source
        error.example = example
        raise error


# --- Reporting an operation


class _Reporting(Numbering):
    """Reports the first operation with one of the values in its result."""

    accepts_padding = False
    outer: tuple[int, ...] = ()  # the example of the batches around the run

    def apply(self, primitive: Primitive, operands: list[Array], params: Params) -> list[Array]:
        results = super().apply(primitive, operands, params)
        source, loops = self.source, [loop for loop in self.loops if loop.step is not None]
        lines, counters = [x.source for x in loops], [x.step for x in loops if x.step is not None]

        def describe(example: tuple[int, ...], values: list[np.ndarray], held: None) -> None:
            taken = list(zip(lines, map(int, values), strict=False))
            inner = tuple(step for line, step in taken if _BATCH in line.scopes)
            steps = [(line, step) for line, step in taken if _BATCH not in line.scopes]
            operation = functools.partial(_found, primitive, params, source)
            self.report(operation((*self.outer, *example, *inner), steps, *values[len(lines) :]))

        for result in results:
            if (hits := self.hits(result)) is not None:
                _call_if(xp.any(hits), describe, [*counters, hits, result, *operands])
        return results

    def hits(self, result: Array) -> Array | None:
        return holds(result, self.values)

    def report(self, error: FoundValue) -> None:
        raise error


class _AtNumber(_Reporting):
    """Keeps its report until the function has returned, since that may catch exceptions."""

    accepts_padding = True

    def __init__(self, values: Sequence[complex], number: int, outer: tuple[int, ...]) -> None:
        super().__init__(values)
        self._number, self.outer = number, outer
        self.found: list[FoundValue] = []

    def hits(self, result: Array) -> Array | None:
        hits = super().hits(result)
        return None if hits is None else hits & (self.numbers(result) == self._number)

    def report(self, error: FoundValue) -> None:
        self.found.append(error)


def _found(
    primitive: Primitive,
    params: Params,
    source: Source,
    example: tuple[int, ...],
    steps: Sequence[tuple[Source, int]],
    hits: np.ndarray,
    result: np.ndarray,
    *operands: np.ndarray,
) -> FoundValue:
    index = _first(hits)
    lines = [f"{source}: {primitive.name} made {result[index]}{_place(index, example, steps)}."]
    if code := linecache.getline(source.file, source.line).strip():
        lines.append(f"    {code}")
    for number, x in enumerate(operands):
        text = np.array2string(x, threshold=12, separator=", ", prefix="  ")
        there = f", with {x[index]} at that index" if index and x.shape == result.shape else ""
        lines.append(f"  operand {number} is {x.dtype}{list(x.shape)}{there}: {text}")
    is_copy = (
        primitive.builtin and primitive.name in MOVED and params.get("combine", "set") == "set"
    )
    alike = (x[index] if x.shape else x for x in operands if primitive.elementwise)
    if is_copy or any(np.array_equal(x, result[index], equal_nan=True) for x in alike):
        lines.append("  An operand had it already, from an argument or a constant.")
    error = FoundValue("\n".join(lines))
    error.value, error.primitive, error.params = result[index], primitive, params
    error.operands, error.result, error.source = list(operands), result, source
    error.steps, error.example = tuple(step for _, step in steps), example
    return error


def _first(hits: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.argwhere(hits)[0]))


def _place(
    index: Sequence[int], example: tuple[int, ...], steps: Sequence[tuple[Source, int]]
) -> str:
    text = f" at index {list(index)}" if index else ""
    text += "".join(f", in step {step} of the loop at {line}" for line, step in reversed(steps))
    if example:
        text += f", in example {example[0] if len(example) == 1 else example} of the batch"
    return text


def _call_if(
    is_found: Array, describe: Callable[..., None], arrays: Operands, held: object = None
) -> None:
    """Call `describe(example, values, held)`, where the example is of any `vmap`s further out."""
    if staging.is_eager() and not is_found:
        return

    def report(*operands: Array) -> None:
        _report_p.bind(*operands, describe=describe, held=held)

    example = _example_p.bind(is_found, np.full(_MOST_BATCHES, -1))
    lax.cond(is_found, report, lambda *operands: None, example, *map(lax.stop_gradient, arrays))


_report_p = Primitive("found_value", multiple_results=True, effect=True)
_report_p.def_abstract_eval(lambda *operands, **params: [])


@_report_p.def_impl
def _report(
    example: np.ndarray, *values: np.ndarray, describe: Callable[..., None], held: object
) -> None:
    describe(tuple(example[example >= 0].tolist()), list(values), held)


# Gives its second operand, onto which each `vmap` that batches the first pushes the example.
_example_p = Primitive("example")
_example_p.def_abstract_eval(lambda x, places: places)
_example_p.def_lowering(lambda x, places: places)


@_example_p.def_batching
def _push_example(operands: Operands, axes: Axes) -> tuple[Array, int]:
    (x, places), (axis, own_axis) = operands, axes
    size = places.shape[own_axis or 0] if axis is None else x.shape[axis]
    if own_axis is None:
        places = xp.broadcast_to(places, (size, *places.shape))
    places = xp.moveaxis(places, own_axis or 0, 0)
    example = lax.broadcasted_iota(places.dtype, (*places.shape[:-1], 1), 0)
    return _example_p.bind(x, xp.concatenate([example, places[..., :-1]], -1)), 0
