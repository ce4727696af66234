"""Making `fork` wait for another thread that is loading a part of Ferrule, or a library for it.

Python leaves a half-loaded module locked in the child, which would wait for it for ever. Most of
Ferrule is loaded on first use, so that is likely just when a program starts threads and processes.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_SECONDS = 30  # in case the import itself waits for the thread that forks


def _is_loading(frame: FrameType | None) -> bool:
    """Whether this stack is in an import that our code began, or in one of our modules."""
    importing = ours = False
    while frame is not None:
        file = frame.f_code.co_filename
        importing |= file.startswith("<frozen importlib")
        if file.startswith(_PACKAGE):
            ours |= importing or frame.f_code.co_name == "<module>"
        frame = frame.f_back
    return ours


def wait_for_imports() -> None:
    own, deadline = threading.get_ident(), time.monotonic() + _MOST_SECONDS
    while time.monotonic() < deadline and any(
        _is_loading(frame) for thread, frame in sys._current_frames().items() if thread != own
    ):
        time.sleep(0.002)
