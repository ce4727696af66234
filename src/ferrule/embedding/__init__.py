"""Running a Ferrule function inside another framework, whichever that is.

`calls` traces a call on the framework's tensors into a `Piece`, and `pieces` derives from that what
the framework's autodiff asks for. A piece runs in one of three ways: on NumPy arrays (`running`),
as an XLA custom call (`custom_call`), or as StableHLO that needs no Ferrule (`portable`).
Bridges reach all this through `ferrule.extend.embedding`.
"""
