"""Types, programs, primitives, traces and arrays: what every other layer stands on."""

import os

from ferrule.core.forking import wait_for_imports

os.register_at_fork(before=wait_for_imports)
