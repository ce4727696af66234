"""How XLA runs what StableHLO cannot say: Python, machine code, messages and CUDA kernels.

`module` writes such an equation as a custom call. XLA calls one of the `handlers` with a structure
from `frames`, and the handler calls a body from `native_bodies` or `python_body`.
"""

from ferrule.backends.xla.custom_calls.module import CustomCalls, takes_run_number, takes_token
from ferrule.backends.xla.custom_calls.python_body import inside_a_call

__all__ = ["CustomCalls", "inside_a_call", "takes_run_number", "takes_token"]
