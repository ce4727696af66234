"""Machine code: writing LLVM IR, linking it, and what it calls at run time."""
