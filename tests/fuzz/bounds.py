"""Makes compiled code check each access, so that a stray one shows even in mapped memory."""

import numpy as np

from ferrule.backends.cpu.emit.values import Values
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.llvm.builder import I64, constant
from ferrule.core.dims import product

STRAYS = np.zeros(1, np.int64)


def watch_accesses(monkeypatch):
    """From now on, code that is compiled sets `STRAYS` if it leaves a buffer."""
    locate = Values._locate

    def checked(values, buffer, address, guard):
        f, frame = values.f, values.frame
        is_vector = values.lane in address.counters | guard.counters
        at = values.vector(address) if is_vector else values[address]
        if buffer.window is not None:
            start = frame.linear([(frame.tile[0], buffer.strides[buffer.window[0]])], 0)
            at = f.binary("sub", at, f.splat(start, at.type.lanes))
        size = f.splat(frame.size(product(buffer.held_shape)), at.type.lanes)
        outside = f.compare("icmp uge", at, size)
        mask = values._mask(guard) if is_vector else None if guard is ex.true() else values[guard]
        with f.when(f.any_lane(f.binary("and", outside, mask) if mask else outside)):
            f.store(
                constant(1, I64), f.cast("inttoptr", frame.from_table(STRAYS.ctypes.data), "ptr")
            )
        return locate(values, buffer, address, guard)

    monkeypatch.setattr(Values, "_locate", checked)
