"""Functions as LaTeX: `equations` builds terms, `indices` writes them, `notation` has the marks."""
