"""C, C++ and Fortran as Ferrule programs, by way of the LLVM IR that clang and flang write.

The IR is not optimised. An optimiser keeps values but not derivatives: where `x == 1` holds, it
puts 1 in place of `x`. It also moves floats about as integers, and blurs the shape of loops.

    syntax, flow                 the text as objects, and each function's loops and dominators
    graph, integers, values      what reading makes: operations, sums with bounds, and pointers
    memory, machine, loops       blocks of memory, branches and loops
    access, arithmetic           the instructions
    library, fortran_runtime     the functions that come with the languages
    descriptors, derived_types   how flang lays out Fortran's arrays and types
    escapes, ties                which globals are constant, and derivatives at tests of equality
    reader, routines             following calls, and a whole routine with its arguments
"""
