"""Compiled functions as a library for C and Fortran, which runs with no Python."""

from ferrule.export.building import library

__all__ = ["library"]
