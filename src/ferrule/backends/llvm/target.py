"""What code is compiled for: a processor, and the figures of the machine that plans go by."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from ferrule.system.loading import fork_lock
from ferrule.system.memory import cache_sizes
from ferrule.system.threads import thread_count


class Processor(NamedTuple):
    """In LLVM's terms."""

    triple: str
    name: str
    features: frozenset[str]

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def packs_arguments(self) -> bool:
        """Whether an argument on the stack takes only its own bytes, as on Apple's Arm."""
        return self.is_arm and "apple" in self.triple

    @property
    def has_fma(self) -> bool:
        """Whether a multiplication and an addition can share one rounding."""
        return "fma" in self.features or self.is_arm


class Target(NamedTuple):
    """Work is counted in vector instructions, of which a core does one or two in a cycle."""

    processor: Processor
    # Each core's own data caches, in bytes.
    first_cache: int = 32 * 1024
    second_cache: int = 512 * 1024
    # Shorter runs of a large array waste the prefetcher.
    prefetch_bytes: int = 512
    # Plans leave work for so many. It is not read from the machine, since the order of a sum
    # follows from it, and results must not depend on the number of threads.
    cores: int = 64
    # How many will run it. Only choices that change no result may go by this.
    threads: int = 64
    # The least work that repays sharing it among threads that are spinning, and that are asleep.
    handoff_work: int = 16_000
    wake_work: int = 100_000
    # The work of copying or scattering one element, which is scalar code or bound by memory.
    move_work: int = 8
    # Code that does less work than this in a call is made short rather than fast.
    hot_work: int = 5_000
    # A loop polls for signals at least once in so much work.
    poll_work: int = 2**22
    # The caller's thread may have little stack, however many small buffers a program has.
    stack_bytes: int = 64 * 1024
    # LLVM's time grows faster than a function's length, so longer code is cut into functions.
    longest_function: int = 1500
    # Without LLVM's optimiser, slower code comes sooner.
    optimize: bool = True
    # The code is for another machine. The kernels that planning loads stay in this process, for
    # others to call, so they are compiled for this one.
    is_elsewhere: bool = False

    @property
    def vector_bytes(self) -> int:
        """The size of the widest vector register."""
        features = self.processor.features
        return 64 if "avx512f" in features else 32 if "avx" in features else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.vector_bytes == 64 or self.processor.is_arm else 16


_chosen: ContextVar[Target | None] = ContextVar("target", default=None)


def target() -> Target:
    """What is being compiled for: this machine, unless `targeting` has chosen another."""
    return _chosen.get() or host()


@contextlib.contextmanager
def targeting(chosen: Target) -> Iterator[None]:
    token = _chosen.set(chosen)
    try:
        yield
    finally:
        _chosen.reset(token)


@functools.cache
def host() -> Target:
    with fork_lock:
        from llvmlite import binding

        features = frozenset(name for name, has in binding.get_host_cpu_features().items() if has)
        processor = Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)
    usual, sizes = Target(processor), cache_sizes()
    return usual._replace(
        threads=thread_count(),
        first_cache=sizes.get(1, usual.first_cache),
        second_cache=sizes.get(2, usual.second_cache),
    )
