"""Loops, branches and calls: the primitives that hold programs, and their user functions."""

from ferrule.control.call import call_p
from ferrule.control.cond import cond_p
from ferrule.control.eager import jit_disabled
from ferrule.control.scan import scan_p
from ferrule.control.while_loop import while_p

__all__ = ["call_p", "cond_p", "jit_disabled", "scan_p", "while_p"]
