"""NumPy's random numbers, from a seed inside the function.

A generator's state is a cell. While it is known NumPy draws at once, and after a traced branch or
in a compiled loop it draws when the program runs, so the numbers are always Python's.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import Array, ShapeDtypeStruct, pure_callback
from ferrule.extend import staging
from ferrule.frontends.python.arrays import Buffer, View, fresh
from ferrule.frontends.python.native import Keywords, on_values
from ferrule.frontends.python.numpy_calls import call_numpy
from ferrule.frontends.python.operators import binary
from ferrule.frontends.python.state import DRAW_FIRST, refusal, this_run
from ferrule.frontends.python.values import GENERATORS, concrete, is_traced, leaves, mapped, plain

_GLOBAL = np.random.normal.__self__  # type: ignore[attr-defined]
# NumPy shifts and scales standard numbers for these, which is differentiable.
_SCALED = {
    "normal": ("loc", "scale"),
    "uniform": ("low", "high"),
    "lognormal": ("mean", "sigma"),
    "exponential": ("scale",),
}
_COUNTS = {"poisson", "binomial", "geometric", "integers", "randint"}


def _state(generator: Any) -> dict[str, Any]:
    is_legacy = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state


def _words(generator: Any) -> np.ndarray:
    def packed(x: Any) -> bytes:
        if isinstance(x, str):
            return b""
        return x.to_bytes(16, "little") if isinstance(x, int) else np.asarray(x).tobytes()

    return np.frombuffer(b"".join(map(packed, leaves(_state(generator)))), np.uint32)


def _restore(generator: Any, words: np.ndarray) -> None:
    data, end = words.tobytes(), 0

    def unpacked(x: Any) -> object:
        nonlocal end
        if isinstance(x, str):
            return x
        start, end = end, end + (16 if isinstance(x, int) else np.asarray(x).nbytes)
        if isinstance(x, int):
            return int.from_bytes(data[start:end], "little")
        values = np.frombuffer(data[start:end], np.asarray(x).dtype)
        return values if isinstance(x, np.ndarray) else values.item()

    state = mapped(unpacked, _state(generator))
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


class _Stream(Buffer):
    """The state of a generator, which keeps it itself unless it is traced."""

    def __init__(self, generator: Any, born: int) -> None:
        super().__init__(_words(generator), True)
        self.generator, self.born = generator, born

    def load(self) -> Any:
        traced = self.builder.traced_generators.get(id(self.generator))
        return _words(self.generator) if traced is None else traced

    @property
    def is_traced(self) -> bool:
        return id(self.generator) in self.builder.traced_generators

    def store(self, value: Any) -> None:
        if isinstance(value, Array):
            self.builder.traced_generators[id(self.generator)] = value
        else:
            self.builder.traced_generators.pop(id(self.generator), None)
            _restore(self.generator, value)


def call_random(function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    run, name = this_run(), function.__name__
    owner = getattr(function, "__self__", None)
    if function is np.random.seed or (name == "seed" and owner is _GLOBAL):
        if run.bodies:
            raise refusal(f"np.random.seed cannot be in a compiled loop or branch. {DRAW_FIRST}")
        run.random_state = call_random(np.random.RandomState, args, kwargs)
        return None
    if not isinstance(owner, GENERATORS):
        if not isinstance(function, type) and function is not np.random.default_rng:
            raise refusal(f"np.random's {name} cannot be compiled. {DRAW_FIRST}")
        if all(seed is None for seed in (*args, *kwargs.values())):
            raise refusal(f"{name}() has no seed, so each call would differ. {DRAW_FIRST}")
        for seed in (*args, *kwargs.values()):
            if isinstance(seed, np.random.BitGenerator):  # whose state would be shared
                run.require_own(seed, f"a {name} of a bit generator", DRAW_FIRST)
                run.disown(seed)
        return on_values(function, args, kwargs)
    if owner is _GLOBAL and run.random_state is not None:
        owner = run.random_state
    if (born := run.birth(owner)) is None or name in ("spawn", "seed"):
        run.require_own(owner, f"drawing from np.random's {name}", DRAW_FIRST)
    assert born is not None
    if (key := (id(owner), _Stream)) not in run.cells:
        run.cells[key] = _Stream(owner, born)
    if name in _SCALED and is_traced([args, dict(kwargs)]):
        return _scaled(run.cells[key], name, *args, **kwargs)
    return _drawn(run.cells[key], name, args, kwargs)


def _drawn(stream: _Stream, name: str, args: Sequence[Any], kwargs: Keywords) -> Any:
    stream.touch()
    given: Any = list(args), dict(kwargs)
    if not stream.is_traced and not (name in _COUNTS and is_traced(given)):
        return on_values(getattr(stream.generator, name), args, kwargs)
    this_run().count_operation()
    if name == "shuffle" and isinstance(args[0], View) and len(args) == 1 and not kwargs:
        order = _drawn(stream, "permutation", [len(args[0])], {})
        return args[0].write((...,), plain(args[0].indexed((plain(order),))))
    given = plain(given) if name in _COUNTS else concrete(given)
    traced = [x for x in leaves(given) if isinstance(x, Array)]
    bits = [x.view(f"u{x.dtype.itemsize}") for x in traced]  # since a count has no derivative
    dtypes = [x.dtype for x in traced]
    scratch, lock = copy.deepcopy(stream.generator), threading.Lock()

    def draw(*values: np.ndarray) -> Any:
        following = iter(values)
        args, kwargs = mapped(lambda x: next(following)[()] if isinstance(x, Array) else x, given)
        return getattr(scratch, name)(*args, **kwargs)

    def step(words: np.ndarray, *values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with lock:
            _restore(scratch, np.asarray(words))
            numbers = (np.asarray(x).view(t) for x, t in zip(values, dtypes, strict=True))
            return np.asarray(draw(*numbers), like.dtype), _words(scratch)

    is_writing = name == "shuffle" or "out" in kwargs
    example = None if is_writing else draw(*(np.ones(x.shape, x.dtype) for x in traced))
    if (like := np.asarray(example)).dtype.kind not in "biuf":
        raise refusal(f"in compiled code, {name} must return numbers. Draw indices instead.")
    words = stream.traceable(stream.value)
    types = tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in (like, words))
    result, stream.value = pure_callback(step, types, words, *bits, vmap_method="sequential")
    return fresh(staging.with_weak(result, type(example) in (int, float, bool)))


def _scaled(stream: _Stream, name: str, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip((*_SCALED[name], "size"), args, strict=False)) | kwargs
    shift = given.get(_SCALED[name][0], 0.0) if _SCALED[name][1:] else 0.0
    scale = given.get(_SCALED[name][-1], 1.0)
    if (size := given.get("size")) is None:
        size = call_numpy(np.shape, [binary("add", shift, scale)], {}) or None
    standard = _drawn(stream, "normal" if name == "lognormal" else name, [], {"size": size})
    scale = binary("sub", scale, shift) if name == "uniform" else scale
    result = binary("add", shift, binary("mul", scale, standard))
    return call_numpy(np.exp, [result], {}) if name == "lognormal" else result
