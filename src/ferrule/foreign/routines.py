"""`c`, `cpp`, `fortran` and `library`: a primitive from a routine, as it is found."""

from __future__ import annotations

import ctypes
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from ferrule import Primitive
from ferrule.errors import located
from ferrule.extend import native
from ferrule.foreign import building
from ferrule.foreign.building import CPP, FORTRAN, C, Language, Source, Sources
from ferrule.foreign.differences import check_derivatives
from ferrule.foreign.dtypes import Symbols
from ferrule.foreign.fortran_building import FortranBuild
from ferrule.foreign.host_kernels import HostKernel, Launcher
from ferrule.foreign.reading import read_ir
from ferrule.foreign.recipes import Recipe
from ferrule.foreign.source_kernels import SourceKernel
from ferrule.typing import DTypeLike

Derivatives: TypeAlias = Literal["source", "differences"] | None


def c(
    source: Sources,
    symbol: Symbols,
    signature: str,
    *,
    order: str | None = None,
    derivatives: Derivatives = None,
    dtype: DTypeLike | None = None,
    params: Mapping[str, DTypeLike] | None = None,
    scratch: str = "",
    aliases: Mapping[int, int] | None = None,
    zeroed: bool = True,
    parallel: bool = False,
    effect: bool = False,
    flags: Sequence[str] = (),
) -> Primitive:
    """A primitive that calls the function `symbol` in C `source`: text, a `Path`, or a list.

    `symbol` may map each dtype to its own function. A prototype that does not fit the call raises
    `TypeError`. The function may return nothing, a status that is 0 on success, or a scalar result.

    - `order`: its arguments, from `in0`..., `out0`..., `work0`..., the sizes, the parameters and
      `status`, an integer that it sets. By default they come in that order, with no status.
    - `derivatives`: "source" takes them all from the source. With "differences", finite differences
      supply what the rules that you give do not.
    - `dtype`: of all operands and results, or of each, as in "int32,float64->float64".
    - `params`: the dtype of each static keyword of the call, or "pointer" for a `Handle`.
    - `scratch`: the shapes of work arrays, as in "(n),(2*n)".
    - `aliases`: `{result: operand}`, for a result that starts as a copy of an operand.
    - `zeroed`: whether the other results and the scratch start as zeros.
    - `parallel`: whether the items of a batch may run on several threads.
    - `effect`: whether every call must run, in order, even if its results are unused.
    - `flags`: for the compiler, which is `CC`.

    >>> import numpy as np, ferrule
    >>> source = "void cube(double x, double *y) { *y = x * x * x; }"
    >>> cube = ferrule.foreign.c(source, "cube", "()->()", dtype="float64")
    >>> print(cube(np.array([1.0, 2.0])))
    [1. 8.]
    """
    options = dtype, params, scratch, aliases, zeroed, parallel, effect
    kernel = _kernel_class(derivatives, effect)(symbol, signature, *options)
    _build(kernel, C, source, order, flags, "It must not be static.")
    return _with_derivatives(derivatives, kernel)


def cpp(
    source: Sources,
    symbol: Symbols,
    signature: str,
    *,
    order: str | None = None,
    derivatives: Derivatives = None,
    dtype: DTypeLike | None = None,
    params: Mapping[str, DTypeLike] | None = None,
    scratch: str = "",
    aliases: Mapping[int, int] | None = None,
    zeroed: bool = True,
    parallel: bool = False,
    effect: bool = False,
    flags: Sequence[str] = (),
) -> Primitive:
    """As `c`, for an `extern "C"` function built with `CXX`. An exception raises `KernelError`."""
    options = dtype, params, scratch, aliases, zeroed, parallel, effect
    kernel = _kernel_class(derivatives, effect)(symbol, signature, *options)
    _build(kernel, CPP, source, order, flags, 'Declare it extern "C".')
    return _with_derivatives(derivatives, kernel)


def fortran(
    source: Sources,
    symbol: Symbols,
    signature: str,
    *,
    order: str | None = None,
    derivatives: Derivatives = None,
    dtype: DTypeLike | None = None,
    params: Mapping[str, DTypeLike] | None = None,
    scratch: str = "",
    aliases: Mapping[int, int] | None = None,
    zeroed: bool = True,
    parallel: bool = False,
    effect: bool = False,
    flags: Sequence[str] = (),
) -> Primitive:
    """As `c`, for a Fortran subroutine or function, in a module or not, built with `FC`.

    The source is in fixed or free form. The `signature` lists axes in NumPy's order, so the core
    shape `(m,n)` is declared as `a(n,m)`.
    """
    options = dtype, params, scratch, aliases, zeroed, parallel, effect
    kernel = _kernel_class(derivatives, effect)(symbol, signature, *options)
    sources, flags = building.read_sources(FORTRAN, source), building.checked_flags(flags)
    with tempfile.TemporaryDirectory(prefix="ferrule-") as folder:
        built = FortranBuild(sources, flags, parallel, folder)
        recipe = built.link(kernel.declare_fortran(order, built.procedures))
        if isinstance(kernel, SourceKernel):
            kernel.read(read_ir(FORTRAN, built.files, built.options, folder))
    kernel.link(_load(kernel, recipe), "the Fortran source", "")
    return _with_derivatives(derivatives, kernel)


def library(
    path: Source,
    symbol: Symbols,
    signature: str,
    *,
    order: str | None = None,
    derivatives: Literal["differences"] | None = None,
    dtype: DTypeLike | None = None,
    params: Mapping[str, DTypeLike] | None = None,
    scratch: str = "",
    aliases: Mapping[int, int] | None = None,
    zeroed: bool = True,
    parallel: bool = False,
    effect: bool = False,
    platform: Literal["cpu", "cuda"] | None = "cpu",
) -> Primitive:
    """A primitive that calls the function `symbol` in the shared library at `path`.

    The options are those of `c`. A library holds no prototypes, so the function must take arrays
    by pointer, sizes as `int64_t` and parameters by value. It returns an `int`, which is 0 on
    success, unless `order` has a `status` or leaves out a result for it to return.

    With `platform="cuda"` the function is a launcher. It takes XLA's stream, the batch count, and
    then the usual arguments, as device pointers to the whole batch.
    """
    if platform not in ("cpu", "cuda", None):
        raise NotImplementedError(
            located(f'a library cannot be called on platform={platform!r}. Use "cpu" or "cuda".')
        )
    if platform == "cuda" and order is not None:
        raise NotImplementedError(located("a launcher takes no order=. Reorder its arguments."))
    check_derivatives(derivatives, effect, has_source=False)
    options = dtype, params, scratch, aliases, zeroed, parallel, effect
    kernel = (Launcher if platform == "cuda" else HostKernel)(symbol, signature, *options)
    if isinstance(kernel, HostKernel):
        kernel.declare(order)
    hint = 'Export it under that name: bind(c) in Fortran, extern "C" in C++, no_mangle in Rust.'
    kernel.link(native.load_library(os.fspath(path)), f"the library {os.fspath(path)}", hint)
    return _with_derivatives(derivatives, kernel)


def _kernel_class(derivatives: Derivatives, effect: bool) -> type[HostKernel]:
    check_derivatives(derivatives, effect, has_source=True)
    return SourceKernel if derivatives == "source" else HostKernel


def _build(
    kernel: HostKernel,
    language: Language,
    source: Sources,
    order: str | None,
    flags: Sequence[str],
    hint: str,
) -> None:
    built = building.build(language, source, flags)
    if isinstance(kernel, SourceKernel):
        sources, flags = building.read_sources(language, source), building.checked_flags(flags)
        with tempfile.TemporaryDirectory(prefix="ferrule-") as folder:
            files = building.as_files(sources, language.suffix, folder)
            files += (Path(x).absolute() for x in building.input_files(flags).values())
            kernel.read(read_ir(language, files, building.quote_folders(sources) + flags, folder))
    loaded = _load(kernel, built.recipe)
    kernel.declare(order, built.units)
    kernel.link(loaded, f"the {language.name} source", hint, catches=language is CPP)


def _load(kernel: HostKernel, recipe: Recipe) -> ctypes.CDLL:
    # Equal code is loaded once, and another kernel's `library` must not reach this one's globals.
    own = b"read from source" if isinstance(kernel, SourceKernel) else b""
    try:
        return recipe.load(own)
    except OSError as error:
        raise kernel.undefined_call(error) if isinstance(kernel, SourceKernel) else error from None


def _with_derivatives(derivatives: Derivatives, kernel: HostKernel | Launcher) -> Primitive:
    if derivatives == "differences":
        kernel.use_differences()
    elif isinstance(kernel, SourceKernel):
        kernel.check_reading()
    return kernel
