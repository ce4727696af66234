"""Types, programs, primitives, traces and arrays: what every other layer stands on."""
