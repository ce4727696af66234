"""The primitives behind `scipy.special` and `scipy.stats`.

Eager code runs SciPy's function where that is accurate, and a formula of ours elsewhere. Compiled
code runs a formula without branches, which fuses and vectorises, or else calls the eager code.

A formula that is accurate need not be so once it is differentiated term by term. Wherever it would
cancel, the derivative is a primitive in its turn.
"""
