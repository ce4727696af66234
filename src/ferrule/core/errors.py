"""Ferrule's exceptions. Each extends the built-in that NumPy or JAX users already catch."""


class ShapeError(TypeError, ValueError):
    """Operands whose shapes do not fit the operation."""


class ConcretizationError(TypeError):
    """Python needed the value of an array that is only known when the program runs."""


class EscapedTracerError(RuntimeError):
    """A traced value was used outside the transformation that made it."""


class UndecidedDimensionError(ConcretizationError):
    """A question about symbolic sizes whose answer depends on the sizes."""


class MissingShapeRuleError(NotImplementedError):
    """A primitive can run, but cannot be staged."""


class PlatformError(NotImplementedError):
    """A primitive has no way to run on the hardware in use."""


class InvalidProgramError(TypeError):
    """The verifier found a program that is not well typed."""
