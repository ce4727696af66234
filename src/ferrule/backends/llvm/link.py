"""Turns LLVM IR into machine code for this processor, and loads that code into the process.

The two steps are separate so that object code can be cached on disk. llvmlite is slow to import,
so it is imported by the first call that needs it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import struct
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from ferrule.backends.llvm.target import Processor, host, target, targeting
from ferrule.system import disk_cache, libraries, windows_posix
from ferrule.system.background import Job, team_size
from ferrule.system.loading import fork_lock

T = TypeVar("T")

_lock = fork_lock  # A child must not inherit LLVM halfway through another thread's compilation.
_library_numbers = itertools.count()
_loaded: dict[int, tuple[Any, Any]] = {}  # by number, each library's tracker and linker
_dropped: list[int] = []
# A linker keeps some 9 KB for each library that it ever held, so it is replaced now and then.
_LIBRARIES_PER_LINKER = 32


class ObjectCode(bytes):
    """It remembers its IR, from which an exported library is compiled for another processor."""

    text: str


class Library:
    """Loaded machine code. Its addresses are valid until this object is dropped."""

    def __init__(
        self, number: int, addresses: Mapping[str, int], text: str, imports: Mapping[str, int]
    ) -> None:
        self._addresses, self.text, self.imports = addresses, text, imports
        if text:
            _by_address.update(dict.fromkeys(addresses.values(), self))
        # As Python exits, other threads may still be running the code.
        weakref.finalize(self, _drop, number).atexit = False

    def address(self, name: str) -> int:
        return self._addresses[name]


_by_address: weakref.WeakValueDictionary[int, Library] = weakref.WeakValueDictionary()


def origin(address: int) -> tuple[Library, str]:
    """The library that exports a function, and its name there. Any other raises `KeyError`."""
    library = _by_address[address]
    return library, next(name for name, own in library._addresses.items() if own == address)


def _drop(number: int) -> None:
    """This may run anywhere, so it waits for nothing. If LLVM is busy, the next load frees it."""
    _dropped.append(number)
    if _lock.acquire(blocking=False):
        try:
            _free_dropped()
        finally:
            _lock.release()


def _free_dropped() -> None:
    while _dropped:
        tracker, _linker_outlives_it = _loaded.pop(_dropped.pop())
        tracker.close()


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `cache`, but threads that ask at the same time do not each make one."""
    made: list[T] = []

    @functools.wraps(make)
    def get() -> T:
        if not made:
            with _lock:
                if not made:
                    made.append(make())
        return made[0]

    return get


def compile_object(text: str, optimize: bool = True) -> ObjectCode:
    """Compile a module for the target. Without `optimize`, slower code comes sooner."""
    return begin(text, optimize, ahead=False)()


def begin(text: str, optimize: bool = True, ahead: bool = True) -> Callable[[], ObjectCode]:
    """Have another thread compile a module. The function that this gives waits for its code."""
    processor = (host() if target().is_elsewhere else target()).processor
    optimize = optimize and target().optimize
    triple, name, features = processor
    settings = [str(_llvm().llvm_version_info), triple, name, *sorted(features), str(optimize)]
    description = f"{' '.join(settings)}\n{text}"
    kept = disk_cache.cached(description, bytes)
    emission = _Emission(text, processor, optimize) if ahead and not kept else None

    def make() -> bytes:
        return (emission and emission.code()) or _compile(text, processor, optimize)

    def finish() -> ObjectCode:
        code = ObjectCode(kept or disk_cache.cached(description, make))
        code.text = text
        return code

    return once(finish)


def load_later(
    text: str, imports: Mapping[str, int], exports: Sequence[str], optimize: bool = True
) -> Callable[[], Library]:
    """Begin to compile a module. The function that this gives waits for it, and loads it once."""
    code = begin(text, optimize)
    return once(lambda: load(code(), imports, exports))


def _compile(text: str, processor: Processor, optimize: bool) -> bytes:
    with _lock, contextlib.ExitStack() as held:
        module = _parsed(text, processor, optimize, held)
        with _borrowed_machine(processor, optimize) as machine:
            return machine.emit_object(module)


def _parsed(text: str, processor: Processor, optimize: bool, held: contextlib.ExitStack) -> Any:
    """A module, which `held` frees. A context never frees its constants, so each gets its own."""
    context = held.enter_context(_llvm().create_context())
    module = held.enter_context(_llvm().parse_assembly(text, context))
    with _borrowed_machine(processor, optimize) as machine:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        if optimize:
            _run_passes(module, machine)
    return module


class _Emission:
    """Generating a module's code, which is nine tenths of LLVM's time, as a job for another thread.

    LLVM lets threads do so at once if each has its own context and target machine. But llvmlite
    puts one lock around every call, so this goes past it. The job makes no other call, since after
    each it would have to wait for Python's lock.
    """

    def __init__(self, text: str, processor: Processor, optimize: bool) -> None:
        self._job: Job[Any] | None = None
        self._ffi = ffi = _llvm().ffi
        locked = getattr(ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None)
        if team_size() == 1 or (emit := getattr(locked, "_cfn", None)) is None:
            return
        with _lock, contextlib.ExitStack() as held:
            module = _parsed(text, processor, optimize, held)
            message = held.enter_context(ffi.OutputString())

            def work() -> Any:
                with _borrowed_machine(processor, optimize) as machine:
                    return emit(machine, module, 1, message)

            # Left to the collector, the context could be freed before its module.
            self._free = weakref.finalize(work, held.pop_all().close)
            self._free.atexit = False
            self._work, self._job = work, Job(work)  # The module lives for as long as `work` does.
            self._job.start()

    def code(self) -> bytes | None:
        """None if it failed or was interrupted, and if asked for again."""
        job, self._job, lib = self._job, None, self._ffi.lib
        if job is None or not (buffer := job.result()):
            return None
        start, size = lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer)
        code = ctypes.string_at(start, size)
        lib.LLVMPY_DisposeMemoryBuffer(buffer)
        self._free()
        return code


def load(
    code: bytes | Sequence[bytes], imports: Mapping[str, int], exports: Sequence[str]
) -> Library:
    """Link object code. A symbol comes from `imports` or else from the process, as libm's do."""
    with _lock:
        _free_dropped()
        builder = _llvm().JITLibraryBuilder()
        from_system: dict[str, int] = {}
        for piece in [code] if isinstance(code, bytes) else code:
            builder.add_object_img(piece)
            from_system |= _from_system(piece)
        builder.add_current_process()
        for name, address in {**from_system, **imports}.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        tracker = builder.link(linker, f"ferrule{number}")
        _loaded[number] = tracker, linker
        text = code.text if isinstance(code, ObjectCode) else ""
        return Library(number, {name: tracker[name] for name in exports}, text, imports)


def _from_system(object_bytes: bytes) -> dict[str, int]:
    """Windows has no one table of a process's symbols, and no POSIX."""
    if sys.platform != "win32":
        return {}
    found = {
        name: _posix().address(name)
        if name in windows_posix.NAMES
        else libraries.address_on_windows(name)
        for name in undefined_symbols(object_bytes)
    }
    return {name: address for name, address in found.items() if address}


@once
def _posix() -> Library:
    with targeting(host()):
        return load(compile_object(windows_posix.TEXT), {}, windows_posix.NAMES)


def undefined_symbols(elf: bytes) -> Iterator[str]:
    start, count = struct.unpack_from("<Q12xH", elf, 40)
    sections = [struct.unpack_from("<4xI16xQQI", elf, start + 64 * n) for n in range(count)]
    _, offset, size, strings = next(x for x in sections if x[0] == 2)  # SHT_SYMTAB
    for name, home in struct.iter_unpack("<I2xH16x", elf[offset : offset + size]):
        if name and not home:
            first = sections[strings][1] + name
            yield elf[first : elf.index(0, first)].decode()


def joined(texts: Sequence[str]) -> str:
    """Modules of any recent LLVM as one, in this one's syntax, with each `switch` as branches."""
    with _lock:
        llvm = _llvm()
        with llvm.create_context() as context, llvm.parse_assembly(texts[0], context) as module:
            for text in texts[1:]:
                module.link_in(llvm.parse_assembly(text, context))
            with (
                llvm.create_pipeline_tuning_options(speed_level=0) as options,
                _borrowed_machine(target().processor, False) as machine,
                llvm.create_pass_builder(machine, options) as builder,
                llvm.create_new_module_pass_manager() as passes,
            ):
                passes.add_lower_switch_pass()
                passes.run(module, builder)
            return str(module)


def _run_passes(module: Any, machine: Any) -> None:
    """The IR arrives fused and vectorised, so little of LLVM's own pipeline would pay."""
    llvm = _llvm()
    with (
        llvm.create_pipeline_tuning_options(speed_level=1) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


@once
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@contextlib.contextmanager
def _borrowed_machine(processor: Processor, optimize: bool) -> Iterator[Any]:
    """A target machine that no other thread is using."""
    idle = _idle_machines(processor, optimize)
    try:
        machine = idle.pop()
    except IndexError:
        machine = _target_machine(processor, optimize)
    try:
        yield machine
    finally:
        idle.append(machine)


@cache
def _idle_machines(processor: Processor, optimize: bool) -> list[Any]:
    return [_target_machine(processor, optimize) for _ in range(team_size())]


def _target_machine(processor: Processor, optimize: bool) -> Any:
    triple, addressing = processor.triple, {"reloc": "pic", "codemodel": "default"}
    if processor.is_windows and not triple.endswith("-gnu"):  # the latter is for MinGW's linker
        # Its linker may put sections any distance apart, which only whole addresses in ELF allow.
        triple, addressing = f"{triple}-elf", {"reloc": "static", "codemodel": "large"}
    create = _llvm().Target.from_triple(triple).create_target_machine
    return create(processor.name, _flags(processor), opt=2 if optimize else 0, **addressing)


@cache
def _flags(processor: Processor) -> str:
    known = processor.features
    if processor.triple.split("-")[0] == _llvm().get_process_triple().split("-")[0]:
        # A virtual machine may lack features that its processor's name implies.
        known = known.union(_llvm().get_host_cpu_features())
    return ",".join(("+" if name in processor.features else "-") + name for name in sorted(known))


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """JITLink keeps a library in one piece of memory, but llvmlite has none for Windows.

    The default linker maps code and constants apart, and aborts if they land over 2 GiB apart.
    """
    return _llvm().create_lljit_compiler(use_jit_link=sys.platform != "win32")
