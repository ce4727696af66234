"""One seed from start to end: its program, its comparison, and the compiler's settings for it."""

import contextlib
from functools import partial

import pytest
from fuzz import bounds, comparisons, element_loops
from fuzz.generator import random_case
from fuzz.judging import judge
from fuzz.shrinking import shrink
from guarded import SIDES, guarded
from xla.running import QUICKLY

from ferrule.backends.cpu.emit import nests, polling, routine
from ferrule.backends.cpu.library import product_kinds
from ferrule.backends.cpu.passes import memory, repack, tile
from ferrule.backends.cpu.rewrites import masked_updates
from ferrule.backends.llvm import link
from ferrule.backends.xla import runtime


def comparison_for(seed):
    return comparisons.COMPARISONS[seed % len(comparisons.COMPARISONS)]


def case_for(seed):
    return random_case(seed, symbolic=comparison_for(seed) is comparisons.symbolic)


@contextlib.contextmanager
def _treating_small_programs_as_large(seed):
    """Most random programs are too small for the fast paths unless the thresholds are lowered."""
    with pytest.MonkeyPatch.context() as patch:
        if seed % 4:
            patch.setattr(nests, "_LEAST_HOT_WORK", 0)
            patch.setattr(repack, "LEAST_REPACKED", 0)
            patch.setattr(masked_updates, "_LEAST_SAVING", 0)
        if seed % 3 == 0:
            patch.setattr(routine, "_LARGEST_FUNCTION", 30)
            patch.setattr(product_kinds, "_MOST_BLOCKED_BYTES", 1000)
            patch.setattr(product_kinds, "PANEL_ROW_BYTES", 128)
        if seed % 11 < 3:
            patch.setattr(polling, "_STRIP_WORK", 7)
            patch.setattr(memory, "_MOST_STACK_BYTES", 16)
        if seed % 2:
            for name in ("_LEAST_WORK", "_LEAST_WORK_IF_ASLEEP", "_WORK_PER_CHUNK", "_TILE_BYTES"):
                patch.setattr(tile, name, 64)
            patch.setattr(tile, "_SHORTEST_RUN_BYTES", 1)
            patch.setattr(tile, "_WORK_PER_PARTIAL_ELEMENT", 1)
            patch.setattr(tile, "_VECTOR_GRANULE", 2)
        yield


@contextlib.contextmanager
def _watching_memory(seed):
    """Guard pages move every buffer, so some programs run with the real plan instead."""
    way = seed % 13
    bounds.STRAYS[0] = 0
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if way < 2:
            stack.enter_context(guarded(SIDES[way]))
        elif way > 10:
            bounds.watch_accesses(patch)
        yield
    assert not bounds.STRAYS[0], "an access left its buffer"


@contextlib.contextmanager
def _building_quickly(seed):
    """LLVM's optimiser takes most of the time and is not our code, so it sees a share of seeds.

    Those with guard pages are among them: unoptimised, LLVM may read a scalar as a whole vector.
    """
    with pytest.MonkeyPatch.context() as patch:
        if seed % 13 > 2:
            patch.setattr(link, "compile_object", partial(link.compile_object, optimize=False))
            patch.setattr(runtime, "compile_options", partial(runtime.compile_options, **QUICKLY))
        yield


@contextlib.contextmanager
def _settings(seed):
    with _treating_small_programs_as_large(seed), _watching_memory(seed), _building_quickly(seed):
        yield


def check(case):
    """As `judge`."""
    with _settings(case.seed):
        return judge(case, *comparison_for(case.seed)(case))


def check_element_loops(seed):
    with _settings(seed):
        return element_loops.check(seed)


def shrunk(case, error):
    """The smallest part of `case` that still fails with this kind of error, and its error."""
    errors = [error]

    def fails(candidate):
        try:
            check(candidate)
        except type(error) as other:
            errors.append(other)
            return True
        except Exception:
            pass
        return False

    return shrink(case, fails), errors[-1]
