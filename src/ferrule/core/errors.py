"""Ferrule's exceptions. Each extends the built-in that NumPy or JAX users already catch."""

import re

from ferrule.core import hooks
from ferrule.core.source import located


class ShapeError(TypeError, ValueError):
    """Operands whose shapes do not fit the operation."""


class ConcretizationError(TypeError):
    """Python needed the value of an array that is only known when the program runs."""

    # Parts of the message, if it may be reworded once its traceback is known.
    _purpose = _problem = ""

    def __str__(self) -> str:
        return (self._problem and hooks.reword_error(self)) or super().__str__()


WRITING = "writing into a NumPy array"
_FROM_JAX = re.compile(r"<class 'ferrule\..*(valid JAX type|to the function at path)", re.DOTALL)


def value_error(purpose: str, problem: str, fix: str) -> ConcretizationError:
    """For a tracer whose value is needed for `purpose`."""
    error = ConcretizationError(located(f"{purpose} {problem}. {fix}"))
    error._purpose, error._problem = purpose, problem
    return error


def explain_refusal(error: object) -> None:
    """Say what to do about a tracer that NumPy or JAX has refused, in its own words."""
    if type(error) is ValueError and isinstance(cause := error.__cause__, ConcretizationError):
        if str(error).startswith("setting an array element"):  # "with a sequence", it says
            cause._purpose = WRITING
            raise cause.with_traceback(error.__traceback__) from None
    elif type(error) is TypeError and _FROM_JAX.search(str(error)):
        note = "Ferrule traces a function that is written in JAX as bridges.from_jax(f)."
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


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
