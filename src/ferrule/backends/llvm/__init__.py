"""What every maker of machine code shares: LLVM's text, its linker, and CPython's ABI."""
