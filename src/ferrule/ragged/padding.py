"""Taking over a trace's operations on padded arrays, those inside its loops and branches too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ferrule import primitives as prims
from ferrule.control.call import call_p
from ferrule.control.cond import cond_p
from ferrule.control.loop_rules import Loop
from ferrule.control.remat_loop import RematLoop
from ferrule.control.scan import scan_p
from ferrule.control.while_loop import while_p
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Dim, Factor
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Operands, Params, Primitive, bind_all, result_types
from ferrule.core.program import DeferredProgram, Program, cached_on_program, rebuild
from ferrule.core.source import located
from ferrule.core.trace import Trace, active_trace, under
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.stacks import pop_p, push_p
from ferrule.ragged.layout import Layout
from ferrule.ragged.rules import Operation, rule_for
from ferrule.transforms.checkpoint import checkpoint_p
from ferrule.transforms.custom.call import custom_jvp_p
from ferrule.transforms.custom.pullback import pullback_p
from ferrule.transforms.stage import stage_closed

# The primitives whose programs can take lengths as their first inputs, each with any parameter
# that counts such inputs.
_WITH_PROGRAMS: dict[Primitive, str | None] = {
    call_p: None,
    checkpoint_p: None,
    cond_p: None,
    scan_p: "num_consts",
    while_p: "num_consts",
    custom_jvp_p: "num_captures",
    pullback_p: "num_residuals",
}


class Padding:
    """Replaces the `process` of a trace at its first length, so that other traces pay nothing."""

    def __init__(self, trace: Trace) -> None:
        self.layout = Layout(trace)
        self._on_fixed_shapes = trace.process

    @staticmethod
    def of(trace: Trace) -> Padding:
        if "process" not in vars(trace):
            vars(trace)["process"] = Padding(trace)
        return vars(trace)["process"]

    def __call__(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        layout = self.layout
        shapes = [x.shape for x in operands if layout.owns(x)]
        lengths = {f for f in _lengths_in([shapes, *params.values()]) if f in layout.counts}
        if not lengths:
            return self._on_fixed_shapes(primitive, operands, params)
        types = result_types(primitive, [x.type for x in operands], params)
        with under(layout.trace):
            if rule := rule_for(primitive):
                results = [rule(Operation(layout, primitive, operands, params, types[0].shape))]
            elif primitive in _WITH_PROGRAMS:
                results = self._with_programs(primitive, operands, params, sorted(lengths))
            elif primitive in (push_p, pop_p, prims.reserve_p):  # which only store arrays
                stored = {name: layout.padded_type(type) for name, type in params.items()}
                results = bind_all(primitive, list(map(layout.padded, operands)), stored)
            elif isinstance(primitive, RematLoop):
                results = list(map(layout.padded, primitive.lowerings[None](*operands, **params)))
            else:
                sizes = list(map(dims.of_factor, sorted(lengths)))
                raise NotImplementedError(
                    located(
                        f"{primitive.name} cannot take an array whose length depends on values. "
                        f"{dims.describe_lengths(*sizes)}Keep a fixed shape with where(mask, x, 0) "
                        "or with size=, or return the array from jit and go on outside it."
                    )
                )
            return list(map(layout.wrapped, results, types))

    def _with_programs(
        self, primitive: Primitive, operands: Operands, params: Params, lengths: Sequence[Factor]
    ) -> list[Array]:
        layout = self.layout
        if any(isinstance(value, DeferredProgram) for value in params.values()):
            lengths = list(layout.counts)  # a derivative rule may use any of them
        params = rebuild(params, _padding_programs(layout, lengths))
        if counter := _WITH_PROGRAMS[primitive]:
            params[counter] += len(lengths)
        inputs = list(map(layout.padded, operands))
        first = int(primitive is cond_p)  # the branches do not get the index
        inputs[first:first] = [layout.counts[length] for length in lengths]
        if primitive is pullback_p:
            params["types"] = tuple(map(layout.padded_type, params["types"]))
        if primitive is scan_p and layout.is_ragged(steps := params["length"]):
            loop = Loop(**params)._replace(length=layout.capacity(steps))
            return _scan_of_first_rows(loop, inputs, layout.value(steps))
        return bind_all(primitive, inputs, params)


def _padding_programs(outer: Layout, lengths: Sequence[Factor]) -> Callable[[Program], Program]:
    """What makes a program take the values of `lengths` first, and take and give padded arrays."""
    capacities = {length: outer.capacities[length] for length in lengths}

    def pad(program: Program) -> Program:
        def run(counts: Operands, inputs: Operands) -> list[Array]:
            layout = Padding.of(active_trace.get()).layout
            layout.counts.update(zip(lengths, counts, strict=True))
            layout.capacities.update(capacities)
            results = replay(program, list(map(layout.wrapped, inputs, program.input_types)))
            return list(map(layout.padded, results))

        counts = [ShapedArray((), INDEX)] * len(lengths)
        inputs = list(map(outer.padded_type, program.input_types))
        return stage_closed(run, [counts, inputs], "a function of padded arrays")

    return pad


def _scan_of_first_rows(loop: Loop, operands: Operands, count: Array) -> list[Array]:
    """Only the first `count` rows run the body, so the others raise nothing and have no effect."""
    body = loop.body
    _, y_types = loop.outputs(body.output_types)
    skip = stage_closed(
        lambda inputs: [*loop.inputs(inputs)[1], *map(prims.zeros_like, y_types)],
        [body.input_types],
        "a step that is skipped",
    )
    step = stage_closed(
        lambda inputs, runs: cond_p.run(runs, inputs, [skip, body]),
        [body.input_types, ShapedArray((), INDEX)],
        "a step",
    )
    runs = prims.convert(prims.lt(prims.iota((loop.length,)), count), INDEX)
    return bind_all(scan_p, [*operands, runs], loop._replace(body=step).params)


def _lengths_in(value: object) -> Iterator[Factor]:
    """Of any trace, in a parameter of an equation."""
    if isinstance(value, Dim):
        yield from dims.lengths_in(value)
    elif isinstance(value, ShapedArray):
        yield from dims.lengths_in(*value.shape)
    elif isinstance(value, Program):
        yield from _lengths_in_program(value)
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _lengths_in(item)


@cached_on_program
def _lengths_in_program(program: Program) -> frozenset[Factor]:
    params = [list(equation.params.values()) for equation in program.equations]
    return frozenset(_lengths_in([program.input_types, params]))
