"""A compiled function follows what it reads from outside itself, with no needless trace."""

import collections
import concurrent.futures
import dataclasses
import functools
import sys
import time
import tracemalloc
import types

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import debug, grad, io_callback, jit, pure_callback, tree_util, vmap
from ferrule.jitting.guards import Guards

PRELUDE = """
import collections, configparser, contextvars, dataclasses, functools, os, threading, types, weakref
import numpy as np, scipy.sparse, scipy.stats
import ferrule, ferrule.numpy as xp
from ferrule import grad, jit, lax, vmap
"""

# Each defines f(x), and then changes what it reads.
CHANGES = {
    "global": ("k = 2\ndef f(x): return k * x", "k = 3"),
    "type of a global": ("k = 2\ndef f(x): return x * isinstance(k, int)", "k = 2.0"),
    "global of a helper": ("k = 2\ndef g(): return k\ndef f(x): return g() * x", "k = 3"),
    "helper": ("def g(x): return x\ndef f(x): return g(x)", "def g(x): return -x"),
    "reloaded code": ("def f(x): return x", "f.__code__ = (lambda x: -x).__code__"),
    "shadowed builtin": ("def f(x): return abs(x)", "abs = xp.sin"),
    "closure": (
        "def make():\n k = 2\n def put(v):\n  nonlocal k; k = v\n return (lambda x: k * x), put\n"
        "f, put = make()",
        "put(3)",
    ),
    "comprehension": ("k = 2\ndef f(x): return sum([k * x for _ in range(2)])", "k = 3"),
    "default": ("def f(x, p={'k': 2}): return p['k'] * x", "f.__defaults__[0]['k'] = 3"),
    "item": ("p = {'k': [2]}\ndef f(x): return p['k'][0] * x", "p['k'][0] = 3"),
    "new item": ("p = {}\ndef f(x): return p.get('k', 2) * x", "p['k'] = 3"),
    "longer list": ("p = [2]\ndef f(x): return sum(p) * x", "p.append(3)"),
    "length": ("p = [2]\ndef f(x): return len(p) * x", "p.append(3)"),
    "shorter list": ("p = [2, 5]\ndef f(x): return p[-1] * x", "p.pop()"),
    "set": ("p = set()\ndef f(x): return x * ('on' in p)", "p.add('on')"),
    "module": ("m = types.ModuleType('m'); m.k = 2\ndef f(x): return m.k * x", "m.k = 3"),
    "namespace": (
        "p = types.SimpleNamespace(k=2)\ndef g(q): return q.k\ndef f(x): return g(p) * x",
        "p.k = 3",
    ),
    "getattr": (
        "class P: pass\np = P(); p.k = 2\ndef f(x): return getattr(p, 'K'.lower()) * x",
        "p.k = 3",
    ),
    "class attribute": ("class P: k = 2\np = P()\ndef f(x): return p.k * x", "P.k = 3"),
    "hidden class attribute": ("class P: k = 2\np = P()\ndef f(x): return p.k * x", "p.k = 3"),
    "slot": (
        "class P: __slots__ = ('k',)\np = P(); p.k = 2\ndef f(x): return p.k * x",
        "p.k = 3",
    ),
    "method": ("class P:\n def f(s, x): return s.k * x\np = P(); p.k = 2; f = p.f", "p.k = 3"),
    "call": ("class P:\n def __call__(s, x): return s.k * x\nf = P(); f.k = 2", "f.k = 3"),
    "property": (
        "class P:\n @property\n def h(s): return 1 / s.n\np = P(); p.n = 2\n"
        "def f(x): return p.h * x",
        "p.n = 3",
    ),
    "super": (
        "class A:\n def g(s): return s.k\nclass B(A):\n def g(s): return super().g()\n"
        "p = B(); p.k = 2\ndef f(x): return p.g() * x",
        "p.k = 3",
    ),
    "constructor": (
        "k = 2\nclass P:\n def __init__(s): s.v = k\ndef f(x): return P().v * x",
        "k = 3",
    ),
    "attributes as items": (
        "class P(dict): __getattr__ = dict.__getitem__\np = P(k=2)\ndef f(x): return p.k * x",
        "p['k'] = 3",
    ),
    "objects in a list": (
        "class P: k = 2\nps = [P(), P()]\ndef f(x): return sum(p.k for p in ps) * x",
        "ps[1].k = 3",
    ),
    "either of two": (
        "class P: k = 2\np, q = P(), P()\ndef f(x): return (p if x.ndim else q).k * x",
        "p.k = 3",
    ),
    "asdict": (
        "P = dataclasses.make_dataclass('P', ['k']); p = P(2)\n"
        "def f(x): return sum(dataclasses.astuple(p)) * x",
        "p.k = 3",
    ),
    "partial": ("p = [2]\nf = functools.partial(lambda q, x: q[0] * x, p)", "p[0] = 3"),
    "compiled helper": ("k = 2\ng = jit(lambda x: k * x)\ndef f(x): return g(x)", "k = 3"),
    "compiled method": (
        "class P:\n @functools.partial(jit, static_argnums=0)\n def g(s, x): return s.k * x\n"
        "p = P(); p.k = 2\ndef f(x): return p.g(x)",
        "p.k = 3",
    ),
    "transformed": ("k = 2\nf = vmap(grad(ferrule.checkpoint(lambda x: k * x * x)))", "k = 3"),
    "loop": ("k = 2\ndef f(x): return lax.fori_loop(0, 2, lambda i, c: k * c, x)", "k = 3"),
    "array": ("w = np.ones(2)\ndef f(x): return w * x", "w[1] = 3"),
    "array, read by NumPy": ("w = np.ones(2)\ndef f(x): return w.sum() * x", "w[1] = 3"),
    "element": ("w = np.ones(2)\ndef f(x): return w[1] * x", "w *= 3"),
    "view": ("a = np.ones((2, 2)); w = a[:, 1]\ndef f(x): return w * x", "a[0, 1] = 3"),
    "read-only view": ("a = np.ones(1); w = np.broadcast_to(a, 2)\nf = lambda x: w * x", "a += 1"),
    "indices": ("i = np.array([0, 1])\ndef f(x): return x[i]", "i[0] = 1"),
    "sparse": (
        "a = scipy.sparse.csr_array(np.eye(2))\ndef f(x): return a.toarray() @ x",
        "a.data[0] = 3",
    ),
    "custom_jvp": (
        "g = ferrule.custom_jvp(lambda x: x); g.defjvps(lambda t, y, x: t)\nf = vmap(grad(g))",
        "g.defjvps(lambda t, y, x: 3 * t)",
    ),
    "custom_vjp": (
        "g = ferrule.custom_vjp(lambda x: x); k = 2\n"
        "g.defvjp(lambda x: (x, None), lambda _, c: (k * c,))\nf = vmap(grad(g))",
        "k = 3",
    ),
    "impl": (
        "p = ferrule.Primitive('p'); p.def_abstract_eval(lambda x: x); p.def_impl(lambda x: x)\n"
        "def f(x): return p(x)",
        "p.def_impl(lambda x: -x)",
    ),
    "lowering": (
        "p = ferrule.Primitive('p'); p.def_abstract_eval(lambda x: x); p.def_lowering(xp.sin)\n"
        "def f(x): return p(x)",
        "p.def_lowering(xp.cos)",
    ),
    "item called add": ("p = {'add': 2}\ndef f(x): return p['add'] * x", "p['add'] = 3"),
    "shadowed by a loop": ("k = 2\ndef f(x): return sum([k for k in (1, 2)]) * k * x", "k = 3"),
    "globals()": ("k = 2\ndef f(x): return globals()['k'] * x", "k = 3"),
    "eval": ("k = 2\ndef f(x): return eval('k * x')", "k = 3"),
    "keyword of a partial": (
        "f = functools.partial(lambda x, k: k * x, k=2)",
        "f.keywords['k'] = 3",
    ),
    "masked": ("a = np.ma.array([1.0, 2.0])\nf = lambda x: a.filled(0) * x", "a[0] = np.ma.masked"),
    "record": ("a = np.ones(1, [('m', float)]); r = a[0]\nf = lambda x: r['m'] * x", "a['m'] = 3"),
    "broadcast": (
        "a = np.ones(1); w = np.broadcast_to(a, (10**6, 10**6))\nf = lambda x: w[0, :2] * x",
        "a[0] = 3",
    ),
    "beside an archive": (
        "import io; file = io.BytesIO(); np.savez(file, w=[1, 1]); file.seek(0)\n"
        "data, k = np.load(file), 2\nf = lambda x: k * data['w'] * x",
        "k = 3",
    ),
    "work array": ("w = np.ones(2)\ndef f(x):\n w[0] = 0\n return w * x", "w[1] = 3"),
    "locked array": (
        "w = np.ones(10**4); v = w[:]; w.setflags(write=False)\nf = lambda x: w[:2] * x",
        "v[0] = 3",
    ),
    "settings that the trace adds to": (
        "p = {'k': 2}\ndef f(x): return p.setdefault('j', 1) * p['k'] * x",
        "p['k'] = 3",
    ),
    "UserDict": ("p = collections.UserDict(k=2)\nf = lambda x: p['k'] * x", "p['k'] = 3"),
    "ChainMap": ("p = collections.ChainMap({}, {'k': 2})\nf = lambda x: p['k'] * x", "p['k'] = 3"),
    "ConfigParser": (
        "p = configparser.ConfigParser(); p['a'] = {'k': 2}\nf = lambda x: p.getint('a', 'k') * x",
        "p['a']['k'] = '3'",
    ),
    "environment": ("f = lambda x: int(os.getenv('TEST_K', 2)) * x", "os.environ['TEST_K'] = '3'"),
    "context": (
        "v = contextvars.ContextVar('v', default=2)\nf = lambda x: v.get() * x",
        "v.set(3)",
    ),
    "thread's own": ("v = threading.local(); v.k = 2\nf = lambda x: v.k * x", "v.k = 3"),
    "distribution": (
        "d = scipy.stats.norm(loc=1)\nf = lambda x: d.mean() * x",
        "d.kwds['loc'] = 3",
    ),
    "coordinates": (
        "a = scipy.sparse.coo_array(np.eye(2))\nf = lambda x: a.toarray() @ x",
        "a.row[0] = 1",
    ),
}
OBJECTS = "class P: k = 2\np = P()\n"
# Each defines g(q), which is given `p`.
ARGUMENTS = {
    "new attribute": ("def g(q): return getattr(q, 'j', 2)", "p.j = 3"),
    "another object": ("def g(q): return q.k", "p = P(); p.k = 3"),
    "identity": ("first = p\ndef g(q): return q is first", "p = P()"),
    "None": ("def g(q): return 1 if q is None else 2", "p = None"),
    "returned": ("def h(q): return q\ndef g(q): return h(q).k", "p.k = 3"),
    "packed": ("def h(*qs): return qs[0].k\ndef g(q): return h(q)", "p.k = 3"),
    "captured": ("def g(q): return sum(q.k for _ in range(2))", "p.k = 3"),
    "locals()": ("def g(q): return locals()['q'].k", "p.k = 3"),
    "weak": ("r = weakref.ref(p)\ndef g(q): return r().k", "p.k = 3"),
    "proxy": ("r = weakref.proxy(p)\ndef g(q): return r.k", "p.k = 3"),
    "match": ("def g(q):\n match q:\n  case P(k=k): return k", "p.k = 3"),
    "after a long loop": ("def g(q):\n for _ in range(10**4): pass\n return q.k", "p.k = 3"),
    "through grad": ("def g(q): return grad(lambda q, y: q.k * y, 1)(q, 1.0)", "p.k = 3"),
    "another branch of a compiled helper": (
        "def h(on): return p.k if on else 1\nc = jit(lambda: h(True)); c()\n"
        "def g(q): return c() * h(False)",
        "p.k = 3",
    ),
    "keyword of a primitive": (
        "r = ferrule.Primitive('r'); r.def_abstract_eval(lambda x, q: x)\n"
        "r.def_lowering(lambda x, q: q.k * x)\ndef g(q): return r(1.0, q=q)",
        "p.k = 3",
    ),
    "kept by a callback": (
        "def g(q): return ferrule.pure_callback(lambda y: q.k * y, np.ones(()), 1.0)",
        "p = P(); p.k = 3",
    ),
}
for case, (source, change) in ARGUMENTS.items():
    CHANGES[case] = f"{OBJECTS}{source}\ndef f(x): return g(p) * x", change
X = np.array([1.0, 2.0])


def defined(source):
    namespace = {"__name__": __name__}
    exec(PRELUDE + source, namespace)
    return namespace


def uncompiled(f, x):
    with ferrule.disable_jit():
        return np.asarray(f(xp.asarray(x)))


@pytest.mark.parametrize("is_observed", [False, True])
@pytest.mark.parametrize("case", CHANGES)
def test_a_change_gives_the_new_result(case, is_observed, monkeypatch):
    monkeypatch.setenv("TEST_K", "2")
    source, change = CHANGES[case]
    namespace = defined(source)
    f = namespace["f"]
    compiled, old = jit(f), uncompiled(f, X)
    if is_observed:  # as every trace but the first is
        compiled.lower(X)
        with monkeypatch.context() as patch:
            patch.setattr(Guards, "hold", lambda self: False)
            compiled.lower(X)
    assert np.allclose(compiled(X), old) and np.allclose(compiled(X), old)
    exec(change, namespace)
    assert not np.allclose(uncompiled(f, X), old)
    assert np.allclose(compiled(X), uncompiled(f, X))


@pytest.mark.parametrize(
    "run",
    [
        lambda f: jit(f, backend="xla"),
        lambda f: jit(f, shapes=("n",)),
        lambda f: grad(jit(lambda x: (f(x) * x).sum() / 2)),
        lambda f: vmap(jit(f)),
    ],
)
def test_every_way_of_calling_sees_a_change(run):
    k, w = 2, np.ones(())
    f = run(lambda x: k * w * x)
    assert f(X).tolist() == f(X).tolist() == [2, 4]
    k = 3
    assert f(X).tolist() == [3, 6]
    w[...] = 2
    assert f(X).tolist() == [6, 12]


def test_a_static_argument_that_is_changed():
    class Model:
        rate, time = 2, 0

        @functools.partial(jit, static_argnums=0)
        def step(self, state):
            traces.append(1)
            return self.rate * state.time

    traces, model, state = [], Model(), collections.namedtuple("State", "time")(1.0)
    for model.time in range(3):
        assert model.step(state) == 2
    model.rate = 3
    assert (model.step(state), len(traces)) == (3, 2)


def test_a_method_of_an_argument_reads_a_name():
    @tree_util.register_dataclass
    @dataclasses.dataclass
    class Particle:
        speed: float

        def energy(self):
            return mass * self.speed**2

    f, mass = jit(lambda particle: particle.energy()), 1
    assert f(Particle(2.0)) == 4
    mass = 3
    assert f(Particle(2.0)) == 12


def test_a_module_that_is_imported_inside(monkeypatch):
    settings = types.ModuleType("model_settings")
    monkeypatch.setitem(sys.modules, "model_settings", settings)

    @jit
    def f(x):
        from model_settings import k

        return k * x

    for settings.k in (2, 3):
        assert f(1.0) == settings.k


def test_an_installed_package_counts_if_it_makes_operations(tmp_path):
    namespace = {"k": 2}
    file = str(tmp_path / "site-packages" / "model.py")
    exec(compile("def f(x): return k * x", file, "exec"), namespace)
    f = jit(namespace["f"])
    for namespace["k"] in (2, 3):
        assert f(1.0) == namespace["k"]


def test_reflection_sees_a_librarys_numbers_and_does_not_search_the_library(tmp_path):
    def module(name, **attributes):
        made = types.ModuleType(name)
        vars(made).update(attributes, __file__=str(tmp_path / "site-packages" / f"{name}.py"))
        return made

    internals = module("internals", calls=0)
    library, name, traces = module("library", k=2, internals=internals), "k", []
    f = jit(lambda x: traces.append(1) or getattr(library, name) * x)
    for library.k in (2, 3):
        for internals.calls in range(3):
            assert f(1.0) == library.k
    assert len(traces) == 2


def test_a_corrected_rule_reaches_the_derivative_of_a_compiled_function():
    square = ferrule.primitive("()->()")(lambda x: x * x)
    square.def_jvp(lambda p, t: (square(*p), p[0] * t[0]))
    f = jit(lambda x: square(x))
    assert grad(f)(3.0) == 3
    square.def_jvp(lambda p, t: (square(*p), 2 * p[0] * t[0]))
    assert grad(f)(3.0) == 6


def test_a_keyword_of_a_primitive_is_read_when_it_is_called():
    scale = ferrule.primitive("()->()")(lambda x, k: x * k[0])

    def f(x, k):
        first = scale(x, k=k)
        k[0] = 2.0
        return first, scale(x, k=k)

    assert jit(lambda x: f(x, [1.0]))(1.0) == jit(lambda x: f(x, np.ones(1)))(1.0) == (1, 2)


def test_code_compiled_ahead_refuses_to_be_stale():
    k = 2
    compiled = jit(lambda x: k * x).lower(1.0).compile()
    assert compiled(1.0) == compiled(1.0) == 2
    k = 3
    with pytest.raises(RuntimeError, match=r"test_guards.py:\d+: .* has changed .* Lower it again"):
        compiled(1.0)


# Each has `traces` count, and then changes something that the trace did not read.
HARMLESS = {
    "same value": ("k = 0.5, 'a'\ndef g(x): return k[0] * x", "k = float('0.5'), 'A'.lower()"),
    "other item": ("p = {'k': 2, 'n': 0}\ndef g(x): return p['k'] * x", "p['n'] += 1"),
    "other attribute": (
        "class P: k = 2; n = 0\np = P()\ndef h(q): return q.k\ndef g(x): return h(p) * x.copy()",
        "p.n += 1",
    ),
    "only the shape": ("w = np.ones(2)\ndef g(x): return x / len(w) * w.shape[0]", "w += 1"),
    "own count": ("n = 0\ndef g(x):\n global n; n += 1\n return x", "c(np.ones(3))"),
    "count that is reset": ("n = [0]\ndef g(x):\n n[0] += 1\n return x", "n[0] = 0"),
    "item of an argument": (
        "p = {'k': 2, 'n': 0}\ndef h(q): return q.get('k', 1)\ndef g(x): return h(p) * x",
        "p['n'] += 1",
    ),
    "attribute that another object shares": (
        "class P: k = 2; t = 0\np = P(); S = collections.namedtuple('S', 't')\n"
        "def h(q, s): return q.k * s.t\ndef g(x): return h(p, S(x))",
        "p.t += 1",
    ),
    "field of a dataclass": (
        "@dataclasses.dataclass\nclass P:\n n: int\n def __call__(s, x): return x\ng = P(0)",
        "g.n += 1",
    ),
    "bound by a partial": (
        "p = {'k': 2, 'n': 0}\ng = functools.partial(lambda x, q: q['k'] * x, q=p)",
        "p['n'] += 1",
    ),
    "state of the same layout": (
        "u = xp.ones(2)\ndef g(x): return x / len(u) / u.shape[0] + xp.zeros_like(u)",
        "u = 2 * u",
    ),
    "state with the same grid": (
        "S = collections.namedtuple('S', 'dx t'); s = S(0.1, 0)\ndef g(x): return x / s.dx",
        "s = s._replace(t=s.t + 1)",
    ),
    "other element": ("w = np.ones(3)\ndef g(x): return x * (w[1] - w[0])", "w[2] += 1"),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_was_not_read_may_change(case):
    source, change = HARMLESS[case]
    namespace = defined(f"traces = []\n{source}\nc = jit(lambda x: traces.append(x.shape) or g(x))")
    for _ in range(3):
        namespace["c"](X)
        exec(change, namespace)
    assert namespace["traces"].count((2,)) == 1


@pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger has Python's hook")
def test_a_branch_that_is_not_taken_costs_one_trace():
    traces, params = [], xp.ones(2)

    @jit
    def step(given=None):
        traces.append(1)
        return 2 * (params if given is None else given)

    for _ in range(5):
        params = step(params)
    assert (params[0], len(traces)) == (32, 2)
    assert step()[0] == 64


def test_a_static_argument_with_its_own_equality():
    @dataclasses.dataclass(unsafe_hash=True)
    class Model:
        rate: int
        calls: int = dataclasses.field(default=0, compare=False)

    traces, model = [], Model(2)
    f = jit(lambda model: traces.append(1) or model.rate, static_argnums=0)
    for model.calls in range(3):
        assert f(model) == f(Model(2)) == 2
    assert len(traces) == 1
    model.rate = 3
    assert (f(model), f(Model(2)), f(model)) == (3, 2, 3)


def test_what_only_a_callback_reads_may_change():
    traces, seen, sink, state = [], [], [], types.SimpleNamespace(batch=0.0, calls=0)

    def count(x):
        state.calls += len(seen)

    def keep(into, x):
        into.append(x)

    @jit
    def f(x):
        traces.append(1)
        debug.callback(count, x)
        debug.callback(seen.append, x)
        debug.callback(functools.partial(keep, sink), x)
        y = io_callback(lambda: np.float64(state.batch), x)
        return y + pure_callback(lambda x: x * state.batch, x, x)

    for state.batch in (1.0, 2.0, 3.0):
        assert f(1.0) == 2 * state.batch
    assert (len(traces), len(sink), state.calls) == (1, 3, 3)


def test_a_function_that_is_both_traced_and_called_back():
    k = 2.0

    def g(x):
        return k * x

    f = jit(lambda x: g(x) + pure_callback(g, x, x))
    assert f(1.0) == 4
    k = 3.0
    assert f(1.0) == 6


LARGE = "w = np.ones((100, 100)); box = types.SimpleNamespace(w=w, all=[w])\n"
PASSED_ON = [
    "def g(x): return w @ x",
    "def g(x): return w.T @ x / len(w) * w.shape[0]",
    "def g(x): return np.dot(box.w, x)",
    "def g(x): return xp.asarray(w)[3] * x",
    "def h(a, x):\n b = a\n return b @ x\ndef g(x): return h(w, x)",
    "def h(a, x): return (a @ x).sum()\ndef g(x): return grad(h, 1)(w, x)",
    "def g(x): return lax.scan(lambda c, r: (c + r[0] + w @ x, None), x, (w, w))[0]",
    "def g(x): return vmap(lambda r: r @ x)(w)",
    "h = jit(lambda x: w @ x)\ndef g(x): return h(x) + h(x)",
    "class P:\n def h(s, x): return s.w @ x\np = P(); p.w = w\ndef g(x): return p.h(x)",
    "w = np.asfortranarray(w)\ndef g(x): return w @ x + w.T @ x",
    "w = w.astype(int)\ndef g(x): return w @ x",
    "h = ferrule.custom_jvp(lambda x: w @ x); h.defjvps(lambda t, y, x: w @ t)\ng = h",
]
READ_AS_WELL = [
    "def g(x): return w.sum() * x",
    "def g(x): return w @ x / w.sum()",
    "def g(x): return w @ x + (2 * w) @ x",
    "def g(x): return w @ x + w[3]",
    "def g(x):\n t = w.T\n return w @ x * t.max()",
    "def g(x):\n first, *rest = w\n return w @ x + rest[2]",
    "def g(x): return w @ x + sum(box.all)[3]",
    "def g(x): return w @ x + box.all[x.ndim - 1].max()",
    "def h(): return w\ndef g(x): return w @ x + h().max()",
    "def h(v): return w @ v\ndef g(x): return h(x) + h(np.ones(100))",
    "def g(x):\n v = np.ones(100)\n for _ in range(2): v = w @ v + x\n return v",
    "def g(x): return w @ x * float(xp.max(w))",
    "h = jit(lambda x: w.max() * x); h(np.ones(100))\ndef g(x): return w @ x + h(x)",
    "def g(x): return xp.dot(w, x / np.linalg.norm(w))",
    "import concurrent.futures as futures\ndef h(): return w.max()\n"
    "def g(x): return w @ x * futures.ThreadPoolExecutor(1).submit(h).result()",
]


@pytest.mark.parametrize("source", PASSED_ON + READ_AS_WELL)
def test_one_element_of_a_large_array(source):
    namespace = defined(
        f"{LARGE}traces = []\n{source}\nc = jit(lambda x: traces.append(1) or g(x))"
    )
    g, compiled, x = namespace["g"], namespace["c"], np.ones(100)
    for value in (1, 5, 7):
        namespace["w"][3, 7] = value
        assert np.allclose(compiled(x), uncompiled(g, x))
        assert np.allclose(ferrule.jvp(compiled, (x,), (x,))[0], uncompiled(g, x))
    if sys.gettrace() is None:
        assert len(namespace["traces"]) == (1 if source in PASSED_ON else 3)


def test_a_large_buffer_that_the_trace_itself_rewrites():
    w = np.ones(10_000)

    def f(x):
        w[:] = 1
        first = (x * w).sum()
        w[:] = 2
        return first, (x * w).sum()

    assert jit(f)(1.0) == (10_000, 20_000)


def test_a_large_array_that_is_kept_from_a_trace_stays_usable():
    w = np.ones(10_000)
    table = functools.cache(lambda: xp.asarray(w))
    assert jit(lambda x: (x * table()).sum())(1.0) == table().sum() == 10_000


def test_a_large_array_that_is_passed_on_is_not_kept_twice():
    w = np.ones(10**6)
    f = jit(lambda i: xp.asarray(w)[i])
    jit(lambda i: xp.asarray(X)[i])(0)
    tracemalloc.start()
    f(0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < w.nbytes / 2


def test_a_debugger_keeps_its_hook():
    w, before = np.ones(10_000), sys.gettrace()
    f = jit(lambda x: (x * w).sum())

    def hook(frame, event, argument):
        return None

    sys.settrace(hook)
    try:
        f(1.0)
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)
    w[5] = 2
    assert f(1.0) == 10_001


def test_threads_that_trace_and_run_the_same_code():
    w, settings = np.ones(10_000), {"k": 2}

    def model(settings, x):
        time.sleep(0.001)
        return settings["k"] * (w * x).sum()

    functions = [jit(lambda x: model(settings, x)) for _ in range(4)]
    calls = [call for f in functions for call in (f, functools.partial(model, {"k": 2}))]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: call(1.0), calls)) == [20_000] * 8
    settings["k"] = 3
    assert [f(1.0) for f in functions] == [30_000] * 4


def test_a_table_of_another_library():
    namespace = {"__name__": "tables", "np": np}
    source = """
class Table:
    def __init__(self): self._store = {"blocks": [np.ones(2)]}
    def __array__(self, dtype=None, copy=None): return self._store["blocks"][0]
    def put(self, column): self._store["blocks"][0] = column
"""
    module = types.ModuleType("tables")
    module.__file__ = "/lib/site-packages/tables.py"
    exec(compile(source, module.__file__, "exec"), namespace)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tables", module)
        table = namespace["Table"]()
        f = jit(lambda x: x * xp.asarray(table))
        assert f(1.0).tolist() == [1, 1]
        np.asarray(table)[0] = 2
        assert f(1.0).tolist() == [2, 1]
        table.put(np.zeros(2))
        assert f(1.0).tolist() == [0, 0]


def test_a_bridged_function_sees_a_change():
    k, w = 2.0, np.ones(2, np.float32)
    f = ferrule.bridges.to_jax(lambda x: k * w * x)
    assert f(1.0).tolist() == [2, 2]
    k, w[0] = 3.0, 2
    assert f(1.0).tolist() == [6, 3]
