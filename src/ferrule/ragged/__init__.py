"""Arrays with a length that depends on values, as `x[mask]` has under `jit`.

Such a length is a symbolic size. The trace that computes it stores each array of that size padded
to a capacity, and rewrites each operation on one as operations on fixed shapes. So no program that
is compiled has such a size in it.

`lengths` makes a length, `layout` says how arrays are stored, `rules` rewrites each operation,
`padding` applies those rules in a trace and its loops, and `results` trims what `jit` returns.
"""
