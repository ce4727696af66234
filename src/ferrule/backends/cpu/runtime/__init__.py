"""Running compiled code: its Python side, calls back to the host, and the pool of threads."""
