"""NumPy's `linalg`."""

from ferrule.numpy.linalg.norms import norm, vector_norm

__all__ = ["norm", "vector_norm"]
