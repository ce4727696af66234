"""Factorisations of small matrices as machine code, with one matrix in each lane of a vector."""
