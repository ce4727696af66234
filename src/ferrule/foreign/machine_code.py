"""Kernels in C, C++ or any built library, which compiled programs call directly.

The function takes a pointer for each operand, result and scratch array, then each named size as
an `int64_t`, then the parameters by value. It returns an `int`, and any but 0 is an error.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import numpy as np

from ferrule import Array, Primitive, ShapedArray
from ferrule.errors import located
from ferrule.extend import Dim, Dtypes, Kernel, Operands, Params, Signature, Size, native
from ferrule.foreign.building import CPP, Build, C, build
from ferrule.foreign.declarations import prototype
from ferrule.foreign.dtypes import Symbols, symbols_by_dtypes
from ferrule.foreign.parameters import by_value, parse_parameters, provided_it_fits
from ferrule.foreign.prototypes import Declared, Passed, c_type, require_fit
from ferrule.typing import DTypeLike

Source: TypeAlias = str | os.PathLike[str]

# The status that stands for a C++ exception.
_THREW = -(2**31)
_SIZE = np.dtype(np.int64)


class Options(TypedDict, total=False):
    """What every kernel of machine code takes. `library` describes them."""

    dtype: DTypeLike | None
    params: Mapping[str, DTypeLike] | None
    scratch: str
    aliases: Mapping[int, int] | None
    zeroed: bool
    parallel: bool
    effect: bool


class _LibraryOptions(Options, total=False):
    platform: Literal["cpu", "cuda"] | None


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


def c(
    source: Source,
    symbol: Symbols,
    signature: str,
    *,
    flags: Sequence[str] = (),
    **options: Unpack[Options],
) -> Primitive:
    """A primitive that calls the function `symbol` in C `source`, which is text or a `Path`.

    The compiler is `CC`, run with `flags`. The other options are those of `library`. A prototype
    that does not fit the call raises `TypeError`.
    """
    kernel = _HostKernel(symbol, signature, **options)
    kernel.link_build(build(C, source, flags), "the C source", "It must not be static.")
    return kernel


def cpp(
    source: Source,
    symbol: Symbols,
    signature: str,
    *,
    flags: Sequence[str] = (),
    **options: Unpack[Options],
) -> Primitive:
    """As `c`, for an `extern "C"` function built with `CXX`. An exception raises `KernelError`."""
    kernel = _HostKernel(symbol, signature, **options)
    kernel.link_build(build(CPP, source, flags), "the C++ source", 'Declare it extern "C".')
    kernel.catch_exceptions()
    return kernel


def library(
    path: Source, symbol: Symbols, signature: str, **options: Unpack[_LibraryOptions]
) -> Primitive:
    """A primitive that calls the function `symbol` in the shared library at `path`.

    `symbol` may map each dtype to its own function. The options are:

    - `dtype`: of all operands and results, or of each, as in "int32,float64->float64".
    - `params`: the dtype of each static keyword of the call, or "pointer" for a `Handle`.
    - `scratch`: the shapes of work arrays, as in "(n),(2*n)".
    - `aliases`: `{result: operand}`, for a result that starts as a copy of an operand.
    - `zeroed`: whether the other results and the scratch start as zeros, as they do by default.
    - `parallel`: whether the items of a batch may run on several threads.
    - `effect`: whether every call must run, in order, even if its results are unused.
    - `platform`: with "cuda", the function is a launcher. It takes XLA's stream, the batch count,
      and then the usual arguments, as device pointers to the whole batch.
    """
    if (platform := options.pop("platform", "cpu")) not in ("cpu", "cuda", None):
        raise NotImplementedError(
            located(f'a library cannot be called on platform={platform!r}. Use "cpu" or "cuda".')
        )
    kernel = (_Launcher if platform == "cuda" else _HostKernel)(symbol, signature, **options)
    loaded = native.load_library(os.fspath(path))
    hint = 'Export it under that name: bind(c) in Fortran, extern "C" in C++, no_mangle in Rust.'
    kernel.link(loaded, f"the library {os.fspath(path)}", hint)
    return kernel


class MachineKernel(Kernel):
    """A function of pointers, sizes and parameters, for the hardware `platform`."""

    signature: Signature
    platform: str

    def __init__(
        self,
        symbol: Symbols,
        signature: str,
        *,
        dtype: DTypeLike | None = None,
        params: Mapping[str, DTypeLike] | None = None,
        scratch: str = "",
        aliases: Mapping[int, int] | None = None,
        zeroed: bool = True,
        parallel: bool = False,
        effect: bool = False,
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(
                located(
                    f"{next(iter(unknown))} is not an option of this kernel. Choose among dtype, "
                    "params, scratch, aliases, zeroed, parallel, effect and, for source, flags."
                )
            )
        parsed = Signature(signature, scratch or "")
        self._symbols = symbols_by_dtypes(symbol, dtype, parsed)
        super().__init__("/".join(self._symbols.values()), parsed, self._symbols, effect=effect)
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
        self._scratch = {x: [_widest(x)] * len(parsed.scratch) for x in self._symbols}
        self._copied: dict[Dtypes, list[int]] = {x: [] for x in self._symbols}
        self.def_lowering(self._lower, platform=self.platform)

    def _adopt(
        self, dtypes: Dtypes, declared: Sequence[Declared], text: str, written: Sequence[int]
    ) -> None:
        """Raise unless the function's prototype fits, and give it the memory that it expects."""
        on_device, scratch = self.platform == "cuda", self._scratch[dtypes]
        passed = [Passed("value", "batch", _SIZE)] * on_device
        passed += [Passed("operand", f"operand{n}", x) for n, x in enumerate(dtypes.operands)]
        passed += [Passed("result", f"result{n}", x) for n, x in enumerate(dtypes.results)]
        first_scratch = 1 + len(passed)
        passed += [Passed("scratch", f"scratch{n}", x) for n, x in enumerate(scratch)]
        values = dict.fromkeys(self.signature.names, _SIZE) | self._params
        passed += [Passed("value", name, dtype) for name, dtype in values.items()]
        require_fit(self._symbols[dtypes], str(self.signature), passed, declared, text, on_device)
        for n, found in enumerate(declared[first_scratch:][: len(scratch)]):
            if found.size > scratch[n].itemsize:
                scratch[n] = np.dtype(np.float64 if found.size <= 8 else np.complex128)
        self._copied[dtypes] = sorted(set(written) - set(self._aliases.values()))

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
            arguments=[*((_SIZE, size) for size in match.sizes.values()), *self._by_value(params)],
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


class _LinkedKernel(MachineKernel):
    """`library` is the loaded code, for functions that go with the kernel, such as a planner."""

    library: ctypes.CDLL
    _addresses: dict[Dtypes, int]

    def link(self, loaded: ctypes.CDLL, where: str, hint: str) -> None:
        self.library, self._addresses = loaded, {}
        for dtypes, symbol in self._symbols.items():
            if (address := native.address_of(loaded, symbol)) is None:
                raise LookupError(located(f"{where} has no symbol {symbol!r}. {hint}"))
            self._addresses[dtypes] = address

    def _function(self, dtypes: Dtypes, guard: int | None = None) -> native.NativeFunction:
        symbol = self._symbols[dtypes]
        error = functools.partial(_failure, symbol, guard is not None)
        return native.NativeFunction(symbol, guard or self._addresses[dtypes], error, self.library)


class _Launcher(_LinkedKernel):
    platform = "cuda"

    def _call(self, dtypes: Dtypes, sizes: Mapping[str, Size], call: Call) -> list[Array]:
        return native.call_cuda(self._function(dtypes), **call)


class _HostKernel(_LinkedKernel):
    platform = "cpu"
    _guard: int | None = None

    def link_build(self, built: Build, where: str, hint: str) -> None:
        self.link(built.library, where, hint)
        operands = len(self.signature.operands)
        for dtypes, symbol in self._symbols.items():
            if found := prototype(built.units, symbol, operands, self._num_arrays()):
                self._adopt(dtypes, found.types, found.text, found.written)

    def catch_exceptions(self) -> None:
        types = ["void*"] * self._num_arrays() + ["int64_t"] * len(self.signature.names)
        for dtype in self._params.values():
            # Anything narrower than an int arrives as an int.
            types += ["void*" if dtype is None else "int" if dtype.itemsize < 4 else c_type(dtype)]
        self._guard = _guard(tuple(types))

    def _num_arrays(self) -> int:
        return len(self.signature.operands + self.signature.results + self.signature.scratch)

    def _call(self, dtypes: Dtypes, sizes: Mapping[str, Size], call: Call) -> list[Array]:
        if self._guard is not None:
            call["arguments"].append(native.Pointer(self._addresses[dtypes]))
        return native.call(self._function(dtypes, self._guard), parallel=self._parallel, **call)


@functools.cache
def _guard(types: tuple[str, ...]) -> int | None:
    """C++ that makes the call and catches: an exception cannot unwind through compiled code."""
    declared = "".join(f"{type} a{n}, " for n, type in enumerate(types))
    passed = ", ".join(f"a{n}" for n in range(len(types)))
    source = (
        f'#include <stdint.h>\nextern "C" int guard({declared}int (*f)({", ".join(types)})) '
        f"{{ try {{ return f({passed}); }} catch (...) {{ return {_THREW}; }} }}"
    )
    return native.address_of(build(CPP, source, ()).library, "guard")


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
    every = (*dtypes.results, *dtypes.operands, *[_SIZE] * (not any(dtypes)))
    return max(every, key=lambda dtype: (dtype.itemsize, dtype.kind in "fc"))


def _failure(symbol: str, guarded: bool, status: int) -> KernelError:
    if guarded and status == _THREW:
        what = "threw a C++ exception. Catch it there, and return a status that tells you why"
    else:
        what = f"returned the status {status}. A kernel returns 0 when it succeeds"
    error = KernelError(located(f"the kernel {symbol} {what}."))
    error.status = status
    return error
