"""Kernels that are functions in a loaded library, which compiled programs call directly."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import Array
from ferrule.errors import located
from ferrule.extend import Dim, Dtypes, Params, Size, native
from ferrule.foreign import fortran_entries, fortran_interfaces, ordering, recipes
from ferrule.foreign.building import Unit
from ferrule.foreign.declarations import prototype
from ferrule.foreign.fortran_interfaces import Procedure
from ferrule.foreign.machine_code import SIZE, Call, KernelError, MachineKernel
from ferrule.foreign.ordering import Convention, Order
from ferrule.foreign.parameters import provided_it_fits
from ferrule.foreign.prototypes import Passed, require_fit


class Entry(NamedTuple):
    """The function that is called for one choice of dtypes.

    `narrow` has the sizes that the routine takes in fewer bits. `extents` follow the parameters.
    """

    symbol: str
    convention: Convention
    narrow: Mapping[str, np.dtype[Any]]
    extents: Sequence[Size] = ()


class LinkedKernel(MachineKernel):
    _library: ctypes.CDLL

    @property
    def library(self) -> ctypes.CDLL:
        """The loaded code, for functions that go with the kernel, such as a planner."""
        return self._library

    def _address(self, symbol: str, where: str, hint: str) -> int:
        if (address := recipes.address_of(self._library, symbol)) is None:
            raise LookupError(located(f"{where} has no symbol {symbol!r}. {hint}"))
        return address

    def _function(self, dtypes: Dtypes, address: int, owner: object) -> native.NativeFunction:
        error = functools.partial(failure, self.symbols[dtypes])
        return native.NativeFunction(self.symbols[dtypes], address, error, (self._library, owner))


class Launcher(LinkedKernel):
    platform = "cuda"

    def link(self, loaded: ctypes.CDLL, where: str, hint: str) -> None:
        self._library = loaded
        self._addresses = {x: self._address(name, where, hint) for x, name in self.symbols.items()}

    def _call(self, dtypes: Dtypes, sizes: Mapping[str, Size], call: Call) -> list[Array]:
        return native.call_cuda(self._function(dtypes, self._addresses[dtypes], None), **call)


class HostKernel(LinkedKernel):
    """One of `declare` and `declare_fortran` says how it is called, and `link` where it is."""

    platform = "cpu"
    entries: dict[Dtypes, Entry]

    def declare(self, order: str | None, units: Sequence[Unit] = ()) -> None:
        """From the prototype in C or C++, if one of the `units` has it."""
        self.entries = {}
        for dtypes, symbol in self.symbols.items():
            arranged = ordering.parse_order(order, self.passed(dtypes), self._aliases)
            passed = arranged.passed
            operands = [n for n, x in enumerate(passed) if x.role == "operand"]
            handles = [n - len(passed) for n, x in enumerate(passed) if x.dtype is None]
            if (found := prototype(units, symbol, operands, handles)) is None:
                self.entries[dtypes] = Entry(symbol, ordering.assumed(arranged), {})
                continue
            if order is None and len(found.types) == len(passed) and found.types[0].kind == "f":
                arranged = ordering.with_last_result_returned(arranged)
            passed, returned = arranged
            require_fit(
                symbol, str(self.signature), passed, found.types, found.text, False, returned
            )
            sizes = [x.size for x in found.types[1:]]
            self.adopt(dtypes, passed, sizes, found.written)
            convention = ordering.as_declared(arranged, found.types)
            self.entries[dtypes] = Entry(symbol, convention, _narrow(passed, sizes))

    def declare_fortran(self, order: str | None, procedures: Sequence[Procedure]) -> str:
        """Gives the source of the entries, which must be linked with the procedures."""
        self.entries, sources = {}, []
        for number, (dtypes, symbol) in enumerate(self.symbols.items()):
            procedure, own = fortran_interfaces.find(procedures, symbol), self.passed(dtypes)
            arranged, result = ordering.parse_order(order, own, self._aliases), procedure.result
            if order is None and result and result.type != "integer":
                arranged = ordering.with_last_result_returned(arranged)
            fortran_entries.require_fit(procedure, arranged, str(self.signature))
            dummies = procedure.dummies[: len(arranged.passed)]
            sizes = [x.itemsize for x in dummies]
            self.adopt(
                dtypes, arranged.passed, sizes, [n for n, x in enumerate(dummies) if x.may_change]
            )
            name = f"ferrule_entry_{number}"
            source, extents = fortran_entries.entry_source(name, procedure, arranged, own)
            convention = ordering.assumed(Order(self.passed(dtypes)))
            self.entries[dtypes] = Entry(name, convention, _narrow(arranged.passed, sizes), extents)
            sources.append(source)
        return "\n".join(sources)

    def link(self, loaded: ctypes.CDLL, where: str, hint: str, catches: bool = False) -> None:
        """With `catches`, a C++ exception becomes a status."""
        self._library = loaded
        self._functions: dict[Dtypes, tuple[native.NativeFunction, list[native.Argument]]] = {}
        for dtypes, entry in self.entries.items():
            address, own = self._address(entry.symbol, where, hint), self.passed(dtypes)
            if catches or ordering.needs_adapter(entry.convention, own):
                adapter = ordering.adapter(entry.convention, own, catches)
                function = self._function(dtypes, adapter.address("entry"), adapter)
                self._functions[dtypes] = function, [native.Pointer(address)]
            else:
                self._functions[dtypes] = self._function(dtypes, address, None), []

    def check_call(self, operands: list[Array], params: Params) -> list[Array]:
        operands = super().check_call(operands, params)
        if narrow := self.entries[self.dtypes_of(operands)].narrow:
            sizes = self.signature.match(self.name, [x.shape for x in operands], params).sizes
            for name, dtype in narrow.items():
                if isinstance(size := sizes[name], Dim):
                    operands[:1] = [
                        provided_it_fits(x, self.name, name, dtype, size) for x in operands[:1]
                    ]
                elif size > np.iinfo(dtype).max:
                    raise OverflowError(
                        located(
                            f"{self.name} takes {name} as {dtype}, in which {size} does not fit."
                        )
                    )
        return operands

    def extents(self, dtypes: Dtypes, sizes: Mapping[str, Size]) -> list[Size]:
        """The values of the entry's extents, in a call with these `sizes`."""
        return [self.signature.evaluate(extent, sizes) for extent in self.entries[dtypes].extents]

    def _call(self, dtypes: Dtypes, sizes: Mapping[str, Size], call: Call) -> list[Array]:
        function, address = self._functions[dtypes]
        call["arguments"] += [*((SIZE, x) for x in self.extents(dtypes, sizes)), *address]
        return native.call(function, parallel=self._parallel, **call)


def _narrow(passed: Sequence[Passed], sizes: Sequence[int]) -> dict[str, np.dtype[Any]]:
    pairs = sorted(zip(passed, sizes, strict=True), key=lambda pair: -pair[1])
    return {x.name: np.dtype(f"i{size}") for x, size in pairs if x.role == "size" and size < 8}


def failure(symbol: str, status: int) -> KernelError:
    if status == ordering.THREW:
        what = "threw a C++ exception. Catch it there, and return a status that tells you why"
    else:
        what = f"returned the status {status}. A kernel returns 0 when it succeeds"
    return kernel_error(symbol, what, status)


def kernel_error(symbol: str, what: str, status: int) -> KernelError:
    error = KernelError(located(f"the kernel {symbol} {what}."))
    error.status = status
    return error
