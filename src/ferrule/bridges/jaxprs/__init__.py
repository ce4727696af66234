"""JAX's programs, run by Ferrule: `accelerate`, `accelerated` and `from_jax`.

`translate` replays a jaxpr on Ferrule's arrays, by the tables of rules in `elementwise`, `arrays`,
`linalg` and `control`. A rule takes an equation's operands and parameters, and keeps JAX's meaning
where that is not NumPy's. Only `private` uses names that JAX does not publish.
"""
