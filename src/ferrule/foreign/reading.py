"""The LLVM IR of a kernel's sources, from clang and flang, as one module. It is cached."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ferrule.errors import located
from ferrule.extend import llvm, native
from ferrule.foreign.building import (
    C_SUFFIXES,
    CPP,
    FORTRAN,
    FORTRAN_SUFFIXES,
    C,
    Language,
    chosen_command,
    find_llvm_compiler,
    run,
    without_folder,
)

_WRITE_IR = ["-S", "-emit-llvm", "-gline-tables-only", "-ffp-contract=off"]
# At -O0 clang would leave out the bodies of inline functions. Old code has much to warn of.
_FOR_CLANG = """-O1 -Xclang -disable-llvm-passes -Xclang -disable-lifetime-markers -fno-math-errno
    -fno-strict-aliasing -fno-stack-protector -fno-sanitize=all -U_FORTIFY_SOURCE -UNDEBUG
    -Wno-everything""".split()  # noqa: SIM905
# The reader gets the user's flags that may change what a source means, and no others.
_TAKES_A_WORD = ("-D", "-U", "-I", "-include", "-imacros", "-isystem", "-iquote", "-idirafter")
_HAS_MEANING = re.compile(r"-[DUIf]|-i[a-z]|-std=(?!legacy|gnu$|f\d)|-ansi|-(no)?cpp")
_CHANGES_NO_RESULT = re.compile(
    r"-f(no-)?(fast-math|finite-math|unsafe-math|math-errno|trapping|signed-zeros|fp-contract|pi[ce]"
    r"|PI[CE]|open|lto|tree-|unroll|inline|omit-|stack-|sanitize|check|bounds-check|backtrace|pe-trap"
    r"|recursive|allow-|free-line-length|visibility|permissive|profile|diagnostics|strict-|max-"
    r"|common|protect-|frontend-|external-blas|range-check|dec$|reciprocal|associative|cx-)"
)
_INSTALL = {
    C: "Install it, as with `apt install clang`, or with Ferrule's extra `clang`, which is a wheel",
    FORTRAN: "Install it, as with `apt install flang-19` or `conda install -c conda-forge flang`",
}


def read_ir(language: Language, files: Sequence[Path], flags: Sequence[str], folder: str) -> str:
    """The first of the `files` is in `language`, and the others are as their suffixes say."""
    options = [
        flag
        for before, flag in zip(["", *flags], flags, strict=False)
        if before in _TAKES_A_WORD
        or (_HAS_MEANING.match(flag) and not _CHANGES_NO_RESULT.match(flag))
    ]
    # flang must not meet the modules of another compiler, which lie in `folder`.
    (modules := Path(folder, "ir")).mkdir()
    commands = []
    for n, file in enumerate(files):
        if file.suffix in FORTRAN_SUFFIXES:
            own = [x for x in options if language is FORTRAN or x.startswith(("-D", "-I"))]
            if file.parent == Path(folder):
                file = Path(shutil.copy(file, modules))
                own = [x for x in own if x != "-ffixed-form" or file.stem != "ferrule_entry"]
            commands.append(([*_reader(FORTRAN), "-O0", *own, str(file)], str(modules)))
        elif file.suffix in C_SUFFIXES or (n == 0 and language is not FORTRAN):
            is_cpp = language is CPP or (n > 0 and file.suffix != ".c")
            own = [x for x in options if language is not FORTRAN or x.startswith(("-D", "-I"))]
            named = ["-x", "c++" if is_cpp else "c", str(file)]
            commands.append(
                ([*_reader(CPP if is_cpp else C), *_FOR_CLANG, *own, *named], os.getcwd())
            )

    def compile_all() -> bytes:
        texts = []
        for command, cwd in commands:
            text, log = run([*command, *_WRITE_IR], folder, cwd)
            if not text:
                raise RuntimeError(
                    located(f'derivatives="source" needs {command[0]} to read this kernel:\n{log}')
                )
            texts.append(_without_products(text.decode(errors="replace")))
        try:
            return llvm.joined(texts).encode()
        except RuntimeError as error:
            fix = "Use a version of it from 19 up to that of llvmlite's LLVM"
            message = f"llvmlite cannot read what {commands[0][0][0]} wrote. {fix}.\n{error!s:.300}"
            raise RuntimeError(located(message)) from None

    digest = hashlib.sha256()
    for command, cwd in commands:
        if not (text := run([*command, "-E"], folder, cwd)[0]):
            return compile_all().decode()
        program, source = os.stat(command[0]), Path(command[-1]).read_bytes()
        described = f"{command} {program.st_size} {program.st_mtime_ns} {_modules_in(command)}"
        described += (source + text).decode(errors="surrogateescape")
        digest.update(without_folder(described, folder).encode(errors="surrogatepass"))
    return native.cached(f"LLVM IR {digest.hexdigest()}", compile_all).decode()


def _without_products(text: str) -> str:
    """flang 19 multiplies the size of a type in a constant, which LLVM 21 no longer parses."""
    size = r"i64 ptrtoint \(ptr getelementptr \(([^()]*), ptr null, i\d+ (-?\d+)\) to i64\)"

    def folded(type: str, count: str, factor: str) -> str:
        total = int(count) * int(factor)
        return f"ptrtoint (ptr getelementptr ({type}, ptr null, i64 {total}) to i64)"

    before = None
    while text != before:
        before = text
        text = re.sub(rf"mul \({size}, i64 (-?\d+)\)", lambda x: folded(*x.groups()), text)
        text = re.sub(rf"mul \(i64 (-?\d+), {size}\)", lambda x: folded(*x.group(2, 3, 1)), text)
    return text


def _modules_in(command: Sequence[str]) -> list[tuple[str, int]]:
    """Built Fortran modules leave no trace in preprocessed text."""
    folders = [Path(x.removeprefix("-I")) for x in command[1:]]
    found = (file for x in folders if os.path.isdir(x) for file in sorted(x.glob("*.mod")))
    return [(str(file), file.stat().st_mtime_ns) for file in found]


def _reader(language: Language) -> list[str]:
    """The user's own compiler, if that is clang or flang."""
    name = "flang" if language is FORTRAN else "clang"
    chosen, *options = chosen_command(language) or [""]
    if name in os.path.basename(chosen) and (path := shutil.which(chosen)):
        return [path, *options]
    if found := find_llvm_compiler(language):
        return [*found, *(x for x in options if x.startswith(("-D", "-U", "-I")))]
    raise FileNotFoundError(
        located(
            f'derivatives="source" reads {language.name} with {name}, which was not found. '
            f"{_INSTALL.get(language, _INSTALL[C])}."
        )
    )
