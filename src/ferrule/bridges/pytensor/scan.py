"""`Scan`, as `lax.scan` if its number of steps is known, and otherwise as `lax.while_loop`.

PyTensor gives each output a buffer, which starts with the output's past values. A buffer too short
for every step is a ring, and keeps the last ones. The outputs come in four kinds, in this order:

- *mit-mot*, from gradients, which reads and writes several rows of its buffer at each step;
- *mit-sot* and *sit-sot*, which read past values and write a new one;
- *nit-sot*, which has no past, and is given only the length of its buffer;
- *untraced*, a state with no buffer, such as a random generator.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply

import ferrule
from ferrule import lax
from ferrule import numpy as xp
from ferrule.bridges.pytensor.graph import Graph
from ferrule.bridges.pytensor.host import on_host, repeated
from ferrule.bridges.pytensor.nesting import inner_graph
from ferrule.bridges.pytensor.rules import Translation, builder
from ferrule.bridges.pytensor.values import Unknown, Value, cast, is_known, known, measured, require

# For some of the records, by their numbers, a buffer.
_Rings = dict[int, ferrule.Array]


class _State(NamedTuple):
    """What one step leaves for the next."""

    step: Any
    mit_mots: list[Any]
    pasts: list[Any]
    untraced: list[Any]


# What a loop that may stop early carries. The last part says whether it has stopped.
_OpenCarry = tuple[_State, _Rings, Value | np.bool_]


class _Loop:
    """A `Scan` with its operands. Its *records* are the mit-sot, sit-sot and nit-sot outputs."""

    def __init__(self, node: Apply, body: Graph, steps: Value, *operands: Value) -> None:
        self.node, self.info, self.body, self.steps = node, node.op.info, body, steps
        info = self.info
        self.taps = info.mit_sot_in_slices + info.sit_sot_in_slices
        counts = info.n_seqs, info.n_mit_mot, len(self.taps), info.n_untraced_sit_sot
        groups = _grouped(operands, [*counts, info.n_nit_sot, info.n_non_seqs])
        self.sequences, mit_mots, self.buffers, untraced, lengths, self.fixed = groups
        self.lengths = [len(buffer) for buffer in self.buffers] + [int(n) for n in lengths]
        self.depths = [-min(taps) for taps in self.taps] + [0] * info.n_nit_sot
        pasts = [buffer[:depth] for buffer, depth in zip(self.buffers, self.depths, strict=False)]
        self.start = _State(np.int64(0), mit_mots, pasts, untraced)

    def advance(self, state: _State, rows: Sequence[Value]) -> tuple[_State, list[Any], Any]:
        """The next state, a new value of each record, and whether to stop."""
        info = self.info
        mit_mots = list(zip(state.mit_mots, info.mit_mot_in_slices, strict=True))
        reads = [_row(x, state.step + (tap - min(taps))) for x, taps in mit_mots for tap in taps]
        reads += [x[tap] for x, taps in zip(state.pasts, self.taps, strict=True) for tap in taps]
        results = self.body(*rows, *reads, *state.untraced, *self.fixed)
        counts = [*map(len, info.mit_mot_out_slices), len(self.lengths), len(state.untraced)]
        *writes, new, untraced, stop = _grouped(results, [*counts, info.as_while])
        if list(map(np.shape, untraced)) != list(map(np.shape, state.untraced)):
            raise Unknown()

        buffers = []
        for (x, taps), written, values in zip(
            mit_mots, info.mit_mot_out_slices, writes, strict=True
        ):
            for tap, value in zip(written, values, strict=True):
                x = _with_row(x, state.step + (tap - min(taps)), value)
            buffers.append(x)
        pasts = []
        for position, past in enumerate(state.pasts):
            new[position] = _as_row_of(past, new[position])
            pasts.append(xp.concatenate([past[1:], new[position][None]]))
        stopped = xp.any(stop[0]) if stop else np.False_
        return _State(state.step + 1, buffers, pasts, untraced), new, stopped

    def rings(self, wanted: Sequence[int]) -> _Rings:
        """The buffers of some records, holding only their past."""
        types: list[Any] = [ferrule.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self.buffers]
        if any(record >= len(types) for record in wanted):
            types = ferrule.eval_shape(lambda s: self.advance(s, self.rows(s.step))[1], self.start)
        rings = {r: xp.zeros((self.lengths[r], *types[r].shape), types[r].dtype) for r in wanted}
        for record, past in enumerate(self.start.pasts):
            if record in rings:
                rings[record] = rings[record].at[: len(past)].set(past)
        return rings

    def rows(self, step: Value) -> list[Value]:
        return [_row(sequence, step) for sequence in self.sequences]

    def recorded(self, rings: _Rings, step: Value, new: Sequence[Value]) -> _Rings:
        return {
            record: _with_row(ring, (step + self.depths[record]) % len(ring), new[record])
            if len(ring)
            else ring
            for record, ring in rings.items()
        }

    def in_order(self, record: int, ring: Value, steps: Value | int) -> Value:
        if len(ring) <= 1:
            return ring
        written = steps + self.depths[record]
        return xp.roll(ring, xp.where(written > len(ring), -written % len(ring), 0), 0)

    def counted(self) -> list[Value]:
        """The outputs, for a known number of steps."""
        steps, records = int(self.steps), range(len(self.lengths))
        short = [r for r in records if self.lengths[r] < steps]

        def step(
            carry: tuple[_State, _Rings], rows: list[Value]
        ) -> tuple[tuple[_State, _Rings], _Rings]:
            state, rings = carry
            following, new, _ = self.advance(state, rows)
            stacked = {record: new[record] for record in records if record not in rings}
            return (following, self.recorded(rings, state.step, new)), stacked

        sequences = [sequence[:steps] for sequence in self.sequences]
        (state, rings), stacks = lax.scan(step, (self.start, self.rings(short)), sequences, steps)
        outputs = {record: self.in_order(record, ring, steps) for record, ring in rings.items()}
        for record, stack in stacks.items():
            spare = self.lengths[record] - steps - self.depths[record]
            past = self.start.pasts[record : record + 1]
            zeros = xp.zeros((max(spare, 0), *stack.shape[1:]), stack.dtype)
            outputs[record] = xp.concatenate([*past, stack, zeros])[max(-spare, 0) :]
        return [*state.mit_mots, *(outputs[record] for record in records), *state.untraced]

    def open_ended(self) -> list[Value]:
        """The outputs at their full lengths, and then the number of steps taken."""

        def step(carry: _OpenCarry) -> _OpenCarry:
            state, rings, _ = carry
            following, new, stopped = self.advance(state, self.rows(state.step))
            return following, self.recorded(rings, state.step, new), stopped

        start: _OpenCarry = self.start, self.rings(range(len(self.lengths))), np.False_
        state, rings, _ = lax.while_loop(lambda c: (c[0].step < self.steps) & ~c[2], step, start)
        records = [self.in_order(record, rings[record], state.step) for record in sorted(rings)]
        return [*state.mit_mots, *records, *state.untraced, state.step]

    def shortened(self, outputs: Sequence[Value], steps: Value) -> list[Value]:
        """A loop that stops early gives no rows for the steps that it left out."""
        outputs = list(outputs)
        room = [length - depth for length, depth in zip(self.lengths, self.depths, strict=True)]
        if max(room, default=0) > 1:  # The first step is always taken.
            taken = int(measured(xp.minimum(steps, max(room))))
            for record, length in enumerate(self.lengths):
                if room[record] > taken:
                    position = self.info.n_mit_mot + record
                    outputs[position] = outputs[position][: max(length - self.steps + taken, 0)]
        return outputs

    def without_steps(self) -> list[Value]:
        first = self.info.n_mit_mot + len(self.buffers)
        empty = [
            np.zeros((0, *(size or 0 for size in variable.type.shape[1:])), variable.dtype)
            for variable in self.node.outputs[first : first + self.info.n_nit_sot]
        ]
        return [*self.start.mit_mots, *self.buffers, *empty, *self.start.untraced]


@builder("Scan")
def _scan(node: Apply) -> Translation:
    info, body, by_pytensor = node.op.info, inner_graph(node.op), on_host(node, infer=False)
    first_fixed = len(node.inputs) - info.n_non_seqs
    lengths = slice(first_fixed - info.n_nit_sot, first_fixed)

    def translation(steps: Value, *rest: Value) -> list[Value]:
        # No shape depends on the steps of a loop whose buffers are all given, unless it may stop.
        steps = cast(known(steps) if info.n_nit_sot or info.as_while else steps, np.int64)
        operands = [steps, *rest]
        operands[lengths] = map(known, operands[lengths])
        loop = _Loop(node, body, *operands)
        require(steps >= 0, lambda: IndexError("Scan was asked for a negative number of steps."))
        for sequence in loop.sequences:
            require(steps <= len(sequence), lambda: ValueError("a sequence of Scan is too short."))
        if (is_known(steps) and steps == 0) or 0 in map(len, loop.sequences):
            return loop.without_steps()
        run = _Loop.counted if is_known(steps) and not info.as_while else _Loop.open_ended
        fixed = [position >= first_fixed for position in range(len(operands))]
        outputs = repeated(lambda *xs: run(_Loop(node, body, *xs)), by_pytensor, operands, fixed)
        outputs, taken = outputs[: len(node.outputs)], outputs[len(node.outputs) :]
        return loop.shortened(outputs, *taken) if taken and info.as_while else outputs

    return translation


def _grouped(items: Sequence[Value], counts: Sequence[int]) -> list[list[Any]]:
    remaining = iter(items)
    return [list(itertools.islice(remaining, count)) for count in counts]


def _row(x: Value, position: Value) -> Value:
    return lax.dynamic_index_in_dim(x, position, keepdims=False)


def _as_row_of(x: Value, value: Value) -> Value:
    return xp.broadcast_to(cast(value, x.dtype), x.shape[1:])


def _with_row(x: Value, position: Value, value: Value) -> ferrule.Array:
    return lax.dynamic_update_index_in_dim(x, _as_row_of(x, value), position, 0)
