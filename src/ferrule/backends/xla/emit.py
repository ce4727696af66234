"""From a program to the text of a StableHLO module. None of this needs JAX or a device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.cpu.library.lapack import lower_lapack
from ferrule.backends.erasure import erase_opaque
from ferrule.backends.overlap import with_ordered_work
from ferrule.backends.selection import end_of_sorted
from ferrule.backends.simplify import Simplifier, add_in_place, made_by, one_reshape
from ferrule.backends.xla import top_k
from ferrule.backends.xla.builder import Builder, Value
from ferrule.backends.xla.custom_calls import CustomCalls, takes_run_number, takes_token
from ferrule.backends.xla.lowerings import LOWERINGS, control_flow, cusolver, in_table
from ferrule.backends.xla.ranges import without_needless_checks
from ferrule.backends.xla.slice_updates import without_update
from ferrule.backends.xla.status import Check, checks_in, with_status
from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.primitive import (
    Operands,
    Params,
    Primitive,
    bind_all,
    result_types,
    run_lowering,
)
from ferrule.core.program import Program, regions
from ferrule.core.source import located
from ferrule.core.trace import EAGER, under
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.cuda import cuda_call_p, cuda_effect_p
from ferrule.primitives.linalg.routines import lapack_p
from ferrule.primitives.linalg.small import small_p
from ferrule.primitives.native import native_call_p, native_effect_p
from ferrule.primitives.products import rounding


class NeedsHostError(NotImplementedError):
    """A portable module was asked for, but `primitive` runs only as a kernel or a callback."""

    def __init__(self, primitive: Primitive, name: str) -> None:
        super().__init__(
            located(
                f"{name} has no form in plain StableHLO: it runs as a kernel or a "
                "callback. Give it a lowering into Ferrule's operations, with def_lowering."
            )
        )
        self.primitive = primitive


def stablehlo_text(program: Program, platform: str | None = None, name: str = "program") -> str:
    """A module whose `main` takes the inputs of `program`, and gives its outputs.

    If it makes checks, it then gives their status. If it calls Python, it then takes the number of
    the run. With no `platform` it calls nothing outside itself, or `NeedsHostError` is raised.
    """
    emitter = Emitter(platform)
    return emitter.module_text(name, emitter.write(program))


def _lowering_of(primitive: Primitive, platform: str | None) -> Callable[..., Any] | None:
    """The rule in Ferrule's operations that replaces `primitive`, if one does."""
    if primitive is lapack_p and platform is not None:
        return lower_lapack
    if primitive is small_p:  # A custom call takes one matrix at a time.
        return functools.partial(small_p.lowerings["cpu"], across_stack=False)
    rules = primitive.lowerings
    if platform is not None and platform in rules:
        return rules[platform]
    if in_table(primitive, platform):
        return None
    # A kernel for the host serves on any device, with copies to and fro.
    return rules.get(None) or (rules.get("cpu") if platform else None)


def _name_for_users(primitive: Primitive, params: Params) -> str:
    if primitive is lapack_p:
        return f"eig or schur (LAPACK's {params['routine']})"
    is_kernel = primitive in (native_call_p, native_effect_p, cuda_call_p, cuda_effect_p)
    return params["function"].name if is_kernel else primitive.name


def _is_widened_half(x: Array) -> bool:
    if (origin := made_by(x)) is None:
        return False
    primitive, operands, _ = origin
    if primitive in (prims.reshape_p, prims.transpose_p, prims.broadcast_in_dim_p):
        return _is_widened_half(operands[0])
    return primitive is prims.convert_element_type_p and operands[0].dtype == np.float16


class _XlaSimplifier(Simplifier):
    rewrites: ClassVar[dict[Primitive, Callable[..., Array | None]]] = {
        prims.stop_gradient: lambda x: x,
        prims.add_any: add_in_place,
        prims.reshape_p: one_reshape,
        prims.slice_p: functools.partial(end_of_sorted, top_k.selected),
        prims.update_slice_p: without_update,
    }

    def __init__(self, platform: str | None, repeats: bool = False) -> None:
        super().__init__(repeats)
        self.platform = platform

    def nested(self, repeats: bool) -> Self:
        return type(self)(self.platform, repeats)

    def lowering_of(self, primitive: Primitive) -> Callable[..., Any] | None:
        return _lowering_of(primitive, self.platform)

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        is_product = primitive in (prims.dot_general_p, prims.conv_p)
        if is_product and self.platform == "cuda" and all(map(_is_widened_half, operands)):
            # The tensor cores' TF32 holds every float16 exactly.
            params = params | rounding(operands[0], "default")
        return super().process(primitive, operands, params)

    def recomputed(self, program: Program, operands: Operands) -> list[Array]:
        """XLA too would share the work with the forward pass, if it could see that it is equal."""
        hidden = bind_all(control_flow.barrier_p, operands, {}) if operands else []
        return super().recomputed(program, hidden)


class Emitter(Builder):
    """Writes each operation by its rule in `table`, and any other as a custom call."""

    table: ClassVar[dict[str, Callable[..., Any]]] = LOWERINGS

    def __init__(self, platform: str | None, passes_constants: bool = False) -> None:
        super().__init__(platform, passes_constants)
        self.custom_calls = CustomCalls(platform or "cpu")
        self.run_number: Value | None = None

    def write(self, program: Program) -> list[Array]:
        """Write `program` as the function's body. Give its results, and any checks' status."""
        self.simplify(program, itertools.count(1))
        return self.write_simplified(takes_status=False)

    def simplify(self, program: Program, numbers: Iterator[int]) -> None:
        """Make `program` the one to write, and give each of its checks one of `numbers`."""
        with under(EAGER):
            simplified = erase_opaque(_XlaSimplifier(self.platform).simplified(program))
            self.program = with_ordered_work(without_needless_checks(simplified))
        self.checks: dict[Check, int] = dict(zip(checks_in(self.program), numbers, strict=False))

    def write_simplified(self, takes_status: bool) -> list[Array]:
        program = self.program
        if self.checks or takes_status:
            with under(EAGER):
                program = with_status(program, self.checks, takes_status)
        with under(self):
            return replay(program, list(map(self.parameter, program.input_types)))

    def needs_token(self, program: Program) -> bool:
        return any(
            any(map(self.needs_token, regions(equation.params)))
            if in_table(equation.primitive, self.platform)
            else takes_token(equation.primitive, equation.params)
            for equation in program.equations
            if _lowering_of(equation.primitive, self.platform) is None
        )

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        types = result_types(primitive, [x.type for x in operands], params)
        outer, self.primitive_name = self.primitive_name, primitive.name
        try:
            return list(self._lowered(primitive, operands, params, types))
        finally:
            self.primitive_name = outer

    def _lowered(
        self, primitive: Primitive, operands: Operands, params: Params, types: list[ShapedArray]
    ) -> Sequence[Array]:
        if not in_table(primitive, self.platform):
            if (lowering := _lowering_of(primitive, self.platform)) is not None:
                return run_lowering(primitive, lowering, operands, params, types)
            return self._custom_call(primitive, operands, params, types)
        rule = self.table[primitive.name]
        if self.platform == "cuda" and cusolver.serves(primitive.name, operands, params):
            rule = cusolver.LOWERINGS[primitive.name]
        if primitive.multiple_results:
            return rule(*operands, **params)
        if types[0].size == 0 and primitive is not prims.broadcast_in_dim_p:
            return [prims.zeros_like(types[0])]
        result = rule(*operands, **params)
        assert result.type == types[0], f"{primitive.name} gave {result.type}, not {types[0]}"
        return [result]

    def _custom_call(
        self, primitive: Primitive, operands: Operands, params: Params, types: list[ShapedArray]
    ) -> Sequence[Array]:
        if self.platform is None:
            raise NeedsHostError(primitive, _name_for_users(primitive, params))
        if takes_run_number(primitive):
            if self.run_number is None:
                self.run_number = self.parameter(ShapedArray((), INDEX))
            operands = [self.run_number, *operands]
        labels = [self.value(x).label for x in operands]
        token = self.current_token() if takes_token(primitive, params) else None
        inputs = [x.type for x in operands]
        text, count = self.custom_calls.write(primitive, params, labels, inputs, types, token)
        # Scratch arrays follow the results. Nothing reads them, so any type will do for them.
        scratch = [ShapedArray((), bool)] * (count - len(types) - (token is not None))
        return self.verbatim(text, types + scratch, token is not None)[: len(types)]
