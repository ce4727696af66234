"""Having Python report what the user's frames do, to the innermost listener of their thread.

Python 3.11 does so through `sys.settrace`. Later versions use `sys.monitoring`, since their
`settrace` crashes or loses instructions when another thread runs the same code.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Protocol, TypeAlias

from ferrule.core.source import is_ferrules
from ferrule.jitting.hints import Hints
from ferrule.system import PACKAGE_FOLDER
from ferrule.system.loading import hold_across_forks


class Listener(Protocol):
    def enter(self, frame: FrameType) -> None: ...

    def step(self, frame: FrameType) -> bool:
        """Before each instruction. Gives whether it has looked at the frame's variables."""

    def leave(self, frame: FrameType) -> None: ...


listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


def _is_users(frame: FrameType) -> bool:
    return Hints().is_users(frame.f_code.co_filename) and not is_ferrules(frame)


if sys.version_info >= (3, 12):
    _monitoring, _EVENTS = sys.monitoring, sys.monitoring.events
    _TOOL = 4  # Python sets no use aside for this number
    _active: set[Listener] = set()
    _watched: dict[int, CodeType] = {}
    _lock = threading.RLock()
    hold_across_forks(_lock)

    def start(listener: Listener) -> None:
        with _lock:
            if not _active:
                if _monitoring.get_tool(_TOOL) is not None:
                    return
                _monitoring.use_tool_id(_TOOL, "ferrule")
                for event, callback in _CALLBACKS.items():
                    _monitoring.register_callback(_TOOL, event, callback)
                everywhere = _EVENTS.PY_START | _EVENTS.PY_RESUME | _EVENTS.PY_UNWIND
                _monitoring.set_events(_TOOL, everywhere)
            _active.add(listener)

    def stop(listener: Listener) -> bool:
        """Whether it has heard everything since it started."""
        with _lock:
            if listener not in _active:
                return False
            _active.remove(listener)
            if not _active:
                _monitoring.set_events(_TOOL, 0)
                while _watched:
                    _monitoring.set_local_events(_TOOL, _watched.popitem()[1], 0)
                _monitoring.free_tool_id(_TOOL)
            return True

    def _listening() -> list[Listener]:
        return [listener for listener in listeners.get()[-1:] if listener in _active]

    def _on_start(code: CodeType, offset: int) -> object:
        if not _is_users(frame := sys._getframe(1)):
            return _monitoring.DISABLE
        for listener in _listening():
            if id(code) not in _watched:
                _watched[id(code)] = code
                local = _EVENTS.INSTRUCTION | _EVENTS.PY_RETURN | _EVENTS.PY_YIELD
                _monitoring.set_local_events(_TOOL, code, local)
            listener.enter(frame)
        return None

    def _on_instruction(code: CodeType, offset: int) -> None:
        for listener in _listening():
            listener.step(sys._getframe(1))

    def _on_end(code: CodeType, offset: int, value: object) -> None:
        for listener in _listening():
            listener.leave(sys._getframe(1))

    _CALLBACKS: dict[int, Callable[..., object]] = {
        **dict.fromkeys((_EVENTS.PY_START, _EVENTS.PY_RESUME), _on_start),
        **dict.fromkeys((_EVENTS.PY_RETURN, _EVENTS.PY_YIELD, _EVENTS.PY_UNWIND), _on_end),
        _EVENTS.INSTRUCTION: _on_instruction,
    }

else:
    _Hook: TypeAlias = "Callable[[FrameType, str, object], _Hook | None]"

    def start(listener: Listener) -> None:
        # Otherwise a debugger has the hook, or the outermost listener decides.
        if sys.gettrace() is None and listeners.get()[0] is listener:
            sys.settrace(_on_call)

    def stop(listener: Listener) -> bool:
        """Whether it has heard everything since it started."""
        is_ours = sys.gettrace() is _on_call
        if is_ours and listeners.get()[0] is listener:
            sys.settrace(None)
        return is_ours

    def _on_call(frame: FrameType, event: str, argument: object) -> _Hook | None:
        if frame.f_code.co_filename.startswith(PACKAGE_FOLDER) or not _is_users(frame):
            return None
        for listener in listeners.get()[-1:]:
            listener.enter(frame)
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return _on_event

    def _on_event(frame: FrameType, event: str, argument: object) -> _Hook | None:
        for listener in listeners.get()[-1:]:
            if event == "return":
                listener.leave(frame)
            elif event == "opcode" and listener.step(frame):
                # Python writes `f_locals` back to the frame when this returns. Refresh that copy,
                # or it would undo what other threads have assigned to shared cells meanwhile.
                _ = frame.f_locals
        return _on_event
