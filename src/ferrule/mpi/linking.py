"""Loading the adapters: finding MPI's functions, and holding callers to its level of threads."""

from __future__ import annotations

import ctypes
import sys
import threading
import warnings
from functools import cache

from ferrule.errors import located
from ferrule.extend import Obligation, llvm
from ferrule.extend.llvm import I32, PTR, Module, Value
from ferrule.extend.native import address_of, thread_count
from ferrule.mpi import adapters, request_adapters
from ferrule.mpi.assembly import CONSTANTS, Failure, checked_call, equal, fail_if, i32, unequal
from ferrule.mpi.library import MPI

_BUSY = Value("@busy", PTR)
_loading = threading.RLock()  # a second copy would have a second list of open requests


def address(name: str) -> int:
    """Of the adapter for a collective such as "Allreduce", or of another of their `EXPORTS`."""
    with _loading:
        return _library().address(f"guarded_{name}")


@cache
def _library() -> llvm.Library:
    level, module = MPI.Query_thread(), Module()
    if level == MPI.THREAD_SINGLE and thread_count() > 1:
        problem = (
            "MPI was started with THREAD_SINGLE, which allows no other threads, but compiled code "
            'uses some. Set mpi4py.rc.thread_level to "funneled" or more, or FERRULE_NUM_THREADS=1.'
        )
        warnings.warn(located(problem), RuntimeWarning, stacklevel=1)
    adapters.write(module)
    request_adapters.write(module)
    exports = [_guard(module, x, level) for x in (*adapters.EXPORTS, *request_adapters.EXPORTS)]
    names = (*adapters.IMPORTS, *request_adapters.IMPORTS, "Is_thread_main")
    # As for mpi4py's own calls, a preloaded profiler comes before the library.
    libraries = [
        *([ctypes.CDLL(None)] if sys.platform == "linux" else []),
        ctypes.CDLL(MPI.__file__),
    ]
    imports = {
        f"MPI_{name}": next(filter(None, (address_of(x, f"MPI_{name}") for x in libraries)))
        for name in names
    }
    for name, holder in CONSTANTS.items():
        module.declare(f"@{name} = external global i8")
        imports[name] = MPI._addressof(holder)
    imports[request_adapters.EARLY_EXITS] = ctypes.addressof(Obligation.early_exits())
    return llvm.load(module, exports, imports)


def _guard(module: Module, name: str, level: int) -> str:
    """Only the call itself can tell its thread: XLA, for one, may use any of its own."""
    adapter = module.functions[f"ferrule_{name}"]
    types = [parameter.type for parameter in adapter.parameters]
    f = module.function(f"guarded_{name}", "i32", types, internal=False)
    if level < MPI.THREAD_SERIALIZED:
        is_main = f.alloca(I32)
        checked_call(f, "MPI_Is_thread_main", is_main)
        fail_if(f, equal(f, f.load(is_main, I32), 0), Failure.OTHER_THREAD)
    if level == MPI.THREAD_SERIALIZED:
        module.declare(f"{_BUSY.text} = internal global i32 0")
        was_busy = f.emit(f"atomicrmw xchg {_BUSY}, i32 1 acquire", I32)
        fail_if(f, unequal(f, was_busy, 0), Failure.TWO_THREADS)
    code = f.call(adapter.name, I32, *f.parameters)
    if level == MPI.THREAD_SERIALIZED:
        f.do(f"store atomic {i32(0)}, {_BUSY} release, align 4")
    f.ret(code)
    return f.name
