#!/usr/bin/env bash
# Runs the AArch64 Python that `make test-arm` sets up, under QEMU, with these arguments.
# It is also that Python's `sys.executable`, since this machine cannot start the real one itself.
script=$(realpath "$0")
root=${script%/tools/*}
export PYTHONHOME=$root/.venv-arm/python PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH}
export CC=aarch64-linux-gnu-gcc
unset PYTHONDONTWRITEBYTECODE
exec qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$script" \
  "$PYTHONHOME/bin/python" "$@"
