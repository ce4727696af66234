"""Products, factorisations, solves, convolution and Fourier transforms, on core dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from ferrule import lax
from ferrule import numpy as xp
from ferrule.bridges.pytensor.host import on_host
from ferrule.bridges.pytensor.rules import Translation, builder, rule
from ferrule.bridges.pytensor.values import Value, cast, known, known_shape
from ferrule.scipy import linalg


def _promoted(node: Apply, *operands: Value) -> list[Value]:
    return [cast(x, node.outputs[0].dtype) for x in operands]


@rule("Dot", "Dot22", "BatchedDot")
def _product(node: Apply, x: Value, y: Value) -> Value:
    return xp.matmul(*_promoted(node, x, y))


@rule("Dot22Scalar")
def _scaled_product(node: Apply, x: Value, y: Value, scale: Value) -> Value:
    return scale * xp.matmul(x, y)


@rule("Gemm", "Gemv")
def _added_product(node: Apply, z: Value, alpha: Value, x: Value, y: Value, beta: Value) -> Value:
    return xp.where(beta == 0, 0, beta * z) + alpha * xp.matmul(x, y)


@rule("Ger")
def _added_outer_product(node: Apply, z: Value, alpha: Value, x: Value, y: Value) -> Value:
    return z + alpha * xp.outer(x, y)


@rule("Cholesky")
def _cholesky(node: Apply, a: Value) -> Value:
    factor = linalg.cholesky(a, lower=node.op.lower)
    # Where it fails, PyTensor has NaN in both triangles.
    return xp.where(xp.isnan(factor[-1:, -1:]), np.nan, factor)


@rule("PosDefMatrix")
def _is_positive_definite(node: Apply, a: Value) -> Value:
    return ~xp.any(xp.isnan(linalg.cholesky(a, lower=True)), (-2, -1))


@rule("Solve")
def _solve(node: Apply, a: Value, b: Value) -> Value:
    a, b = _promoted(node, a, b)
    structure = node.op.assume_a
    if structure == "tridiagonal":
        return xp.linalg.solve(xp.triu(xp.tril(a, 1), -1), b)
    if structure in ("sym", "her", "pos"):
        return linalg.solve(a, b, lower=node.op.lower, assume_a=structure)
    return xp.linalg.solve(a, b)


@rule("SolveTriangular")
def _solve_triangular(node: Apply, a: Value, b: Value) -> Value:
    a, b = _promoted(node, a, b)
    x = linalg.solve_triangular(a, b, lower=node.op.lower, unit_diagonal=node.op.unit_diagonal)
    return x if node.op.unit_diagonal else xp.where(xp.all(xp.diagonal(a)), x, np.nan)


@rule("CholeskySolve")
def _cholesky_solve(node: Apply, factor: Value, b: Value) -> Value:
    factor, b = _promoted(node, factor, b)
    return linalg.cho_solve((factor, node.op.lower), b)


@rule("MatrixInverse")
def _inverse(node: Apply, a: Value) -> Value:
    return xp.linalg.inv(a)


@rule("MatrixPinv")
def _pseudoinverse(node: Apply, a: Value) -> Value:
    return xp.linalg.pinv(a, hermitian=node.op.hermitian)


@rule("TensorInv")
def _tensor_inverse(node: Apply, a: Value) -> Value:
    return xp.linalg.tensorinv(a, node.op.ind)


@rule("TensorSolve")
def _tensor_solve(node: Apply, a: Value, b: Value) -> Value:
    return xp.linalg.tensorsolve(a, b, node.op.axes)


@rule("Det")
def _determinant(node: Apply, a: Value) -> Value:
    return xp.linalg.det(a)


@rule("SLogDet")
def _signed_log_determinant(node: Apply, a: Value) -> list[Value]:
    return list(xp.linalg.slogdet(a))


@rule("LogDet")
def _log_determinant(node: Apply, a: Value) -> Value:
    return xp.linalg.slogdet(a)[1]


def _is_lower(op: Op) -> bool:
    return op.lower if hasattr(op, "lower") else op.UPLO == "L"


@rule("Eigh")
def _eigenpairs(node: Apply, a: Value, b: Value | None = None) -> list[Value]:
    return list(linalg.eigh(a, b, lower=_is_lower(node.op)))


@rule("Eigvalsh")
def _eigenvalues(node: Apply, a: Value, b: Value | None = None) -> Value:
    return linalg.eigvalsh(a, b, lower=_is_lower(node.op))


@rule("SVD")
def _svd(node: Apply, a: Value) -> Value | Sequence[Value]:
    return linalg.svd(a, node.op.full_matrices, node.op.compute_uv)


@builder("QR")
def _qr(node: Apply) -> Translation:
    if node.op.mode == "raw":
        return on_host(node)
    return lambda a: linalg.qr(a, mode=node.op.mode, pivoting=node.op.pivoting)


@rule("LU")
def _lu(node: Apply, a: Value) -> Sequence[Value]:
    factors = list(linalg.lu(a, permute_l=node.op.permute_l))
    return [xp.argmax(factors[0], -1), *factors[1:]] if node.op.p_indices else factors


@rule("LUFactor")
def _lu_factor(node: Apply, a: Value) -> list[Value]:
    factors, pivots = linalg.lu_factor(a)
    return [xp.where(xp.all(xp.diagonal(factors)), factors, np.nan), pivots]


@rule("PivotToPermutations")
def _permutation(node: Apply, pivots: Value) -> Value:
    order = lax.linalg.lu_pivots_to_permutation(pivots, len(pivots))
    if node.op.inverse:
        return order
    return xp.zeros_like(order).at[order].set(xp.arange(len(order), dtype=order.dtype))


@rule("Expm")
def _exponential(node: Apply, a: Value) -> Value:
    return linalg.expm(a)


@rule("Sqrtm")
def _square_root(node: Apply, a: Value) -> Value:
    return linalg.sqrtm(a)


@rule("BlockDiagonal")
def _block_diagonal(node: Apply, *blocks: Value) -> Value:
    return linalg.block_diag(*blocks)


@rule("Convolve1d")
def _convolve(node: Apply, x: Value, y: Value, full: Value) -> Value:
    return xp.convolve(x, y, "full" if known(full) else "valid")


@rule("RFFTOp")
def _real_transform(node: Apply, x: Value, sizes: Value) -> Value:
    shape = known_shape(sizes)
    spectrum = xp.fft.rfftn(x, shape, tuple(range(-len(shape), 0)))
    return xp.stack([spectrum.real, spectrum.imag], -1)


@rule("IRFFTOp")
def _inverse_real_transform(node: Apply, parts: Value, sizes: Value) -> Value:
    shape = known_shape(sizes)
    spectrum = lax.complex(parts[..., 0], parts[..., 1])
    return xp.fft.irfftn(spectrum, shape, tuple(range(-len(shape), 0))) * math.prod(shape)
