"""What the operations take, and what they refuse."""

import numpy as np
import pytest
from distributed import shift
from mpi4py import MPI
from ranks import LAST, LEFT, RANK, RIGHT, SIZE, WORLD, check, close, eager

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, lax, mpi


@check
def dtypes_and_layouts():
    codes = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", ">f8", "c8", "c16"]
    X = np.arange(SIZE * 6).reshape(SIZE, 2, 3) % 5
    arrays = [X[RANK].astype(code).T for code in codes] + [np.empty((0, 2))]

    def f(arrays):
        ops = [MPI.LOR if x.dtype == bool else MPI.SUM for x in arrays]
        return [(shift(x), mpi.allreduce(x, op)) for x, op in zip(arrays, ops, strict=True)]

    for run in (eager, jit):
        *results, empty = run(f)(arrays)
        assert empty[0].shape == empty[1].shape == (0, 2)
        for code, (moved, total) in zip(codes, results, strict=True):
            assert moved.dtype == total.dtype == np.dtype(code).newbyteorder("=")
            close(moved, X[LEFT].T.astype(code))
            close(total, X.sum(0).T.astype(code))
    close(mpi.allreduce([1, 2], MPI.SUM), [SIZE, 2 * SIZE])
    close(mpi.sendrecv(2.0, ferrule.ShapeDtypeStruct((), float), LEFT, RIGHT), 2.0)
    close(jit(grad(lambda z: abs(shift(z)) ** 2))(1 + 2j), 2 - 4j)
    any_size = jit(lambda x: mpi.allgather(shift(x)), shapes=("n",))
    for n in (3, 5):
        close(any_size(np.full(n, RANK)), np.tile(np.roll(np.arange(SIZE), 1)[:, None], n))


@check
def other_communicators_and_operators():
    comm = WORLD.Split(RANK % 2, -RANK)
    total = jit(lambda x: mpi.scan(x, MPI.SUM, comm=comm))
    close(total(1.0), comm.rank + 1.0)
    close(grad(total)(1.0), float(comm.size - comm.rank))
    if SIZE > 1:
        bridge = comm.Create_intercomm(0, WORLD, 1 if RANK % 2 == 0 else LAST - LAST % 2)
        if comm.rank == 0:
            close(
                grad(lambda x: mpi.sendrecv(x, x, 0, 0, comm=bridge) ** 2)(1.0 + RANK),
                2.0 + 2 * RANK,
            )
        with pytest.raises(ValueError, match="intercommunicator"):
            mpi.allreduce(1.0, MPI.SUM, comm=bridge)
    comm.Free()
    with pytest.raises(MPI.Exception, match=r"check_arguments.py:\d+: MPI failed in scan"):
        total(1.0)

    def hypot(a, b, datatype):
        np.hypot(np.frombuffer(a), np.frombuffer(b), out=np.frombuffer(b))

    op = MPI.Op.Create(hypot, commute=True)
    close(jit(lambda x: mpi.allreduce(x, op))(1.0), np.sqrt(SIZE))
    close(grad(lambda x: x * mpi.allreduce(lax.stop_gradient(x), op))(1.0), np.sqrt(SIZE))
    with pytest.raises(NotImplementedError, match="derivative only for"):
        grad(lambda x: mpi.allreduce(x, op))(1.0)


def transposed(f):
    return lambda x: ferrule.linear_transpose(f, x)(x)


def with_tangent_by(reduction):
    f = ferrule.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (primals[0], reduction(tangents[0], MPI.MAX)))
    return grad(lambda x: f(x).sum())


MISTAKES = [
    (transposed(lambda x: mpi.allreduce(x, MPI.MAX)), TypeError, "MPI.SUM is linear"),
    (transposed(lambda x: shift(x) * x), TypeError, "linear"),
    (with_tangent_by(mpi.allreduce), TypeError, "MPI.SUM is linear"),
    (with_tangent_by(mpi.scan), TypeError, "MPI.SUM is linear"),
    (lambda x: jit(mpi.send)(x, 0), TypeError, "dest of send must be known"),
    (lambda x: mpi.bcast(x, SIZE), ValueError, "root=. of bcast is out of range"),
    (lambda x: mpi.gather(x, -1), ValueError, "out of range"),
    (lambda x: mpi.reduce(x, MPI.SUM, 0.0), TypeError, "must be an integer"),
    (lambda x: mpi.send(x, SIZE), ValueError, "dest=. of send is out of range"),
    (lambda x: mpi.send(x, MPI.ANY_SOURCE), ValueError, "out of range"),
    (lambda x: mpi.send(x, 0, tag=MPI.ANY_TAG), ValueError, "tag=-1"),
    (lambda x: mpi.send(x, 0, tag=2**40), ValueError, "out of range"),
    (lambda x: mpi.recv(x, -7), ValueError, "source=-7"),
    (lambda x: mpi.recv(x, 0, status=[]), TypeError, "MPI.Status"),
    (lambda x: mpi.sendrecv(x, x, 0, SIZE), ValueError, "out of range"),
    (lambda x: mpi.allgather(x.astype("f2")), TypeError, "float16"),
    (lambda x: mpi.alltoall(x), ValueError, "leading axis"),
    (lambda x: mpi.scatter(x[0], RANK), ValueError, "leading axis"),
    (lambda x: mpi.allreduce(x, "sum"), TypeError, "such as MPI.SUM"),
    (lambda x: mpi.allreduce(x, MPI.BXOR), TypeError, "float64 with MPI.BXOR"),
    (lambda x: mpi.allreduce(1j * x, MPI.MAX), TypeError, "complex128 with MPI.MAX"),
    (lambda x: mpi.scan(x, MPI.MAXLOC), TypeError, "MAXLOC"),
    (lambda x: mpi.barrier(comm=0), TypeError, "communicator"),
    (lambda x: mpi.barrier(comm=MPI.COMM_NULL), ValueError, "COMM_NULL"),
    (lambda x: mpi.sendrecv(x, x[:3], LEFT, RIGHT), ValueError, "size is larger"),
    (lambda x: mpi.sendrecv(x[:3], x, LEFT, RIGHT), ValueError, "size is smaller"),
    (lambda x: mpi.sendrecv(x.astype("f4"), x, LEFT, RIGHT), ValueError, "size is smaller"),
    (lambda x: mpi.sendrecv(xp.tile(x, 9999), x, LEFT, RIGHT), ValueError, "size is larger"),
]
if SIZE > 1:
    MISTAKES += [
        (function, ValueError, "differs between ranks")
        for function in (
            lambda x: mpi.allreduce(x[:RANK], MPI.SUM),
            lambda x: mpi.allreduce(x[: RANK + 1], MPI.SUM),
            lambda x: mpi.allreduce(x[: [1, 0, 2][RANK % 3]], MPI.SUM),  # rank 0 has the mean
            lambda x: mpi.allreduce(xp.tile(x, 9999 if RANK == LAST else 1), MPI.SUM),
            lambda x: mpi.allreduce(x.astype("f4" if RANK else "f8"), MPI.SUM),
            lambda x: mpi.allreduce(x.astype("i1" if RANK else "i4"), MPI.SUM),
            lambda x: mpi.allreduce(x.astype("i8" if RANK else "f8"), MPI.MAX),
            lambda x: mpi.allreduce(x, MPI.MAX if RANK else MPI.SUM),
            lambda x: mpi.allreduce(x, MPI.SUM) if RANK else mpi.scan(x, MPI.SUM),
            lambda x: mpi.bcast(x[: RANK + 1], 0),
            lambda x: mpi.scatter(x if RANK else x[:SIZE], 0),
            lambda x: mpi.gather(x[RANK:], 0),
            lambda x: mpi.reduce(x[RANK:], MPI.SUM, 0),
            lambda x: mpi.scan(x[:RANK], MPI.SUM),
            lambda x: mpi.allgather(x[RANK:]),
            lambda x: mpi.alltoall(xp.tile(x[RANK:], (SIZE, 1))),
            lambda x: mpi.bcast(x, RANK),
            lambda x: mpi.allgather(x.astype("i8" if RANK else "f8")),
            lambda x: mpi.scan(x, MPI.MAX if RANK else MPI.SUM),
            lambda x: mpi.gather(x, 0) if RANK else mpi.bcast(x, 0),
        )
    ]


@check
def mistakes():
    for run in (eager, jit):
        for function, kind, text in MISTAKES:
            with pytest.raises(kind, match=rf"check_arguments.py:\d+: .*{text}"):
                run(function)(np.ones(7))
    WORLD.Barrier()
    assert not WORLD.Iprobe()
