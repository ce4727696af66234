"""Functions of a vector of 12 numbers, which `imperative` must run as Python does."""

from frontends.programs import control_flow, libraries, state, updates
from frontends.programs.listing import PROGRAMS

__all__ = ["PROGRAMS", "control_flow", "libraries", "state", "updates"]
