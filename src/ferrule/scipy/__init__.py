"""The parts of SciPy that models lean on, differentiable and compilable."""

from ferrule.scipy import linalg, ndimage, special, stats

__all__ = ["linalg", "ndimage", "special", "stats"]
