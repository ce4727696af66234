"""Writing equations as `stablehlo.custom_call`, and owning what those calls will need."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ferrule.backends.xla.custom_calls import driver, handlers, native_bodies
from ferrule.backends.xla.custom_calls.failures import Site
from ferrule.backends.xla.custom_calls.native_bodies import Body
from ferrule.backends.xla.custom_calls.python_body import PythonCall
from ferrule.backends.xla.custom_calls.runs import Runs
from ferrule.backends.xla.syntax import TOKEN, alias, integers, layout, quoted, tensor_type
from ferrule.core.primitive import Builtin, Params, Primitive, no_way_to_run
from ferrule.core.source import Source, at_source, current_source, located
from ferrule.core.types import ShapedArray
from ferrule.primitives.cuda import CudaKernel, cuda_call_p, cuda_effect_p
from ferrule.primitives.native import Pointer, native_call_p, native_effect_p

_NATIVE, _CUDA = (native_call_p, native_effect_p), (cuda_call_p, cuda_effect_p)
# A launch may come after its module is dropped, so the word that holds its kernel is never freed.
_filled_cells: list[ctypes.c_void_p] = []


def takes_token(primitive: Primitive, params: Params) -> bool:
    """Whether the call must keep its place in program order.

    XLA runs independent calls on several threads at once, and users' code on the host need not be
    safe for that. A stream runs one kernel at a time.
    """
    if primitive is native_call_p:
        return not params["function"].harmless
    return bool(primitive.effect) or not (
        primitive is cuda_call_p or isinstance(primitive, Builtin)
    )


def takes_run_number(primitive: Primitive) -> bool:
    """Whether the call is to Python, and so has the run's number before its own operands."""
    return primitive not in _NATIVE + _CUDA


class _Call(NamedTuple):
    target: str
    body: Body
    describe: Callable[[int], BaseException]
    aliases: Sequence[tuple[int, int]] = ()


class CustomCalls:
    """Those of one module, whose text holds their addresses. It must outlive the executable."""

    def __init__(self, platform: str) -> None:
        self.platform = platform
        self._runs = Runs()
        self._held: list[object] = []
        # Each with the cell for its `CUkernel`, which the text can name before there is a driver.
        self._kernels: list[tuple[CudaKernel, ctypes.c_void_p, Source]] = []
        self.needs_the_host = self._has_run = False

    def __bool__(self) -> bool:
        return bool(self._held)

    def write(
        self,
        primitive: Primitive,
        params: Params,
        operands: Sequence[str],
        operand_types: Sequence[ShapedArray],
        result_types: Sequence[ShapedArray],
        token: str | None,
    ) -> tuple[str, int]:
        """The operation, and how many results it has: the equation's, scratch, and a token."""
        name = params["function"].name if primitive in _NATIVE + _CUDA else primitive.name
        if primitive in _CUDA:
            call = self._on_stream(operand_types, result_types, **params)
        elif self.platform not in handlers.TARGETS or "impl" not in primitive.rules:
            raise no_way_to_run(name, self.platform, primitive.lowerings)
        elif primitive in _NATIVE:
            call = self._native(operand_types, result_types, **params)
        else:
            python = PythonCall(primitive, params, operand_types[1:], result_types, self._runs)
            call = _Call(handlers.host_target(self.platform), python.body, python.error)
        site = Site(call.describe, self._runs.keep)
        self._held.append((site, params))
        self.needs_the_host |= bool(primitive.effect) or call.target != handlers.ON_STREAM

        tokens = [None] * (token is not None)
        inputs, outputs = [*operand_types, *tokens], [*result_types, *call.body.scratch, *tokens]
        words = integers([call.body.address, site.number, *call.body.words])
        aliases = [alias(*pair, len(outputs)) for pair in call.aliases]
        attributes = [
            "api_version = 4 : i32",
            f"backend_config = {{name = {quoted(name)}, words = {words}}}",
            f"has_side_effect = {'true' if primitive.effect else 'false'}",
            f"operand_layouts = [{', '.join(map(_row_major, inputs))}]",
            f"result_layouts = [{', '.join(map(_row_major, outputs))}]",
            f"output_operand_aliases = [{', '.join(aliases)}]",
        ]
        arguments = ", ".join(operands if token is None else [*operands, token])
        types = " -> ".join(f"({', '.join(map(_type, side))})" for side in (inputs, outputs))
        text = f"stablehlo.custom_call @{call.target}({arguments}) {{{', '.join(attributes)}}}"
        return f"{text} : {types}", len(outputs)

    def prepare(self, device_ordinal: int) -> None:
        """Register the handlers, and compile and load the CUDA kernels for that device."""
        handlers.register(self.platform)
        for kernel, cell, source in self._kernels:
            with at_source(source):
                loaded = driver.current()
                code = kernel.code(loaded.architecture(device_ordinal))
                cell.value = loaded.kernel(*code)
            _filled_cells.append(cell)

    def run(self, execute: Callable[[int], Sequence[Any]]) -> Sequence[Any]:
        """The outputs of `execute(run_number)`. An exception in a call is raised here as itself.

        That takes waiting for the outputs. A module that only launches CUDA kernels is waited for
        once, to see that the driver accepts them, and after that a call returns at once.
        """
        if self._has_run and not self.needs_the_host:
            return execute(0)
        outputs = self._runs.wait_for(execute, self)
        self._has_run = True
        return outputs

    def _native(
        self,
        operands: Sequence[ShapedArray],
        outputs: Sequence[ShapedArray],
        *,
        function: Any,
        results: Any,
        **call: Any,
    ) -> _Call:
        body = native_bodies.on_each_item(
            function.address, arrays=[*operands, *outputs], num_operands=len(operands), **call
        )
        return _Call(handlers.host_target(self.platform), body, function.error, call["aliases"])

    def _on_stream(
        self,
        operands: Sequence[ShapedArray],
        outputs: Sequence[ShapedArray],
        *,
        function: Any,
        batch: tuple[int, ...],
        sizes: Sequence[tuple[str, int]],
        results: Any,
        values: Sequence[Any],
        aliases: Sequence[tuple[int, int]],
        passed: range,
        written: Sequence[int],
    ) -> _Call:
        if self.platform != "cuda":
            raise no_way_to_run(function.name, self.platform, ["cuda"])
        count, is_kernel = math.prod(batch), isinstance(function, CudaKernel)
        # A launcher may fail at any call, and what a pointer refers to lives only as long as this.
        self.needs_the_host |= not is_kernel or any(isinstance(x, Pointer) for x in values)
        describe = functools.partial(_launch_error, function.name) if is_kernel else function.error
        if count == 0:
            body = native_bodies.doing_nothing()
        elif not is_kernel:
            body = native_bodies.through_launcher(function.address, count, passed, values)
        elif 0 in (shape := function.shape(count, dict(sizes)))[:6]:
            if any(outputs[n].size for n in written):
                raise ValueError(
                    located(
                        f"the launch rule of {function.name} gave the grid {shape[:3]} and the "
                        f"block {shape[3:6]}, so no thread would write the results. Round up."
                    )
                )
            body = native_bodies.doing_nothing()
        else:
            self._kernels.append((function, cell := ctypes.c_void_p(), current_source()))
            address = ctypes.addressof(cell)
            body = native_bodies.launching(address, shape, count, passed, values)
        return _Call(handlers.ON_STREAM, body, describe, aliases)


def _launch_error(name: str, status: int) -> BaseException:
    return driver.current().error(status, f"the launch of {name}")


def _type(type: ShapedArray | None) -> str:
    return TOKEN if type is None else tensor_type(type)


def _row_major(type: ShapedArray | None) -> str:
    return layout(reversed(range(0 if type is None else type.ndim)))
