"""Calling an exported library through ctypes, and running the programs that link it."""

import ctypes
import re
import subprocess
import sys

import numpy as np

import ferrule

IS_WINDOWS = sys.platform == "win32"
SHARED = "libmodel.dll" if IS_WINDOWS else "libmodel.so"


def call(path, key, *arguments):
    """0, or else what the status means. `path` is the shared library's."""
    loaded, name = ctypes.CDLL(str(path), winmode=0), path.stem.removeprefix("lib")
    words = (
        ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else ctypes.c_int64(x)
        for x in arguments
    )
    status, explain = loaded[f"{name}_{key}"](*words), loaded[f"{name}_error"]
    explain.restype = ctypes.c_char_p
    return status and explain(status).decode()


def outcome(path, key, function, *arguments):
    """The leaves of the result of an exported `function` of fixed shapes, or else its message."""
    results = ferrule.tree.leaves(ferrule.eval_shape(function, *arguments))
    results = [np.full(x.shape, 77, x.dtype) for x in results]
    given = [np.array(x, order="C") for x in ferrule.tree.leaves(arguments)]
    return call(path, key, *given, *results) or results


def public_symbols(path):
    if IS_WINDOWS:
        return set(re.findall(r"(?m)^\t\[ *\d+\] (\w+)$", run(path.parent, "objdump", "-p", path)))
    return set(run(path.parent, "nm", "-D", "--defined-only", "-j", path).split())


def run(folder, program, *arguments):
    if IS_WINDOWS and program.startswith("./"):  # it would be looked for in our own folder
        program = folder / program
    command = [program, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout
