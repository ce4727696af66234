"""`check_primitive`: each rule against something that has already been checked.

The `impl` is taken as the truth. Then come the shape rule, lowerings, the transpose, the JVP, the
VJP and batching, in an order that blames the rule at fault and not one that relies on it.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from ferrule.core.array import Array, ArrayLike, as_array
from ferrule.core.errors import PlatformError
from ferrule.core.primitive import (
    Params,
    Primitive,
    bind_all,
    result_types,
    run_impl,
    run_lowering,
)
from ferrule.core.source import located
from ferrule.core.types import Linear, ShapedArray, is_inexact
from ferrule.jitting.function import jit
from ferrule.testing import numerics
from ferrule.testing.numerics import Arrays, Estimate
from ferrule.transforms.derivatives import jvp, vjp
from ferrule.transforms.transpose import checked_cotangents
from ferrule.transforms.vmap import vmap


def check_primitive(p: Primitive, /, *example_args: ArrayLike, **params: object) -> None:
    """Raise an `AssertionError` that names the first rule of `p` that is wrong at these arguments.

    Choose arguments with no symmetry, around which the operation is smooth.
    """
    if not isinstance(p, Primitive):
        raise TypeError(
            located(f"check_primitive takes a Primitive, not {p!r:.60}. Try check_grads instead.")
        )
    checker = _Checker(p, [np.asarray(x) for x in p._prepare(example_args, params)], params)
    checker.check_lowerings()
    checker.check_transpose()
    checker.check_derivatives()
    checker.check_batching()


class _Checker:
    def __init__(self, primitive: Primitive, operands: Arrays, params: Params) -> None:
        self.primitive, self.operands, self.params = primitive, operands, params
        self.rules, self.random = primitive.rules, np.random.default_rng(0)
        self.floating = [n for n, x in enumerate(operands) if is_inexact(x.dtype)]
        self.types = self._check_shape_rule()
        with self.blaming(f"the def_{'impl' if 'impl' in self.rules else 'lowering'} rule"):
            self.results = self.run(*operands)
        self.rtol = numerics.tolerance([*operands, *self.results])

    def bind(self, *operands: ArrayLike) -> list[Array]:
        return bind_all(self.primitive, list(map(as_array, operands)), self.params)

    def run(self, *operands: ArrayLike) -> list[np.ndarray]:
        return list(map(np.asarray, self.bind(*operands)))

    def wrong(self, rule: str, how: str) -> AssertionError:
        return AssertionError(located(f"{rule} of {self.primitive.name} is wrong: {how}"))

    @contextlib.contextmanager
    def blaming(self, rule: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, AssertionError) and " is wrong: " in str(error):
                raise
            raise self.wrong(rule, f"it raised {type(error).__name__}: {error}") from error

    def compare(
        self,
        rule: str,
        how: str,
        found: Sequence[ArrayLike],
        expected: Sequence[np.ndarray | Estimate],
        source: str,
    ) -> None:
        for position, (x, y) in enumerate(zip(found, expected, strict=True)):
            estimate = y if isinstance(y, Estimate) else Estimate(y)
            if fault := numerics.mismatch(x, estimate, self.rtol, ("the rule", source)):
                which = f", in result {position}" if len(found) > 1 else ""
                raise self.wrong(rule, f"{how} disagrees with {source}{which}:\n{fault}")

    def _check_shape_rule(self) -> list[ShapedArray] | None:
        if "abstract_eval" not in self.rules:
            return None
        rule, primitive = "the shape rule (def_abstract_eval)", self.primitive
        with self.blaming(rule):
            given = [ShapedArray(x.shape, x.dtype) for x in self.operands]
            types = result_types(primitive, given, self.params)
        if "impl" not in self.rules:
            return types
        try:
            run_impl(primitive, self.operands, self.params, types)
        except TypeError as error:
            with self.blaming("the def_impl rule"):
                try:
                    run_impl(primitive, self.operands, self.params, None)
                except TypeError as again:
                    # A function that is called item by item is checked whatever the caller asks.
                    if primitive._promise() not in str(again):
                        raise
            raise self.wrong(rule, f"it disagrees with the impl.\n  {error}") from error
        except Exception as error:
            with self.blaming("the def_impl rule"):
                raise error
        return types

    def check_lowerings(self) -> None:
        for platform in self.primitive.lowerings:
            self._check_lowering(platform)

    def _check_lowering(self, platform: str | None) -> None:
        rule = "the def_lowering rule" + (f" for {platform}" if platform else "")
        source = "the impl" if "impl" in self.rules else "an eager call"

        def lowered(*operands: ArrayLike) -> list[Array]:
            lowering, arrays = self.primitive.lowerings[platform], list(map(as_array, operands))
            return run_lowering(self.primitive, lowering, arrays, self.params, self.types)

        with self.blaming(rule):
            try:
                self.compare(rule, "it", lowered(*self.operands), self.results, source)
                compiled = jit(lowered)
            except PlatformError:
                if platform in (None, "cpu"):
                    raise
                if platform != _platform_of_xla():
                    unchecked = f"{rule} of {self.primitive.name} was not checked: no such device."
                    warnings.warn(located(unchecked), stacklevel=4)
                    return
                compiled = jit(lowered, backend="xla")
            self.compare(rule, "compiled, it", compiled(*self.operands), self.results, source)

    # --- Derivatives

    def tangents(self, moving: Sequence[int]) -> list[np.ndarray]:
        return [
            numerics.direction(self.random, x) if n in moving else np.zeros_like(x)
            for n, x in enumerate(self.operands)
        ]

    def cotangents(self) -> list[np.ndarray]:
        return [numerics.random_like(self.random, y) for y in self.results]

    def groups(self, positions: Sequence[int]) -> list[list[int]]:
        """Each operand alone, which places a fault, and then all of them together."""
        return [[n] for n in positions] + [list(positions)] * (len(positions) > 1)

    def with_values(self, positions: Sequence[int], values: Sequence[ArrayLike]) -> list[ArrayLike]:
        """The operands, with `values` at `positions`."""
        replaced = dict(zip(positions, values, strict=True))
        return [replaced.get(n, x) for n, x in enumerate(self.operands)]

    def check_transpose(self) -> None:
        if "transpose" not in self.rules:
            return
        rule, declared = "the def_transpose rule", self.primitive.linear_operands
        if declared is not None or len(self.floating) == 1:
            linear: Sequence[int] = [n for n in self.floating if declared is None or n in declared]
            with self.blaming(rule):
                if fault := self._nonlinearity(linear):
                    raise self.wrong(rule, f"the impl is not linear in {_named(linear)}:\n{fault}")
                self._check_adjoint(rule, linear, self._transposed(linear))
            return
        # Nothing says which operands the rule expects to be linear, so try all that are.
        faults, checked = [], False
        for linear in filter(self._is_linear, _subsets(self.floating)):
            try:
                answer = self._transposed(linear)
            except Exception as error:
                faults.append(f"for {_named(linear)}, it raised {type(error).__name__}: {error}")
                continue
            if any(answer[1][n] is None for n in linear):
                faults.append(f"for {_named(linear)}, it gave None")
            else:
                self._check_adjoint(rule, linear, answer)
                checked = True
        if self.floating and not checked:
            reasons = "".join(f"\n  {fault}" for fault in faults) or " there are none."
            raise self.wrong(rule, f"it serves no operands in which the impl is linear:{reasons}")

    def _is_linear(self, linear: Sequence[int]) -> bool:
        try:
            return self._nonlinearity(linear) is None
        except Exception:  # a linear map takes any values
            return False

    def _applied(self, linear: Sequence[int], tangents: Arrays) -> list[np.ndarray]:
        return self.run(*self.with_values(linear, [tangents[n] for n in linear]))

    def _nonlinearity(self, linear: Sequence[int]) -> str | None:
        u, v = self.tangents(linear), self.tangents(linear)
        mixed = [np.asarray(2 * (u[n] - v[n])) if n in linear else x for n, x in enumerate(u)]
        sides = zip(*(self._applied(linear, x) for x in (mixed, u, v)), strict=True)
        labels = "f(2u - 2v)", "2f(u) - 2f(v)"
        for whole, a, b in sides:
            if is_inexact(whole.dtype):
                rounding = self.rtol * (numerics.largest(a) + numerics.largest(b))
                if fault := numerics.mismatch(whole, Estimate(2 * (a - b), rounding), 0, labels):
                    return fault
        return None

    def _transposed(self, linear: Sequence[int]) -> tuple[Arrays, Sequence[Array | None]]:
        """Random cotangents, and what the transpose rule makes of them."""
        cotangents = self.cotangents()
        given = [as_array(g) if is_inexact(g.dtype) else None for g in cotangents]
        operands = [
            Linear(x.shape, x.dtype) if n in linear else as_array(x)
            for n, x in enumerate(self.operands)
        ]
        received = given if self.primitive.multiple_results else given[0]
        pulled_back = self.rules["transpose"](received, *operands, **self.params)
        types = [ShapedArray(x.shape, x.dtype) for x in self.operands]
        wanted = [n in linear for n in range(len(types))]
        return cotangents, checked_cotangents("it", pulled_back, types, wanted)

    def _check_adjoint(
        self, rule: str, linear: Sequence[int], answer: tuple[Arrays, Sequence[Array | None]]
    ) -> None:
        cotangents, pulled_back = answer
        filled = [0.0 if g is None else g for g in pulled_back]
        for moving in self.groups(linear):
            tangents = self.tangents(moving)
            derivatives = list(map(Estimate, self._applied(linear, tangents)))
            if fault := numerics.adjoint_mismatch(
                cotangents, derivatives, filled, tangents, self.rtol
            ):
                raise self.wrong(rule, f"it is not the adjoint, for {_named(moving)}:\n{fault}")

    def check_derivatives(self) -> None:
        if not self.rules.keys() & {"jvp", "vjp"}:
            return
        if any(is_inexact(y.dtype) for y in self.results):
            for moving in self.groups(self.floating):
                self._check_derivatives_by(moving)

    def _check_derivatives_by(self, moving: Sequence[int]) -> None:
        tangents, cotangents = self.tangents(moving), self.cotangents()
        primals, given = ([side[n] for n in moving] for side in (self.operands, tangents))
        differences = numerics.finite_differences(self.run, self.operands, tangents)
        derivatives = [
            derivative if is_inexact(y.dtype) else Estimate(np.zeros_like(y))
            for derivative, y in zip(differences, self.results, strict=True)
        ]

        def function(*xs: ArrayLike) -> list[Array]:
            return self.bind(*self.with_values(moving, xs))

        if "jvp" in self.rules:
            rule = "the def_jvp rule"
            with self.blaming(rule):
                results, found = jvp(function, primals, given)
            self.compare(rule, "its primal result", results, self.results, "the impl")
            self.compare(
                rule, f"its tangent by {_named(moving)}", found, derivatives, "finite differences"
            )
            derivatives = [Estimate(np.asarray(derivative)) for derivative in found]
        rule = "the def_vjp rule"
        if "vjp" not in self.rules:
            rule = "the transpose (def_transpose) of an operation in the def_jvp rule"
        with self.blaming(rule):
            try:
                results, pullback = vjp(function, *primals)
                pulled_back = pullback(cotangents)
            except NotImplementedError:
                if "vjp" in self.rules:
                    raise
                return  # an opaque JVP rule is a right one, for those who need only forward mode
        self.compare(rule, "its primal result", results, self.results, "the impl")
        if fault := numerics.adjoint_mismatch(
            cotangents, derivatives, pulled_back, given, self.rtol
        ):
            raise self.wrong(
                rule, f"its cotangent for {_named(moving)} is not the adjoint:\n{fault}"
            )

    # --- Batching

    def check_batching(self) -> None:
        if "batching" not in self.rules or not self.operands:
            return
        # A size that no axis has, so that one axis cannot pass for another.
        taken = {size for x in (*self.operands, *self.results) for size in x.shape}
        size = next(n for n in range(2, len(taken) + 3) if n not in taken)
        batch = [self._batch_element(index) for index in range(size)]
        first, last = [0] * len(self.operands), [x.ndim for x in self.operands]
        mixed = [axis * (n % 2) for n, axis in enumerate(last)]
        patterns = {
            tuple(axis if n in batched else None for n, axis in enumerate(axes)): None
            for axes in (first, last, mixed)
            for batched in reversed(self.groups(range(len(self.operands))))
        }
        for axes in patterns:
            self._check_batch(batch, axes)

    def _batch_element(self, index: int) -> list[np.ndarray]:
        """Operands near the example's. Integers may be indices, so they vary only if they must."""
        if not self.floating:
            return [np.roll(x, index) for x in self.operands]
        return [
            np.asarray(x * self.random.uniform(0.9, 1, x.shape), x.dtype)
            if index and is_inexact(x.dtype)
            else x
            for x in self.operands
        ]

    def _check_batch(self, batch: Sequence[Arrays], axes: Sequence[int | None]) -> None:
        batched = [n for n, axis in enumerate(axes) if axis is not None]
        rows = [self.run(*self.with_values(batched, [each[n] for n in batched])) for each in batch]
        stacks = [np.stack([each[n] for each in batch], axes[n] or 0) for n in batched]
        rule = "the def_batching rule"
        with self.blaming(rule):
            found = vmap(self.bind, tuple(axes))(*self.with_values(batched, stacks))
        expected = list(map(np.stack, zip(*rows, strict=True)))
        self.compare(rule, f"with the axes {tuple(axes)} it", found, expected, "a loop")


def _subsets(positions: Sequence[int]) -> Iterator[Sequence[int]]:
    for count in range(1, len(positions) + 1):
        yield from itertools.combinations(positions, count)


def _named(positions: Sequence[int]) -> str:
    return f"operand{'s' * (len(positions) != 1)} {', '.join(map(str, positions))}"


def _platform_of_xla() -> str | None:
    try:
        from ferrule.backends.xla import runtime
    except ImportError:
        return None
    return runtime.platform()
