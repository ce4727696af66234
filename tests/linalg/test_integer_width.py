"""A SciPy whose BLAS and LAPACK take 64-bit integers is refused before any routine is called."""

from process.support import run_python


def test_a_scipy_with_64_bit_integers_is_refused():
    code = """
        import ctypes, pytest
        from scipy.linalg import cython_blas, cython_lapack
        api = ctypes.pythonapi
        api.PyCapsule_GetName.restype = ctypes.c_char_p
        prototypes = []
        for module in (cython_blas, cython_lapack):
            for capsule in map(ctypes.py_object, module.__pyx_capi__.values()):
                prototypes.append(api.PyCapsule_GetName(capsule).replace(b"int *", b"int64_t *"))
                api.PyCapsule_SetName(capsule, prototypes[-1])
        solve, a = ferrule.numpy.linalg.solve, np.eye(1024)
        triangular = ferrule.scipy.linalg.solve_triangular
        for f in (solve, triangular, *map(ferrule.jit, (solve, triangular))):
            with pytest.raises(RuntimeError, match="does not take 32-bit integers.*lp64"):
                f(a, a)
        print("refused")
    """
    assert run_python(code).strip() == "refused"
