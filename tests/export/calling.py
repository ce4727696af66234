"""Calling an exported library through ctypes, and running the programs that link it."""

import ctypes
import subprocess

import numpy as np

import ferrule


def call(path, key, *arguments):
    """0, or else what the status means. `path` is the shared library's."""
    loaded, name = ctypes.CDLL(path), path.stem.removeprefix("lib")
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


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout
