"""Building Fortran sources, and asking the compiler what procedures they define.

Nothing here is cached, since only the compiler knows which files and modules a source reads.
"""

from __future__ import annotations

import functools
import graphlib
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ferrule.errors import located
from ferrule.foreign.building import (
    BASE_FLAGS,
    FORTRAN,
    FORTRAN_SUFFIXES,
    Text,
    as_files,
    build_error,
    find_compiler,
    find_llvm_compiler,
    input_files,
    link_flags,
    run,
)
from ferrule.foreign.fortran_interfaces import Procedure, from_flang, from_gfortran
from ferrule.foreign.recipes import Recipe

# Legacy code passes arrays of other ranks and types, and has lines of any length.
_FOR_GFORTRAN = ["-std=legacy", "-ffree-line-length-none"]
# These say how the user's files are written, which is not how Ferrule writes its own.
_NOT_FOR_OUR_SOURCE = re.compile(r"-std=|-W[^l]|-pedantic|-ffixed-form|-ffree-line")
_LINKS = re.compile(r"-[lL]|-Wl,|.*\.(o|a|so|dylib|dll|lib)(\.\d+)*$")
_MODULE = re.compile(rb"(?im)^[ \t]*module[ \t]+(\w+)[ \t]*(?:[!;].*)?\r?$")
_USE = re.compile(rb"(?im)(?:^|;)[ \t]*(?:use\b(?:.*::)?|submodule[ \t]*\()[ \t]*(\w+)")
_FIXED_FORM = re.compile(rb"(?m)^(?:[cC*](?:[ \t*=-]|$)|     [^ 0\s!])")


class FortranBuild:
    """The `files` in the order that they compile, with the `procedures` that they define.

    The compiler runs in `folder`, so that it writes no module elsewhere and finds no stale one.
    """

    def __init__(
        self, sources: Sequence[Text], flags: Sequence[str], is_parallel: bool, folder: str
    ) -> None:
        self._folder, self._compiler = folder, find_compiler(FORTRAN)
        self._family = _family(tuple(self._compiler))
        flags = list(map(_absolute, flags))
        inputs = input_files(flags)
        self._flags = [flag for n, flag in enumerate(flags) if n not in inputs]
        self.options = [flag for flag in self._flags if not _LINKS.match(flag)]
        self._command = [*self._compiler, *BASE_FLAGS]
        if self._family == "gfortran":  # without -frecursive, large local arrays are static
            self._command += _FOR_GFORTRAN + ["-frecursive"] * is_parallel
        files = [*as_files(sources, FORTRAN.suffix, folder), *map(Path, inputs.values())]
        self.files: list[Path] = []
        self.procedures: list[Procedure] = []
        self._objects: list[str] = []
        for file in _modules_first(files):
            self._add(file)

    def link(self, own_source: str) -> Recipe:
        """The library, with further source that Ferrule has written."""
        (file := Path(self._folder, "ferrule_entry.f90")).write_text(own_source)
        self.files.append(file)
        flags = [flag for flag in self._flags if not _NOT_FOR_OUR_SOURCE.match(flag)]
        words = [str(file), *self._objects, *flags]
        command = [*self._command, *link_flags(self._compiler), *words]
        code, log = run(command, self._folder, self._folder)
        if not code:
            raise build_error(self._compiler, FORTRAN, log)
        return Recipe.of(code, self._command, words, self._folder, self._folder)

    def _add(self, file: Path) -> None:
        forms = self._forms(file)
        for form in forms:
            dump = self._family == "gfortran" and form.suffix in FORTRAN_SUFFIXES
            code, log = self._compile(form, *["-fdump-fortran-original"] * dump)
            if code:
                break
        else:
            likely = forms[-1] if _FIXED_FORM.search(file.read_bytes()) else forms[0]
            raise build_error(self._compiler, FORTRAN, self._compile(likely)[1])
        (path := Path(self._folder, f"{len(self._objects)}.o")).write_bytes(code)
        self._objects.append(str(path))
        self.files.append(form)
        if form.suffix in FORTRAN_SUFFIXES:
            self.procedures += from_gfortran(log) if dump else self._ask_flang(form)

    def _forms(self, file: Path) -> list[Path]:
        """Text has no suffix to tell its form, so it is tried as free, and then as fixed."""
        if file.parent != Path(self._folder):
            return [file]
        text = file.read_bytes()
        has_directives = re.search(rb"(?m)^#", text)
        forms = [file.with_suffix(x.upper() if has_directives else x) for x in (".f90", ".f")]
        for form in forms:
            form.write_bytes(text)
        return forms

    def _compile(self, file: Path, *flags: str) -> tuple[bytes, str]:
        command = [*self._command, "-c", str(file), *self.options, *flags]
        return run(command, self._folder, self._folder)

    def _ask_flang(self, file: Path) -> list[Procedure]:
        flang = self._compiler if self._family == "flang" else find_llvm_compiler(FORTRAN)
        if flang is None:
            raise FileNotFoundError(
                located(
                    f"{self._compiler[0]} cannot tell the arguments of a procedure, so the call "
                    "cannot be checked. Use gfortran, or install flang beside it."
                )
            )
        # Its modules must not replace those of another compiler.
        (modules := Path(self._folder, "symbols")).mkdir(exist_ok=True)
        options = [x for x in self.options if re.match(r"-[DUI]|-cpp|-f(default|fixed|free)", x)]
        command = [*flang, "-fc1", "-fdebug-dump-symbols", *options, str(file)]
        return from_flang(run(command, self._folder, str(modules))[1])


@functools.cache
def _family(compiler: tuple[str, ...]) -> str:
    command = [*compiler, "--version"]
    said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return "gfortran" if b"GNU Fortran" in said else "flang" if b"flang" in said else "other"


def _absolute(flag: str) -> str:
    option = flag[:2] if flag.startswith(("-I", "-L")) else ""
    path = flag.removeprefix(option)
    return option + os.path.abspath(path) if os.path.exists(path) else flag


def _modules_first(files: Sequence[Path]) -> list[Path]:
    texts = {file: file.read_bytes().lower() for file in files}
    homes = {name: file for file, text in texts.items() for name in _MODULE.findall(text)}
    needs = {
        file: {homes[name] for name in _USE.findall(text) if homes.get(name, file) != file}
        for file, text in texts.items()
    }
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        return list(files)
