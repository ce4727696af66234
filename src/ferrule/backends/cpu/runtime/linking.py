"""From an emitted routine to loaded code, with the pool and the kernels that it calls.

LLVM takes longer than all of Ferrule's passes. So other threads compile the libraries while those
passes run, and then share the routine's functions.
"""

from __future__ import annotations

from ferrule.backends.cpu.emit.calls import HOST_FUNCTION
from ferrule.backends.cpu.emit.pieces import Piece
from ferrule.backends.cpu.emit.routine import ENTRY, Emitted
from ferrule.backends.cpu.ir.contractions import Contraction
from ferrule.backends.cpu.ir.statements import Routine, Tiles, statements_in
from ferrule.backends.cpu.library import product_driver
from ferrule.backends.cpu.passes.cost import work
from ferrule.backends.cpu.runtime import pool
from ferrule.backends.cpu.runtime.host_calls import host_function
from ferrule.backends.llvm import cpython, link
from ferrule.backends.llvm.target import Target, target
from ferrule.system.loading import fork_lock

_LONGEST_KEPT_TEXT = 256 * 1024
_MOST_KEPT = 64

_kept: dict[tuple[str, Target], link.Library] = {}  # the most recently used last


def begin_libraries(routine: Routine) -> None:
    """Start compiling those that the routine is likely to call."""
    statements = list(statements_in(routine.body))
    is_large = sum(map(work, routine.body)) >= target().wake_work
    if is_large or any(isinstance(statement, Tiles) for statement in statements):
        pool.begin()
    for statement in statements:
        if isinstance(statement, Contraction):
            for part in statement.schedule.parts if statement.schedule else [None]:
                product_driver.begin(part)


def machine_code(emitted: Emitted) -> link.Library:
    """Arrays are not part of the text, so a loop traced again over new data finds its code here."""
    key = emitted.text, target()
    library = _kept.pop(key, None) or _load(emitted)
    if len(emitted.text) <= _LONGEST_KEPT_TEXT:
        with fork_lock:
            _kept[key] = library
            for oldest in list(_kept)[:-_MOST_KEPT]:
                _kept.pop(oldest, None)
    return library


def _load(emitted: Emitted) -> link.Library:
    *others, last = emitted.pieces or [Piece(emitted.text, True)]
    begun = [link.begin(*piece) for piece in others]
    # As plain bytes, so that the library does not keep a text that nothing will read.
    code = [bytes(link.compile_object(*last)), *(bytes(finish()) for finish in begun)]
    imports = {HOST_FUNCTION: id(host_function)} | cpython.imports()
    imports |= pool.imports() if emitted.threaded else {}
    imports |= {product_driver.symbol(x): product_driver.address(x) for x in emitted.products}
    return link.load(code, imports, [ENTRY])
