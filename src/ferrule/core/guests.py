"""Another framework's tensors, met inside a function that a bridge to that framework is tracing.

They become constants. The bridge reads them, since only it knows which would lose a gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

guest_types: ContextVar[tuple[type, ...]] = ContextVar("guest_types", default=())
_reader: ContextVar[Callable[[Any], np.ndarray]] = ContextVar("guest_reader")


@contextlib.contextmanager
def admitting(types: tuple[type, ...], read: Callable[[Any], np.ndarray]) -> Iterator[None]:
    tokens = guest_types.set(types), _reader.set(read)
    try:
        yield
    finally:
        guest_types.reset(tokens[0])
        _reader.reset(tokens[1])


def is_guest(value: object) -> bool:
    return isinstance(value, guest_types.get())


def guest_values(tensor: object) -> np.ndarray:
    return _reader.get()(tensor)
