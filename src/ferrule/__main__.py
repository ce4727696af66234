"""The command `ferrule`."""

from __future__ import annotations

import argparse
import atexit
import builtins
import contextlib
import copy
import functools
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ferrule", description="Ferrule's command line.")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "accelerate",
        usage="ferrule accelerate [-m] SCRIPT [ARGS ...]",
        help="run a JAX script, with Ferrule compiling its jits",
        description="Run a script as python would, with Ferrule compiling every jax.jit in it and "
        "in its libraries. A report goes to standard error.",
    )
    command.add_argument("-m", action="store_true", help="SCRIPT names a module, as for python -m")
    command.add_argument("script", metavar="SCRIPT", help="a Python file; what follows is its own")
    given = list(sys.argv[1:] if arguments is None else arguments)
    end = next((n for n, word in enumerate(given[1:], 2) if not word.startswith("-")), len(given))
    options = parser.parse_args(given[:end])
    if not options.m and not os.path.exists(options.script):
        command.error(f"can't open file {options.script!r}: No such file or directory")
    sys.argv[:] = [options.script, *given[end:]]
    _accelerate_once_jax_is_imported()
    try:
        _run(options.script, options.m)
    except BaseException:
        sys.excepthook = functools.partial(_from_the_script, sys.excepthook)
        raise
    return 0


def _from_the_script(
    show: Callable[..., object],
    kind: type,
    error: BaseException,
    frames: types.TracebackType | None,
) -> None:
    """Show an uncaught error without the frames of this command."""
    while frames and frames.tb_frame.f_code is not _run.__code__:
        frames = frames.tb_next
    frames = frames and frames.tb_next
    show(kind, error.with_traceback(frames), frames)


def _run(script: str, is_module: bool) -> None:
    """The script's module stays `__main__` to the end, for its threads and exit handlers."""
    path, module = os.path.abspath(script), types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        module.__annotations__ = {}
    sys.modules["__main__"] = module
    if "__mp_main__" in sys.modules:  # multiprocessing's other name for it
        sys.modules["__mp_main__"] = module
    own = 0 if sys.flags.safe_path else 1  # the entries that Python put first for this command
    run_as_main = vars(runpy)["_run_module_as_main"]  # what the interpreter itself calls
    if is_module:
        sys.path[:own], sys.argv[0] = [os.getcwd()] * own, "-m"
        run_as_main(script)
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path[:own] = [path]
        run_as_main("__main__", alter_argv=False)
    else:
        sys.path[:own] = [os.path.dirname(os.path.realpath(script))] * own
        loader = SourceFileLoader("__main__", path)
        vars(module).update(__file__=path, __loader__=loader, __cached__=None)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _accelerate_once_jax_is_imported() -> None:
    """Not sooner: JAX reads its environment as it is imported, and scripts set that first."""
    blocks = contextlib.ExitStack()
    report: object = "Compiled by Ferrule: nothing, since JAX was not imported"

    def start() -> None:
        nonlocal report
        from ferrule.bridges import accelerated

        try:
            report = blocks.enter_context(accelerated())
        except Exception as error:  # which would come out of the script's `import jax`
            report = f"Compiled by Ferrule: nothing, since it cannot use this JAX: {error!r}"

    def finish() -> None:
        blocks.close()
        if os.getpid() == process:
            print(report, file=sys.stderr)

    process = os.getpid()
    atexit.register(finish)
    if "jax" in sys.modules:
        start()
    else:
        sys.meta_path.insert(0, _AfterImport("jax", start))


class _AfterImport:
    """A finder that leaves the finding to the others, and calls `then` once the module has run."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_call(module: types.ModuleType) -> None:
                run(module)
                sys.meta_path.remove(self)
                self._then()

            spec.loader = copy.copy(spec.loader)
            spec.loader.exec_module = run_and_call
        return spec


if __name__ == "__main__":
    sys.exit(main())
