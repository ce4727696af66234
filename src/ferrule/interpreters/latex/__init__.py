"""Functions as LaTeX.

`equations` builds terms, `tidying` makes them plain, `indices` writes them, and `notation` has the
marks.
"""
