"""From scheduled loop IR to LLVM IR."""
