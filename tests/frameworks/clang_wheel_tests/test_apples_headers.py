"""What is assumed of macOS, against Apple's own headers, which the wheel carries."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import ziglang

import ferrule
from ferrule import export
from ferrule.backends.cpu.runtime import pool
from ferrule.export import building

ZIG = Path(ziglang.__file__).with_name("zig")
# Each call as generated code or ctypes makes it: its result and its arguments.
CALLS = {
    "pthread_attr_init": "int, pthread_attr_t *",
    "pthread_attr_setstacksize": "int, pthread_attr_t *, size_t",
    "pthread_attr_destroy": "int, pthread_attr_t *",
    "pthread_create": "int, pthread_t *, const pthread_attr_t *, void *(*)(void *), void *",
    "pthread_join": "int, pthread_t, void **",
    "pthread_self": "pthread_t, void",
    "pthread_get_stacksize_np": "size_t, pthread_t",
    "pthread_mutex_init": "int, pthread_mutex_t *, const pthread_mutexattr_t *",
    **{f"pthread_mutex_{x}": "int, pthread_mutex_t *" for x in ("lock", "trylock", "unlock")},
    "pthread_cond_init": "int, pthread_cond_t *, const pthread_condattr_t *",
    "pthread_cond_wait": "int, pthread_cond_t *, pthread_mutex_t *",
    "pthread_cond_signal": "int, pthread_cond_t *",
    "pthread_sigmask": "int, int, const sigset_t *, sigset_t *",
    "sigfillset": "int, sigset_t *",
    "sigdelset": "int, sigset_t *, int",
    "sched_yield": "int, void",
    "clock_gettime": "int, clockid_t, struct timespec *",
    "aligned_alloc": "void *, size_t, size_t",
    "dlopen": "void *, const char *, int",
    "fegetenv": "int, fenv_t *",
    "fesetenv": "int, const fenv_t *",
}
FACTS = [
    f"sizeof(pthread_mutex_t) <= {pool._CONDITION - pool._MUTEX}",
    f"sizeof(pthread_cond_t) <= {pool._THREAD_BYTES - pool._CONDITION}",
    "sizeof(pthread_attr_t) <= 128 && sizeof(sigset_t) <= 128 && sizeof(fenv_t) <= 256",
    "sizeof(pthread_t) == 8 && sizeof(clockid_t) == 4",
    "sizeof(struct timespec) == 16 && sizeof((struct timespec){0}.tv_nsec) == 8",
    "CLOCK_UPTIME_RAW > 0 && RTLD_NOLOAD > 0 && _SC_PHYS_PAGES > 0",
]


@pytest.mark.parametrize("processor", ["aarch64", "x86_64"])
def test_calls_sizes_and_an_exported_runtime(processor, tmp_path, monkeypatch):
    sources, run = [], building.run

    def keeping(command, folder):
        if "calls.c" in command:
            sources.append((folder / "calls.c").read_text())
        return run(command, folder)

    monkeypatch.setattr(building, "run", keeping)
    export.library(tmp_path, "m", {"f": ferrule.jit(lambda x: x + 1).lower(np.ones(3))})
    lines = [line for line in sources[0].splitlines() if not line.startswith("#define SUPPORTED")]
    lines += [f"#include <{x}.h>" for x in ("dlfcn", "signal", "time")]
    for name, types in CALLS.items():
        result, arguments = types.split(", ", 1)
        lines.append(f"{result} (*as_{name})({arguments}) = {name};")
    lines += [f'_Static_assert({fact}, "");' for fact in FACTS]
    (tmp_path / "all.c").write_text("\n".join(lines))
    flags = f"--target={processor}-macos", "-DSUPPORTED=1", "-Werror"
    subprocess.run([ZIG, "cc", *flags, "-c", "all.c"], cwd=tmp_path, check=True)
