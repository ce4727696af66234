"""Loops, branches and calls: the primitives that hold programs, and their user functions."""

from ferrule.control import lane_loop as lane_loop
from ferrule.control import recurrence as recurrence
from ferrule.control.branches import cond, switch
from ferrule.control.call import call_p
from ferrule.control.cond_rules import cond_p
from ferrule.control.eager import jit_disabled
from ferrule.control.loops import fori_loop, map, scan, while_loop
from ferrule.control.scan_rules import scan_p
from ferrule.control.while_rules import while_p

__all__ = [
    "call_p",
    "cond",
    "cond_p",
    "fori_loop",
    "jit_disabled",
    "map",
    "scan",
    "scan_p",
    "switch",
    "while_loop",
    "while_p",
]
