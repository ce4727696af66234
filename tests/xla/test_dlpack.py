"""The routes by which a GPU's arrays cross to and from other libraries, on XLA's CPU device."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from xla.running import on_xla

from ferrule.backends.xla import arrays, runtime

doubled = on_xla(lambda x: 2 * x)


def aligned(*shape):
    """XLA shares such memory, as it does a GPU's, where it would copy any other."""
    memory = np.arange(np.prod(shape, dtype=int) + 8) / 3
    return memory[-memory.ctypes.data % 64 // 8 :][: memory.size - 8].reshape(shape)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 1)])
def test_an_import_is_a_row_major_copy(axes):
    theirs = aligned(2, 3, 4).transpose(axes)
    ours, expected = arrays.from_dlpack(theirs), theirs.copy()
    theirs[...] = 0
    assert_array_equal(doubled(ours), 2 * expected, strict=True)
    assert_array_equal(ours, expected, strict=True)


def test_an_import_with_gaps_is_refused():
    with pytest.raises(BufferError, match=r"test_dlpack.py:\d+: .*Make it contiguous"):
        arrays.from_dlpack(aligned(4, 4)[:, ::2])


@pytest.mark.parametrize("copy", [None, True, False])
def test_an_export_shares_memory_only_if_it_must(monkeypatch, copy):
    class Offer:
        def __dlpack__(self, **options):
            return y.__dlpack__(copy=copy)

    y = doubled(aligned(2, 3))
    monkeypatch.setattr(arrays, "_DLPACK_CPU", None)
    taken = np.from_dlpack(Offer())
    assert_array_equal(taken, y, strict=True)
    assert (taken.ctypes.data == y.buffer.unsafe_buffer_pointer()) == (copy is False)


def test_jax_stages_no_transfer_while_it_traces_our_caller():
    def use(y):
        runtime._transfer.cache_clear()
        runtime._sharding.cache_clear()
        found.append(np.asarray(doubled(x) + doubled(arrays.from_dlpack(x))))
        return y

    x, found = aligned(3), []
    assert not jax.make_jaxpr(use)(1.0).eqns
    assert_array_equal(found, [4 * x])
