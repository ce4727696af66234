"""What all kernels of machine code share: their options, and the call that follows from those.

Ferrule's own order of arguments is a pointer for each operand, result and scratch array, then each
named size as an `int64_t`, then the parameters by value.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from ferrule import Array, ShapedArray
from ferrule.errors import located
from ferrule.extend import Dim, Dtypes, Operands, Params, Signature, Size, native
from ferrule.foreign.differences import DifferencedKernel
from ferrule.foreign.dtypes import Symbols, symbols_by_dtypes
from ferrule.foreign.parameters import by_value, parse_parameters, provided_it_fits
from ferrule.foreign.prototypes import Passed
from ferrule.typing import DTypeLike

SIZE = np.dtype(np.int64)


class Call(TypedDict):
    """What `native.call` and `native.call_cuda` both take."""

    operands: Operands
    results: list[ShapedArray]
    arguments: list[native.Argument]
    batch: tuple[Size, ...]
    scratch: list[ShapedArray]
    aliases: Mapping[int, int]
    zeroed: bool
    copied: Sequence[int]


class KernelError(RuntimeError):
    """A foreign kernel returned a `status` other than 0."""

    __module__ = "ferrule"
    status: int


class MachineKernel(DifferencedKernel):
    """A function of pointers, sizes and parameters, for the hardware `platform`."""

    signature: Signature
    platform: str

    def __init__(
        self,
        symbol: Symbols,
        signature: str,
        dtype: DTypeLike | None,
        params: Mapping[str, DTypeLike] | None,
        scratch: str,
        aliases: Mapping[int, int] | None,
        zeroed: bool,
        parallel: bool,
        effect: bool,
    ) -> None:
        parsed = Signature(signature, scratch or "")
        self.symbols = symbols_by_dtypes(symbol, dtype, parsed)
        super().__init__("/".join(self.symbols.values()), parsed, self.symbols, effect=effect)
        self._params = parse_parameters(params)
        if repeated := set(self._params) & set(parsed.names):
            raise ValueError(
                located(
                    f"{min(repeated)} is both a size in {signature} and a parameter. "
                    "Leave it out of params: every size is passed already."
                )
            )
        self._aliases = _checked_aliases(aliases or {}, parsed, self.dtypes)
        self._parallel = bool(parallel) and not effect
        self._zeroed = bool(zeroed)
        # What a prototype may change: the dtypes of scratch, and the operands that are copied.
        self._scratch = {x: [_widest(x)] * len(parsed.scratch) for x in self.symbols}
        self._copied: dict[Dtypes, list[int]] = {x: [] for x in self.symbols}
        self.def_lowering(self._lower, platform=self.platform)

    def passed(self, dtypes: Dtypes) -> list[Passed]:
        """The arguments of a call, in Ferrule's own order."""
        signature = self.signature
        passed = [
            Passed(role, f"{role}{n}", dtype, shape=shape)  # type: ignore[arg-type]
            for role, types, shapes in (
                ("operand", dtypes.operands, signature.operands),
                ("result", dtypes.results, signature.results),
                ("scratch", self._scratch[dtypes], signature.scratch),
            )
            for n, (dtype, shape) in enumerate(zip(types, shapes, strict=True))
        ]
        passed += [Passed("size", name, SIZE) for name in signature.names]
        passed += [Passed("value", name, dtype) for name, dtype in self._params.items()]
        return [x._replace(position=n) for n, x in enumerate(passed)]

    def adopt(
        self, dtypes: Dtypes, passed: Sequence[Passed], sizes: Sequence[int], written: Sequence[int]
    ) -> None:
        """Give the function the memory that it expects.

        Its arguments are declared with numbers of these `sizes`, and it may change those `written`.
        """
        scratch = self._scratch[dtypes]
        for x, size in zip(passed, sizes, strict=True):
            n = x.position - len(dtypes.operands + dtypes.results)
            if x.role == "scratch" and size > scratch[n].itemsize:
                scratch[n] = np.dtype(np.float64 if size <= 8 else np.complex128)
        changed = {passed[n].position for n in written if passed[n].role == "operand"}
        self._copied[dtypes] = sorted(changed - set(self._aliases.values()))

    def check_call(self, operands: list[Array], params: Params) -> list[Array]:
        self._by_value(params)
        for name, dtype in self._params.items():
            if operands and dtype is not None and isinstance(params[name], Dim):
                operands[0] = provided_it_fits(operands[0], self.name, name, dtype, params[name])
        return operands

    def _by_value(self, params: Params) -> list[native.Argument]:
        expected = [*self.signature.keywords, *self._params]
        if set(params) != set(expected):
            raise TypeError(
                located(
                    f"{self.name} takes the keywords ({', '.join(expected)}), but was given "
                    f"({', '.join(params)}). Pass each one that params= declares, and no other."
                )
            )
        return [
            by_value(self.name, name, dtype, params[name]) for name, dtype in self._params.items()
        ]

    def _lower(self, /, *operands: Array, **params: object) -> Array | list[Array]:
        dtypes = self.dtypes_of(operands)
        match = self.signature.match(self.name, [x.shape for x in operands], params)
        call = Call(
            operands=operands,
            results=list(map(ShapedArray, match.results, dtypes.results)),
            arguments=[*((SIZE, size) for size in match.sizes.values()), *self._by_value(params)],
            batch=match.batch,
            scratch=list(map(ShapedArray, match.scratch, self._scratch[dtypes])),
            aliases=self._aliases,
            zeroed=self._zeroed,
            copied=self._copied[dtypes],
        )
        results = self._call(dtypes, match.sizes, call)
        return results if self.multiple_results else results[0]

    def _call(self, dtypes: Dtypes, sizes: Mapping[str, Size], call: Call) -> list[Array]:
        raise NotImplementedError


def _checked_aliases(
    aliases: Mapping[int, int], signature: Signature, choices: Sequence[Dtypes]
) -> dict[int, int]:
    def fits(result: int, operand: int) -> bool:
        return (
            result in range(len(signature.results))
            and operand in range(len(signature.operands))
            and signature.results[result] == signature.operands[operand]
            and all(dtypes.results[result] == dtypes.operands[operand] for dtypes in choices)
        )

    if (
        not isinstance(aliases, Mapping)
        or not all(fits(*pair) for pair in aliases.items())
        or len(set(aliases.values())) != len(aliases)
    ):
        raise ValueError(
            located(
                f"aliases={aliases!r} does not fit {signature}. Map the number of a result to "
                "that of an operand with the same core shape and dtype, and use each operand once."
            )
        )
    return dict(aliases)


def _widest(dtypes: Dtypes) -> np.dtype[Any]:
    """The dtype of scratch arrays, in which a value of any of the kernel's own types has room."""
    every = (*dtypes.results, *dtypes.operands, *[SIZE] * (not any(dtypes)))
    return max(every, key=lambda dtype: (dtype.itemsize, dtype.kind in "fc"))
