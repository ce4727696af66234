"""MPI's twelve operations under XLA: `mpiexec -n 2 python messages_on_every_rank.py`."""

import functools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "mpi_jobs"))

import check_messages
import numpy as np
import pytest
from distributed import OPERATIONS, loss_of
from mpi4py import MPI
from ranks import LEFT, RANK, RIGHT, SIZE, close, sample

import ferrule
from ferrule import grad, mpi, vmap

check_messages.jit = xla = functools.partial(ferrule.jit, backend="xla")

X = sample(0, 3, SIZE, 2)
table = {name: row for name, row in OPERATIONS.items() if name[-3:] not in ("MAX", "MIN", "ROD")}


def everything(x):
    return [(f(x[0]), grad(lambda x, f=f: loss_of(vmap(f)(x), RANK))(x)) for f, _ in table.values()]


for (name, (_, serial)), (value, derivative) in zip(
    table.items(), xla(everything)(X[RANK]), strict=True
):
    close(value, serial(X[:, 0])[RANK], name)
    total = grad(lambda X, serial=serial: sum(map(loss_of, vmap(serial, 1)(X), range(SIZE))))
    close(derivative, total(X)[RANK], name)

check_messages.pipeline()
check_messages.wildcards_in_a_compiled_loop()
check_messages.statuses_and_one_message_a_batch()

with pytest.raises(ValueError, match=r"messages_on_every_rank.py:\d+: .*smaller"):
    xla(lambda x: mpi.sendrecv(x, np.ones(3), LEFT, RIGHT))(np.ones(2))
close(xla(lambda x: mpi.allreduce(x, MPI.SUM))(1.0), float(SIZE))
print("passed", flush=True)
