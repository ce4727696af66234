"""Passes over the loop IR, in the order that `compiler.py` runs them."""
