"""Forward mode: the trace that applies each primitive's JVP rule."""

from __future__ import annotations

from ferrule.core.array import Array
from ferrule.core.flags import present
from ferrule.core.primitive import Builtin, Operands, Params, Primitive
from ferrule.core.program import effects_of
from ferrule.core.source import located
from ferrule.core.trace import PythonCall, active_trace
from ferrule.core.types import is_inexact
from ferrule.transforms.custom.primitive_rules import users_jvp
from ferrule.transforms.higher_order import HigherOrder, OpenCall
from ferrule.transforms.messages import communicates, is_message
from ferrule.transforms.squares import Squares, concerns_squares
from ferrule.transforms.tangents import JVPTracer, TangentTrace, real_zeros


class JVPTrace(TangentTrace):
    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        primals, tangents = self.unpack(operands)
        token = active_trace.set(self.parent)
        try:
            if primitive.effect and is_message(primitive):
                tangents = self.anchored(primals, tangents)
                if not any(present(tangents)):
                    return _integral(primitive, self.parent.process(primitive, primals, params))
            elif not any(present(tangents)) and not communicates(effects_of(primitive, params)):
                return self.parent.process(primitive, primals, params)
            if isinstance(primitive, HigherOrder):
                return self.pack(*primitive.jvp(self, primals, tangents, params))
            if not isinstance(primitive, Builtin):
                return self.pack(*users_jvp(self, primitive, primals, tangents, params))
            if not primitive.symbolic_zeros:
                tangents = real_zeros(tangents, primals)
            if primitive.multiple_results:
                return self.pack(*primitive.rules["jvp"](primals, tangents, **params))
            squares = Squares(self) if concerns_squares(primitive, operands) else None
            smooth = squares.jvp(primitive, operands, params) if squares else None
            out, tangent = smooth or primitive.rules["jvp"](primals, tangents, **params)
            if tangent is None:
                return [out]
            result = JVPTracer(self, out, tangent)
            if squares:
                result.derivation = squares.derivation(primitive, operands, params, bool(smooth))
            return [result]
        finally:
            active_trace.reset(token)

    def process_call(self, call: PythonCall, operands: Operands) -> list[Array]:
        assert isinstance(call, OpenCall)
        return call.jvp(self, operands)


def _integral(message: Primitive, results: list[Array]) -> list[Array]:
    if any(is_inexact(result.dtype) for result in results):
        raise TypeError(
            located(
                f"{message.name} is a linear effect with a floating result, so it needs a "
                "floating operand to carry its derivative. Pass an array like the result."
            )
        )
    return results
