"""Building blocks for neural networks."""

from typing import TYPE_CHECKING

from ferrule.nn import initializers
from ferrule.nn.activations import (
    celu,
    elu,
    gelu,
    glu,
    hard_sigmoid,
    hard_silu,
    hard_swish,
    hard_tanh,
    identity,
    leaky_relu,
    log1mexp,
    log_sigmoid,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    soft_sign,
    softplus,
    sparse_plus,
    sparse_sigmoid,
    squareplus,
    swish,
    tanh,
)
from ferrule.nn.normalising import log_softmax, logmeanexp, logsumexp, one_hot, softmax, standardize
from ferrule.nn.optimizers import Adam
from ferrule.system.loading import load as _load

if TYPE_CHECKING:
    from ferrule.nn.layers import Dense, Dropout, Sequential
    from ferrule.nn.parameters import parameter, parametrized, random_key
    from ferrule.nn.storage import load_parameters, save_parameters

__all__ = [
    "Adam",
    "Dense",
    "Dropout",
    "Sequential",
    "celu",
    "elu",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "identity",
    "initializers",
    "leaky_relu",
    "load_parameters",
    "log1mexp",
    "log_sigmoid",
    "log_softmax",
    "logmeanexp",
    "logsumexp",
    "mish",
    "one_hot",
    "parameter",
    "parametrized",
    "random_key",
    "relu",
    "relu6",
    "save_parameters",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softmax",
    "softplus",
    "sparse_plus",
    "sparse_sigmoid",
    "squareplus",
    "standardize",
    "swish",
    "tanh",
]

# These need the interpreters or the zip module, which most programs never load.
_LAZY_NAMES = {
    "Dense": "layers",
    "Dropout": "layers",
    "Sequential": "layers",
    "load_parameters": "storage",
    "parameter": "parameters",
    "parametrized": "parameters",
    "random_key": "parameters",
    "save_parameters": "storage",
}


def __getattr__(name: str) -> object:
    if name in _LAZY_NAMES:
        return getattr(_load(f"ferrule.nn.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module 'ferrule.nn' has no attribute {name!r}")
