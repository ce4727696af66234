#!/usr/bin/env bash
# Runs the Windows Python that `make test-windows` sets up, under Wine, with these arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=$root/.venv-windows
on_z() { echo "Z:${1//\//\\}"; }

export WINEPREFIX=$home/wine WINEDEBUG=-all DISPLAY=
# No .NET, no browser, and no debugger to wait for after a crash.
# NumPy and JAX need Microsoft's own libraries for C and C++, not Wine's.
export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase,msvcp140,\
msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1=n,b"
WINEPATH="$(on_z "$home/python");$(on_z "$home/python/Library/bin")"
WINEPATH+=";$(on_z "$home/python/Library/mingw-w64/bin")"
PYTHONPATH=$(on_z "$root/src") PYTHONPYCACHEPREFIX=$(on_z "$home/pycache")
export WINEPATH PYTHONPATH PYTHONPYCACHEPREFIX
export CXX="g++ -std=gnu++14"  # this MinGW is old enough to default to C++98
unset CC FC TMPDIR PYTHONDONTWRITEBYTECODE

mkdir -p "$WINEPREFIX"
trap 'wineserver --kill || true' EXIT  # which ends only what runs in this WINEPREFIX
if [ ! -e "$WINEPREFIX/is-ready" ]; then
  wine wineboot --init >/dev/null 2>&1
  wine winecfg -v win10
  touch "$WINEPREFIX/is-ready"
fi
# Python needs standard handles that Wine can wrap, as pipes are.
wine "$home/python/python.exe" "$@" < <(:) 2>&1 | cat
