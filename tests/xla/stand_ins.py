"""Runs the module that an NVIDIA GPU would get on XLA's CPU device.

SciPy stands in for cuSOLVER, with the checks of JAX's handlers, and promises no more than they do:
what a routine leaves undefined is spoilt, and nothing is scaled. Scatters run backwards.
"""

import re

import numpy as np
import scipy.linalg

import ferrule
from ferrule import primitives as prims
from ferrule.backends.xla.custom_calls import CustomCalls
from ferrule.backends.xla.emit import Emitter


def lapack(name, a):
    return scipy.linalg.get_lapack_funcs(name, [a])


def require_moderate(a):
    largest, info = abs(a).max(), np.finfo(a.dtype)
    assert largest == 0 or info.tiny**0.25 < largest < info.max**0.25


def potrf(a, *, lower):
    factor, status = lapack("potrf", a)(a, lower=lower, clean=False)
    return np.where(np.tri(len(a), dtype=bool) == lower, factor, np.nan), status


def getrf(a):
    assert np.isfinite(a).all()
    factors, pivots, status = lapack("getrf", a)(a)
    return factors, pivots + 1, status


def geqrf(a):
    for column in a.T:
        require_moderate(column)
    return lapack("geqrf", a)(a)[:2]


def orgqr(a, scales):
    assert len(scales) <= a.shape[1] <= a.shape[0]
    return lapack("ungqr" if a.dtype.kind == "c" else "orgqr", a)(a, scales)[:1]


def syevd(a, *, algorithm, lower):
    require_moderate(a)
    w, v = scipy.linalg.eigh(a, lower=lower)
    return v, w, 0


def gesvdj(a, *, full_matrices, compute_uv):
    require_moderate(a)
    u, s, vh = scipy.linalg.svd(a, full_matrices)
    spoilt = 1 if compute_uv else np.nan
    return a * np.nan, s, u * spoilt, vh.conj().T * spoilt, 0


def gesvd(a, *, full_matrices, compute_uv, transposed):
    assert not transposed and a.shape[0] >= a.shape[1]
    a, s, u, v, status = gesvdj(a, full_matrices=full_matrices, compute_uv=compute_uv)
    return a, s, u, v.conj().T, status


def permutation(pivots, size):
    order = np.arange(size)
    for row, other in enumerate(pivots):
        order[[row, other]] = order[[other, row]]
    return [order]


ROUTINES = {f"cusolver_{f.__name__}_ffi": f for f in (potrf, getrf, geqrf, orgqr)}
ROUTINES |= {f"cusolver_{f.__name__}_ffi": f for f in (syevd, gesvd, gesvdj)}
routine_p = ferrule.Primitive("stand_in", multiple_results=True)


@routine_p.def_impl
def on_each_matrix(*operands, target, options, types):
    results = [np.zeros(x.shape, x.dtype) for x in types]
    is_permutation = target == "cu_lu_pivots_to_permutation"
    for at in np.ndindex(operands[0].shape[: -1 if is_permutation else -2]):
        given = [x[at] for x in operands]
        if is_permutation:
            assert given[0].dtype == np.int32
            found = permutation(*given, types[0].shape[-1])
        else:
            found = ROUTINES[target](*given, **options)
        for result, value in zip(results, found, strict=True):
            if result.ndim or not np.ndim(value):  # `gesvd` may have scalars for unwanted bases
                assert result[at].shape == np.shape(value)
                result[at] = value
    return results


class StandInEmitter(Emitter):
    def __init__(self, platform, passes_constants=False):
        super().__init__("cuda", passes_constants)
        self.custom_calls = CustomCalls("cpu")

    def needs_token(self, program):
        return True

    def operation(self, name, operands, types, /, *regions, **attributes):
        if name == "custom_call":
            pairs = re.findall(r"(\w+) = (\w+)", attributes["backend_config"])
            options = {key: value == "true" for key, value in pairs}
            params = {"target": attributes["call_target_name"].strip('"'), "options": options}
            return self._custom_call(routine_p, operands, params | {"types": types}, list(types))
        if name == "scatter":
            x, positions, update = operands
            axes = range(positions.ndim - 1)
            operands = [x, prims.rev(positions, axes), prims.rev(update, axes)]
        return super().operation(name, operands, types, *regions, **attributes)
