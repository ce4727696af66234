"""Primitives that hold programs: loops, branches and calls."""
