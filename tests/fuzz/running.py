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

from ferrule.backends.llvm.target import host, targeting
from ferrule.backends.xla import runtime


def comparison_for(seed):
    return comparisons.COMPARISONS[seed % len(comparisons.COMPARISONS)]


def case_for(seed):
    return random_case(seed, symbolic=comparison_for(seed) is comparisons.symbolic)


def target_for(seed):
    """Most random programs are too small for the fast paths, unless the machine is tiny too."""
    # LLVM's optimiser takes most of the time and is not our code, so it sees a share of seeds.
    # Those with guard pages are among them: unoptimised, LLVM may read a scalar as a whole vector.
    machine = host()._replace(optimize=seed % 13 <= 2)
    if seed % 4:
        machine = machine._replace(hot_work=0, prefetch_bytes=1, move_work=0)
    if seed % 3 == 0:
        machine = machine._replace(longest_function=30, first_cache=256, second_cache=2048)
    if seed % 11 < 3:
        machine = machine._replace(poll_work=7, stack_bytes=16)
    if seed % 2:
        machine = machine._replace(handoff_work=64, wake_work=64, second_cache=256)
    return machine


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
def _settings(seed):
    machine = target_for(seed)
    with targeting(machine), _watching_memory(seed), pytest.MonkeyPatch.context() as patch:
        if not machine.optimize:
            patch.setattr(runtime, "compile_options", partial(runtime.compile_options, **QUICKLY))
        yield


def check(case):
    """As `judge`."""
    with _settings(case.seed):
        return judge(case, *comparison_for(case.seed)(case))


def check_element_loops(seed):
    with _settings(seed):
        return element_loops.check(seed)


def check_element_loop_gradient(seed):
    with _settings(seed):
        return element_loops.check_gradient(seed)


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
