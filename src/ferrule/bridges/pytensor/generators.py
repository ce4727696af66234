"""NumPy's random generators as arrays, so that a program can carry one like any other value."""

from __future__ import annotations

import pickle

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import RandomType

# A pickled state varies in length with the integers in it, by well under this many bytes.
_SLACK = 128


def is_generator(variable: Variable) -> bool:
    return isinstance(variable.type, RandomType)


def pack(generator: np.random.Generator, length: int | None = None) -> np.ndarray:
    """The state of any kind of generator, as bytes."""
    bits = generator.bit_generator
    state = pickle.dumps((type(bits), bits.state))
    length = length or (len(state) // _SLACK + 2) * _SLACK
    return np.frombuffer(state.ljust(length, b"\0"), np.uint8)


def unpack(packed: np.ndarray, reused: np.random.Generator | None = None) -> np.random.Generator:
    """A generator in the state that `pack` saved: `reused` itself, if that is of the right kind."""
    content = packed.tobytes()
    kind, state = pickle.loads(content)
    if reused is None or type(reused.bit_generator) is not kind:
        # The seed decides only what it spawns, which should follow from the state too.
        reused = np.random.Generator(kind(np.frombuffer(content, np.uint32)))
    reused.bit_generator.state = state
    return reused
