"""`jit(f, backend="xla")`. Importing this needs XLA, so it is imported on first use."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule.arguments import function_name
from ferrule.backends.xla import runtime
from ferrule.backends.xla.arrays import DeviceArray, buffer_of
from ferrule.backends.xla.custom_calls import inside_a_call
from ferrule.backends.xla.emit import stablehlo_text
from ferrule.backends.xla.executable import Executable, device_for
from ferrule.backends.xla.runtime import Device
from ferrule.control import jit_disabled
from ferrule.control.progress import Bar
from ferrule.core import hooks
from ferrule.core.array import Array, HostArray, is_weak
from ferrule.core.nesting import this_thread
from ferrule.core.program import Program
from ferrule.core.trace import EAGER, active_trace, calls_run_at_once, escaped
from ferrule.core.updates import note_uses, unused_updates
from ferrule.jitting.function import Jitted, trace_settings
from ferrule.jitting.keys import structure_key
from ferrule.ragged.results import OutTree
from ferrule.transforms.sized import MOST_REMEMBERED_SIZES, Sizes, for_every_size, for_sizes
from ferrule.tree_util import tree_flatten

_Ready: TypeAlias = tuple[Callable[[], bool], Executable, OutTree | None]


class XlaJitted(Jitted):
    backend = "xla"

    def __init__(
        self,
        function: Callable[..., object],
        static: frozenset[int | str],
        shapes: object,
        bar: Bar | None = None,
    ) -> None:
        super().__init__(function, static, shapes, bar)
        self._on_device: dict[Hashable, _Ready] = {}  # in place of `_ready`

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if jit_disabled.get() or active_trace.get() is not EAGER or inside_a_call():
            return self._call_through_trace(args, kwargs)
        # This runs on every call, so it does as little as it can; flat arguments do least.
        tree: Hashable = None
        leaves: Sequence[Any] = args
        if kwargs or self._static:
            leaves, static = self._split(args, kwargs)
            tree = len(args), *kwargs, self._static_keys.of(static)
        if (signature := _signature(leaves)) is None:
            leaves, in_tree = tree_flatten(leaves)
            if (signature := _signature(leaves)) is None:
                leaves = self._flatten(args, kwargs)[0].arrays()
                if (signature := _signature(leaves)) is None:
                    return self._call_through_trace(args, kwargs)
            tree = tree, structure_key(in_tree)
        if unused_updates:
            note_uses(leaves)
        key = (tree, trace_settings(), *signature)
        if (ready := self._on_device.get(key)) is None or not ready[0]():
            ready = self._prepare(key, args, kwargs)
        _, executable, out_tree = ready
        device = executable.device
        results = executable([buffer_of(x, device) for x in leaves])
        if out_tree is None:
            return results[0]
        _ = this_thread.exit_guard  # as in `tree_unflatten`
        return out_tree.unflatten(results)

    def _call_through_trace(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        if jit_disabled.get():
            return self._function(*args, **kwargs)
        flat, static = self._flatten(args, kwargs)
        arrays = flat.arrays()
        types, weak = [x.type for x in arrays], [x.weak for x in arrays]
        traced, sizes = self._trace(flat, static, types, weak, calls_run_at_once())
        return self._bind(traced, sizes, arrays, flat.name)

    def _prepare(
        self, key: Hashable, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> _Ready:
        flat, static = self._flatten(args, kwargs)
        arrays = flat.arrays()
        types, weak = [x.type for x in arrays], [x.weak for x in arrays]
        traced, sizes = self._trace(flat, static, types, weak, symbolic=True)
        for capture in traced.captures:
            raise escaped(capture)  # type: ignore[arg-type]
        with traced.compilation.timed():
            executable = _executable_of(traced.program, device_for(arrays), sizes, flat.name)
        traced.compilation.log()
        ready = (
            traced.guards.hold,
            executable,
            None if traced.out_tree.is_leaf() else traced.out_tree,
        )
        self._remember(self._on_device, key, ready)
        return ready

    def _compile(self, program: Program, sizes: Sizes) -> None:
        _executable_of(program, runtime.default_device(), sizes, function_name(self._function))

    def _text(self, program: Program, sizes: Sizes, platform: str | None) -> str:
        name = function_name(self._function)
        return stablehlo_text(for_sizes(program, sizes), platform or runtime.platform(), name)


def _signature(leaves: Sequence[Any]) -> list[Hashable] | None:
    """What decides which executable takes these leaves; None if any is of an unusual kind."""
    signature: list[Hashable] = []
    for leaf in leaves:
        kind = type(leaf)
        if kind is DeviceArray:
            signature += leaf.type.shape, leaf.type.dtype, leaf.weak, id(leaf.place)
        elif kind is HostArray:
            signature += leaf.type.shape, leaf.type.dtype, leaf.weak, None
        elif kind is np.ndarray and leaf.dtype.isnative:
            signature += leaf.shape, leaf.dtype, False, None
        elif isinstance(leaf, (int, float, complex, np.number, np.bool_)):
            signature += (), np.asarray(leaf).dtype, is_weak(leaf), None
        else:
            return None
    return signature


def _executable_of(program: Program, device: Device, sizes: Sizes, name: str) -> Executable:
    known = program.derived.setdefault("xla executables", {})
    if (executable := known.get((device, sizes))) is None:
        if len(known) >= MOST_REMEMBERED_SIZES:
            known.clear()
        executable = known[device, sizes] = Executable(for_sizes(program, sizes), device, name)
    return executable


def _run_on_xla(program: Program, operands: Sequence[Array]) -> list[Array]:
    if inside_a_call():  # The device is busy with the caller, and would never get to this.
        return hooks.program_runners["cpu"](program, operands)
    device = device_for(operands)
    executable = for_every_size(
        lambda own, sizes: _executable_of(own, device, sizes, "program"), program
    )
    return executable([buffer_of(x, executable.device) for x in operands])


hooks.program_runners["xla"] = _run_on_xla
