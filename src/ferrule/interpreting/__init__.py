"""The transformation behind `ferrule.extend.Interpreter`.

`interpreter` is the class that users extend. `tracing` hands it each operation, and `entering`
takes it into loops, branches and calls. `notes`, `markers` and `numbers` are the values that it
can keep beside arrays, the messages that code can send it, and the Python floats that it sees.
"""
