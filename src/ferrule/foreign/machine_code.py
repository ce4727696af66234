"""Kernels in C, C++ or any built library, which compiled programs call directly.

The function takes a pointer for each operand, result and scratch array, then each named size as
an `int64_t`, then the parameters by value. It returns an `int`, and any but 0 is an error.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.primitive import Operands, Params, Primitive, bind_all, lowering_an_effect
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray, is_inexact
from ferrule.foreign.building import CPP, Build, C, build
from ferrule.foreign.declarations import prototype
from ferrule.foreign.entry import with_prepared_memory
from ferrule.foreign.kernel import Kernel, cast_safely
from ferrule.foreign.loading import StaleLibraryError, load_file, system_library
from ferrule.foreign.parameters import by_value, parse_parameters, provided_it_fits
from ferrule.foreign.prototypes import Declared, Passed, c_type, require_fit
from ferrule.foreign.signatures import Dtypes, Signature, parse_dtypes, sized
from ferrule.numpy.conversion import Operand
from ferrule.primitives.cuda import cuda_call_p, cuda_effect_p
from ferrule.primitives.native import NativeFunction, Pointer

Source: TypeAlias = str | os.PathLike[str]
Symbols: TypeAlias = str | Mapping[Any, str]
NamedSizes: TypeAlias = tuple[tuple[str, Size], ...]

# The status that stands for a C++ exception.
_THREW = -(2**31)
_INT = np.dtype(np.int32)


class KernelError(RuntimeError):
    """A foreign kernel returned a `status` other than 0."""

    __module__ = "ferrule"
    status: int


def c(
    source: Source, symbol: Symbols, signature: str, *, flags: Sequence[str] = (), **options: Any
) -> Primitive:
    """A primitive that calls the function `symbol` in C `source`, which is text or a `Path`.

    The compiler is `CC`, run with `flags`. The other options are those of `library`. A prototype
    that does not fit the call raises `TypeError`.
    """
    kernel = _HostKernel(symbol, signature, **options)
    kernel.link_build(build(C, source, flags), "the C source", "It must not be static.")
    return kernel


def cpp(
    source: Source, symbol: Symbols, signature: str, *, flags: Sequence[str] = (), **options: Any
) -> Primitive:
    """As `c`, for an `extern "C"` function built with `CXX`. An exception raises `KernelError`."""
    kernel = _HostKernel(symbol, signature, **options)
    kernel.link_build(build(CPP, source, flags), "the C++ source", 'Declare it extern "C".')
    kernel.catch_exceptions()
    return kernel


def library(path: Source, symbol: Symbols, signature: str, **options: Any) -> Primitive:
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
    # The loader looks for a bare name only among the system's libraries.
    name = os.path.abspath(path) if os.path.isfile(path) else os.fspath(path)
    try:
        loaded = load_file(name)
    except StaleLibraryError as error:
        raise OSError(located(f"the library {name} cannot be loaded: {error}")) from None
    except OSError as error:
        kind = OSError if os.path.isfile(path) else FileNotFoundError
        raise kind(
            located(
                f"the library {name} cannot be loaded: {str(error).removeprefix(name + ': ')}. "
                "Give the path of a shared library built for this machine."
            )
        ) from None
    hint = 'Export it under that name: bind(c) in Fortran, extern "C" in C++, no_mangle in Rust.'
    kernel.link(loaded, f"the library {name}", hint)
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
        dtype: Any = None,
        params: Mapping[str, Any] | None = None,
        scratch: str = "",
        aliases: Mapping[int, int] | None = None,
        zeroed: bool = True,
        parallel: bool = False,
        effect: bool = False,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise TypeError(
                located(
                    f"{next(iter(unknown))} is not an option of this kernel. Choose among dtype, "
                    "params, scratch, aliases, zeroed, parallel, effect and, for source, flags."
                )
            )
        parsed = Signature(signature, scratch or "")
        self._symbols = _by_dtypes(symbol, dtype, parsed)
        super().__init__("/".join(self._symbols.values()), parsed, effect)
        self._params = parse_parameters(params)
        if repeated := set(self._params) & set(parsed.names):
            raise ValueError(
                located(
                    f"{min(repeated)} is both a size in {signature} and a parameter. "
                    "Leave it out of params: every size is passed already."
                )
            )
        self._aliases = _checked_aliases(aliases or {}, parsed, list(self._symbols))
        self._parallel = bool(parallel) and not effect
        self._zeroed = bool(zeroed)
        # What a prototype may change: the dtypes of scratch, and the operands that are copied.
        self._scratch = {x: [_widest(x)] * len(parsed.scratch) for x in self._symbols}
        self._copied: dict[Dtypes, list[int]] = {x: [] for x in self._symbols}
        self.def_abstract_eval(self._types)
        self.def_lowering(self._lower, platform=self.platform)

    def _adopt(
        self, dtypes: Dtypes, declared: Sequence[Declared], text: str, written: Sequence[int]
    ) -> None:
        """Raise unless the function's prototype fits, and give it the memory that it expects."""
        on_device, scratch = self.platform == "cuda", self._scratch[dtypes]
        passed = [Passed("value", "batch", INDEX)] * on_device
        passed += [Passed("operand", f"operand{n}", x) for n, x in enumerate(dtypes.operands)]
        passed += [Passed("result", f"result{n}", x) for n, x in enumerate(dtypes.results)]
        first_scratch = 1 + len(passed)
        passed += [Passed("scratch", f"scratch{n}", x) for n, x in enumerate(scratch)]
        values = dict.fromkeys(self.signature.names, INDEX) | self._params
        passed += [Passed("value", name, dtype) for name, dtype in values.items()]
        require_fit(self._symbols[dtypes], self.signature.text, passed, declared, text, on_device)
        for n, found in enumerate(declared[first_scratch:][: len(scratch)]):
            if found.size > scratch[n].itemsize:
                scratch[n] = np.dtype(np.float64 if found.size <= 8 else np.complex128)
        self._copied[dtypes] = sorted(set(written) - {operand for _, operand in self._aliases})

    def _zeroed_arrays(self) -> list[int]:
        """Their numbers among the results and then the scratch."""
        count = len(self.signature.results + self.signature.scratch) * self._zeroed
        return [n for n in range(count) if n not in dict(self._aliases)]

    def _cast(self, operands: Sequence[Operand]) -> list[Array]:
        return cast_safely(self.name, operands, list(self._symbols))

    def _prepare(self, operands: Sequence[Any], params: Params) -> list[Array]:
        arrays = super()._prepare(operands, params)
        self._values(params)
        for name, dtype in self._params.items() if arrays else ():
            arrays[0] = provided_it_fits(arrays[0], self.name, name, dtype, params[name])
        return arrays

    def _runs_natively(self) -> bool:
        return self.platform == "cpu" and "impl" not in self.rules

    def _dtypes(self, operands: Sequence[Array | ShapedArray]) -> Dtypes:
        found = tuple(x.dtype for x in operands)
        for dtypes in self._symbols:
            if dtypes.operands == found:
                return dtypes
        raise TypeError(located(f"{self.name} has no function for ({', '.join(map(str, found))})."))

    def _values(self, params: Params) -> list[Any]:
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

    def _types(self, /, *operands: ShapedArray, **params: Any) -> Any:
        batch, sizes = self.signature.match(self.name, [x.shape for x in operands], params)
        self._values(params)
        pairs = zip(self.signature.results, self._dtypes(operands).results, strict=True)
        types = [ShapedArray((*batch, *sized(core, sizes)), dtype) for core, dtype in pairs]
        return types if self.multiple_results else types[0]

    def _lower(self, /, *operands: Array, **params: Any) -> Any:
        signature, dtypes = self.signature, self._dtypes(operands)
        batch, sizes = signature.match(self.name, [x.shape for x in operands], params)
        results = zip(signature.results, dtypes.results, strict=True)
        scratch = zip(signature.scratch, self._scratch[dtypes], strict=True)
        return self._call(
            operands,
            dtypes,
            tuple((name, sizes[name]) for name in signature.names),
            batch=batch,
            results=tuple(ShapedArray(sized(core, sizes), dtype) for core, dtype in results),
            scratch=tuple(ShapedArray(sized(core, sizes), dtype) for core, dtype in scratch),
            values=(*((INDEX, sizes[name]) for name in signature.names), *self._values(params)),
            aliases=self._aliases,
        )

    def _call(self, operands: Operands, dtypes: Dtypes, sizes: NamedSizes, **call: Any) -> Any:
        raise NotImplementedError

    def _call_on_stream(
        self,
        operands: Operands,
        dtypes: Dtypes,
        *,
        results: Sequence[ShapedArray],
        scratch: Sequence[ShapedArray],
        aliases: Sequence[tuple[int, int]],
        **call: Any,
    ) -> Any:
        """XLA prepares the memory: it is asked for results that start as zeros, or as copies."""
        batch, own, zeroed = call["batch"], [*results, *scratch], self._zeroed_arrays()
        zeros = [
            prims.zeros_like(ShapedArray((*batch, *own[n].shape), own[n].dtype)) for n in zeroed
        ]
        copied = self._copied[dtypes]
        copies = [ShapedArray(operands[n].shape[len(batch) :], operands[n].dtype) for n in copied]
        starts = [
            (n, len(zeros) + operand) for n, operand in (*aliases, *enumerate(copied, len(own)))
        ]
        call |= {
            "results": (*own, *copies),
            "aliases": (*zip(zeroed, range(len(zeros)), strict=True), *starts),
            "passed": range(len(zeros), len(zeros) + len(operands) + len(own)),
            "written": tuple(n for n in range(len(results)) if n not in dict(aliases)),
        }
        primitive = cuda_effect_p if lowering_an_effect.get() else cuda_call_p
        outputs = bind_all(primitive, [*zeros, *operands], call)
        return outputs[: len(results)] if self.multiple_results else outputs[0]


class _LinkedKernel(MachineKernel):
    """`library` is the loaded code, for functions that go with the kernel, such as a planner."""

    library: ctypes.CDLL
    _addresses: dict[Dtypes, int]

    def link(self, loaded: ctypes.CDLL, where: str, hint: str) -> None:
        self.library, self._addresses = loaded, {}
        is_system = os.path.basename(loaded._name).startswith(("libc.", "libm."))
        for dtypes, symbol in self._symbols.items():
            address = self._addresses[dtypes] = _address(loaded, symbol)
            # The loader also looks in what a library links to, where `gamma` or `index` may be.
            if not address or (address == _address(system_library(), symbol) and not is_system):
                raise LookupError(located(f"{where} has no symbol {symbol!r}. {hint}"))


class _Launcher(_LinkedKernel):
    platform = "cuda"

    def _call(self, operands: Operands, dtypes: Dtypes, sizes: NamedSizes, **call: Any) -> Any:
        symbol = self._symbols[dtypes]
        error = functools.partial(_failure, symbol, False)
        function = NativeFunction(symbol, self._addresses[dtypes], error, self.library)
        return self._call_on_stream(operands, dtypes, function=function, sizes=sizes, **call)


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
        types += ["void*" if x is None else c_type(_promoted(x)) for x in self._params.values()]
        self._guard = _guard(tuple(types))

    def _num_arrays(self) -> int:
        return len(self.signature.operands + self.signature.results + self.signature.scratch)

    def _call(self, operands: Operands, dtypes: Dtypes, sizes: NamedSizes, **call: Any) -> Any:
        symbol, address = self._symbols[dtypes], self._addresses[dtypes]
        values = tuple(
            x if isinstance(x, Pointer) else (_promoted(x[0]), x[1]) for x in call["values"]
        )
        if self._guard is not None:
            address, values = self._guard, (*values, Pointer(address))
        zeroed, copied = [len(operands) + n for n in self._zeroed_arrays()], self._copied[dtypes]
        if zeroed or copied:
            items = [ShapedArray(x.shape[len(call["batch"]) :], x.dtype) for x in operands]
            arrays = [*items, *call["results"], *call["scratch"]]
            address, values = with_prepared_memory(address, arrays, values, zeroed, copied)
            call["scratch"] += tuple(items[n] for n in copied)
        error = functools.partial(_failure, symbol, self._guard is not None)
        function = NativeFunction(symbol, address, error, self.library)
        call |= {"function": function, "values": values, "parallel": self._parallel}
        return self._call_natively(operands, **call)


@functools.cache
def _guard(types: tuple[str, ...]) -> int:
    """C++ that makes the call and catches: an exception cannot unwind through compiled code."""
    declared = "".join(f"{type} a{n}, " for n, type in enumerate(types))
    passed = ", ".join(f"a{n}" for n in range(len(types)))
    source = (
        f'#include <stdint.h>\nextern "C" int guard({declared}int (*f)({", ".join(types)})) '
        f"{{ try {{ return f({passed}); }} catch (...) {{ return {_THREW}; }} }}"
    )
    return _address(build(CPP, source, ()).library, "guard")


def _by_dtypes(symbol: Symbols, dtype: Any, signature: Signature) -> dict[Dtypes, str]:
    if isinstance(symbol, str):
        return {parse_dtypes("float64" if dtype is None else dtype, signature): symbol}
    if not (symbol and isinstance(symbol, Mapping)) or not all(
        isinstance(name, str) for name in symbol.values()
    ):
        raise TypeError(
            located(
                f"{symbol!r:.60} is not a symbol. Give the function's name, or one for each "
                'dtype, as in {"float32": "f32", "float64": "f64"}.'
            )
        )
    if dtype is not None:
        raise TypeError(
            located(
                "the keys of a dict of symbols are the dtypes, so dtype= has no meaning with one. "
                'Leave it out; a key may be as full as "int32,float32->float32".'
            )
        )
    return {parse_dtypes(key, signature): name for key, name in symbol.items()}


def _checked_aliases(
    aliases: Mapping[int, int], signature: Signature, choices: Sequence[Dtypes]
) -> tuple[tuple[int, int], ...]:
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
                f"aliases={aliases!r} does not fit {signature.text}. Map the number of a result to "
                "that of an operand with the same core shape and dtype, and use each operand once."
            )
        )
    return tuple(aliases.items())


def _widest(dtypes: Dtypes) -> np.dtype[Any]:
    """The dtype of scratch arrays, in which a value of any of the kernel's own types has room."""
    every = (*dtypes.results, *dtypes.operands, *[INDEX] * (not any(dtypes)))
    return max(every, key=lambda dtype: (dtype.itemsize, is_inexact(dtype)))


def _promoted(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """C passes anything narrower than an int as an int."""
    return _INT if dtype.itemsize < _INT.itemsize else dtype


def _address(loaded: ctypes.CDLL, symbol: str) -> int:
    """0 if there is no such symbol."""
    try:
        return ctypes.cast(loaded[symbol], ctypes.c_void_p).value or 0
    except AttributeError:
        return 0


def _failure(symbol: str, guarded: bool, status: int) -> KernelError:
    if guarded and status == _THREW:
        what = "threw a C++ exception. Catch it there, and return a status that tells you why"
    else:
        what = f"returned the status {status}. A kernel returns 0 when it succeeds"
    error = KernelError(located(f"the kernel {symbol} {what}."))
    error.status = status
    return error
