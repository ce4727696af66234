"""The primitives behind `scipy.special`.

Eager code runs SciPy's function. Compiled code runs a formula without branches, which fuses and
vectorises; a function that has no formula here is called back in SciPy.
"""
