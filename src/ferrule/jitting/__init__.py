"""`jit`: tracing a function once for each kind of call, and running it as machine code."""
