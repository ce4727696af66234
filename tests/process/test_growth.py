"""Nothing piles up in a long-lived process."""

import gc
import weakref

import numpy as np
import pytest
from process.support import run_python

import ferrule
import ferrule.numpy as xp
from ferrule.backends.cpu.runtime import executable, linking
from ferrule.backends.llvm import link


@pytest.mark.posix
def test_many_calls_and_many_libraries_do_not_grow_the_process():
    code = """
        import contextlib
        from ferrule.backends.llvm import link
        def growth(action, count):
            sizes = []
            for numbers in (range(count // 5), range(count // 5, count)):
                for number in numbers:
                    action(number)
                sizes.append(int(open("/proc/self/statm").read().split()[1]))
            print((sizes[1] - sizes[0]) * os.sysconf("SC_PAGE_SIZE"))
        x = np.ones(10_000)
        f = ferrule.jit(lambda tree, i: {"found": tree[0][i]})
        def call(number):
            with contextlib.suppress(IndexError):
                f([x], number % 10_100)
        growth(call, 100_000)
        sort = ferrule.jit(lambda x: xp.sort(1j * x))  # which calls back into Python
        growth(lambda _: sort(x[:9]), 10_000)
        total = ferrule.jit(xp.sum, shapes=("n",))
        growth(lambda size: total(x[:size]), 10_000)
        code = link.compile_object("define void @f() { ret void }")
        growth(lambda _: link.load(code, {}, ["f"]), 600)
    """
    assert max(map(int, run_python(code).split())) < 2**20


def test_a_dropped_function_frees_its_arena_and_code_at_once(monkeypatch):
    arenas, new_workspace = [], executable.Executable._new_workspace

    def watched(*arguments):
        workspace = new_workspace(*arguments)
        arenas.append(weakref.ref(workspace[0].base))
        return workspace

    monkeypatch.setattr(executable.Executable, "_new_workspace", watched)
    monkeypatch.setattr(linking, "_LONGEST_KEPT_TEXT", 0)
    monkeypatch.setattr(executable, "_idle", [])
    ferrule.jit(xp.cumsum)(np.ones(10**6))  # loads what every function shares
    gc.disable()
    try:
        before = set(link._loaded)
        function = ferrule.jit(lambda x: xp.cumsum(xp.cumsum(x)[::-1]).sum())
        assert function(np.ones(4)) == 30
        assert arenas[-1]() is not None and len(link._loaded.keys() - before) == 1
        del function
        assert arenas[-1]() is None and not link._loaded.keys() - before
    finally:
        gc.enable()
