"""The parts of SciPy that models lean on, differentiable and compilable."""

from ferrule.scipy import integrate, linalg, ndimage, optimize, signal, sparse, special, stats

__all__ = ["integrate", "linalg", "ndimage", "optimize", "signal", "sparse", "special", "stats"]
