"""The parts of SciPy that models lean on, differentiable and compilable."""

from ferrule.scipy import linalg, ndimage, sparse, special, stats

__all__ = ["linalg", "ndimage", "sparse", "special", "stats"]
