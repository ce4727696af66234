"""Machine code loads wherever the system happens to have room."""

import pytest
from process.support import run_python


@pytest.mark.posix
def test_code_loads_when_the_free_pages_are_gigabytes_apart():
    code = """
        import ctypes, mmap
        ferrule.jit(xp.cos)(np.ones(3))
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
        libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
        def reserve(size):
            return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        APART, HOLES = 3 * 2**30, 40
        start = reserve(APART * HOLES)
        while reserve(mmap.PAGESIZE) > start:  # fill the gaps that there are already
            pass
        for hole in range(HOLES):
            libc.munmap(start + (2 * hole + 1) * APART // 2, mmap.PAGESIZE)
        for scale in range(5):
            print(round(float(ferrule.jit(lambda x: xp.exp(x) * scale)(np.zeros(9))[0])))
    """
    assert run_python(code).split() == ["0", "1", "2", "3", "4"]
