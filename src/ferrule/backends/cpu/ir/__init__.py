"""The loop IR: buffers, expressions of loop counters, and statements."""
