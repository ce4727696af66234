"""The ways to run a function through XLA that the tests compare with the CPU back end."""

import jax
import numpy as np

import ferrule
from ferrule import tree
from ferrule.backends.xla import runtime
from ferrule.backends.xla.emit import stablehlo_text

# Options with which XLA spends little time in LLVM.
QUICKLY = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICKLY["xla_cpu_use_fusion_emitters"] = False


def on_xla(function, **options):
    return ferrule.jit(function, backend="xla", **options)


def portably(function):
    """As a TPU or a SavedModel gets it: plain StableHLO, which XLA's CPU device runs here."""

    def run(*arguments):
        program = ferrule.make_program(function)(*arguments)
        text = stablehlo_text(program)
        assert "custom_call" not in text and "chlo." not in text
        buffers = [runtime.put(np.array(leaf)) for leaf in tree.leaves(arguments)]
        outputs = runtime.compile(text).execute(buffers)
        assert not any(np.asarray(status)[0] for status in outputs[len(program.outputs) :])
        results = map(ferrule.numpy.from_dlpack, outputs[: len(program.outputs)])
        return tree.structure(ferrule.eval_shape(function, *arguments)).unflatten(results)

    return run
