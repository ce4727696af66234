"""MPI's operations under XLA: `mpiexec -n 2 python messages_on_every_rank.py`."""

import functools
import os
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "mpi_jobs"))

import check_messages
import check_requests
import numpy as np
import pytest
from distributed import OPERATIONS, loss_of
from mpi4py import MPI
from ranks import LEFT, RANK, RIGHT, SIZE, close, sample

import ferrule
from ferrule import grad, mpi, vmap
from ferrule.backends.xla import runtime
from ferrule.backends.xla.emit import stablehlo_text

check_messages.jit = xla = functools.partial(ferrule.jit, backend="xla")

X = sample(0, 3, SIZE, 2)
table = {name: row for name, row in OPERATIONS.items() if name[-3:] not in ("MAX", "MIN", "ROD")}
table |= {name: check_requests.REQUESTS[name] for name in ("ring", "crossed sums")}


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

# After XLA's own passes, the work and its transpose are each in a computation that has an effect,
# and so cannot have moved past a message. Here they would otherwise have fused with a sine.
x, gradient = sample(1, 40, 40)[RANK], grad(check_requests.stencil_steps)
close(xla(gradient)(x), ferrule.jit(gradient)(x))
compiled = runtime.compile(stablehlo_text(ferrule.make_program(gradient)(x), "cpu"))
computations = compiled.hlo_modules()[0].to_string().split("\n\n")
work = [text.split()[0] for text in computations if "constant(1.75)" in text]
callers = [
    text for text in computations for name in work if re.search(rf"calls={name}\b[^.]", text)
]
assert len(callers) >= 2 and all('name = "one"' in text and "MPI_" not in text for text in callers)

with pytest.raises(ValueError, match=r"messages_on_every_rank.py:\d+: .*smaller"):
    xla(lambda x: mpi.sendrecv(x, np.ones(3), LEFT, RIGHT))(np.ones(2))
close(xla(lambda x: mpi.allreduce(x, MPI.SUM))(1.0), float(SIZE))
check_requests.require_no_second_try(check_requests.receives_then_fails, xla)

own = runtime.devices()[RANK % len(runtime.devices())]
assert xla(ferrule.numpy.sin)(1.0).place == ferrule.device_put(1.0, "xla").place == own
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
print("passed", flush=True)
