"""The kinds of step in a random program. Each adds a few lines that follow from the value `x`."""

from fuzz.builder import require

_NEAR_ZERO = "sin cos tan asin acos atan sinh cosh tanh asinh atanh exp exp2 expm1 log1p"
_NEAR_TWO = "sqrt log log2 log10 acosh reciprocal"
_SPECIAL = "erf erfc gammaln digamma i0e i1e ndtr"
_COMPARISONS = ["{x} == {y}", "{x} != {y}", "{x} < {y}", "{x} <= {y}", "{x} > {y}", "{x} >= {y}"]

# By the kinds of dtype that they take. `x` and `y` have one type.
FORMULAS = {
    "fc": [
        *(f"xp.{name}(unit({{x}}))" for name in _NEAR_ZERO.split()),
        *(f"xp.{name}(2 + unit({{x}}))" for name in _NEAR_TWO.split()),
        *["{x} + {y}", "{x} - {y}", "{x} * unit({y})", "{x} / (2 + unit({y}))"] * 4,
        "(2 + unit({x})) ** unit({y})",
        "unit({x}) ** 3 + {y} ** 0",
        "(2 + unit({x})) ** -2",
        "0.5 * {x} + 1",
        "xp.conj(-{x})",
        "abs({x})",
        "halve({x})",
        "lax.stop_gradient({x}) + {y}",
        "xp.where(xp.isfinite({x}), {x}, {y})",
        "{x} * (1 / (1 + xp.asarray({x}.size))).astype({x}.dtype)",
    ],
    "f": [
        *(f"special.{name}(2 + unit({{x}}))" for name in _SPECIAL.split()),
        *["xp.sin({x})", "xp.tanh({x})", "xp.exp(-{x} * {x})"] * 2,
        "nn.sigmoid({x})",
        "soft({x})",
        "on_host({x})",
        "xp.cbrt(2 + unit({x}))",
        "xp.logaddexp({x}, {y})",
        "xp.hypot({x}, 2 + unit({y}))",
        "xp.atan2({x}, 2 + unit({y}))",
        "xp.nextafter(lax.stop_gradient({x}), lax.stop_gradient({y}))",
        "xp.copysign({x}, {y} - 0.3137)",
        "xp.sign({x} - 0.3137)",
        "xp.where({x} > 0.3137, xp.log({x}), {y})",
        *(f"xp.{name}({{x}} * 1.37 + 0.113)" for name in ("floor", "ceil", "trunc", "round")),
        *(f"xp.{name}({{x}} + 0.113, 0.77)" for name in ("mod", "fmod", "floor_divide")),
    ],
    "iu": [
        *(f"{{x}} {sign} {{y}}" for sign in ("+", "-", "*", "//", "%")),
        "xp.fmod({x}, {y})",
        "{x} << ({y} % 70)",
        "{x} >> ({y} % 70)",
        "{x} ** ({y} % 4)",
        "abs(-{x}) * xp.sign({y})",
        "{x}.view('u' + str({x}.dtype.itemsize)).astype({x}.dtype) ** 2",
        "{x} + ramp({x}).astype({x}.dtype)",
    ],
    "biu": ["{x} & {y}", "{x} | {y}", "{x} ^ ~{y}", *_COMPARISONS],
    "biuf": ["xp.maximum({x}, {y})", "xp.minimum({x}, {y})", "xp.where({x} < {y}, {y}, {x})"],
}

# These take a `definite` matrix, and give what does not depend on a choice of signs or pivots.
MATRIX_FORMULAS = [
    "xp.linalg.cholesky({a})",
    "xp.linalg.solve({a}, {x})",
    "xp.linalg.inv({a})",
    "xp.linalg.slogdet({a})[1]",
    "xp.linalg.det({a} / {a}.shape[-1])",
    "linalg.solve_triangular({a}, {x}, lower=True)",
    "xp.linalg.eigvalsh({a})",
    "(lambda w, v: (v / w[..., None, :]) @ adjoint(v))(*xp.linalg.eigh({a}))",
    "xp.linalg.eigvals({a}).sum(-1)",
    "xp.linalg.svdvals({a})",
    "(lambda u, s, vh: u @ vh)(*xp.linalg.svd({a} + xp.triu({a}, 1), full_matrices=False))",
    "(lambda q, r: q @ xp.tril(r))(*xp.linalg.qr({a}))",
    "linalg.expm(-{a} / 4)",
    "linalg.sqrtm({a})",
]


def _groups(b):
    return b.choose.choices(list(FORMULAS), [10, 6, 3, 2, 2])[0]


def formula(b, x):
    own = [kinds for kinds in FORMULAS if x.kind in kinds]
    kinds = _groups(b)
    kinds = kinds if kinds in own or b.choose.random() < 0.4 else b.choose.choice(own)
    x, template = b.of_kind(x, kinds), b.choose.choice(FORMULAS[kinds])
    b.rounded(template.format(x=x, y=b.like(x) if "{y}" in template else None))


def converted(b, x):
    b.converted(x, b.choose.choice(b.dtypes))


def masked(b, x):
    mask = b.like(x, "bool") if b.choose.random() < 0.5 else f"ramp({x}) < 5"
    b.exact(f"xp.where({mask}, {x}, {b.like(x)})")


def _window(b, x):
    def one(size):
        known = size if isinstance(size, int) else 0
        margin, start = b.choose.randint(0, 2), b.choose.randrange(known or 1)
        choices = [":", f"{margin}:", f":{-margin or ''}", f"::{b.choose.choice([2, 3, -1, -2])}"]
        if known:
            choices += [f"{start}::{b.choose.choice([1, 2, -1])}", f"{start}"]
        return b.choose.choice(choices)

    require(x.ndim)
    return ", ".join(map(one, x.shape))


def _update(b, x, index):
    methods = ["set", "set", "add", "add", "multiply"] + ["min", "max"] * (x.kind != "c")
    method, update = b.choose.choice(methods), b.like(b.exact(f"{x}[{index}]"))
    if method == "multiply" and x.kind in "fc":
        update = b.rounded(f"1 + unit({update}) / 16")
    b.exact(f"{x}.at[{index}].{method}({update})", rounds=method in ("add", "multiply"))


def sliced(b, x):
    b.exact(f"{x}[{_window(b, x)}]")


def updated(b, x):
    _update(b, x, _window(b, x))


def indexed(b, x):
    axis = b.axis(x)
    size, before = x.shape[axis], ":, " * axis
    position = b.unknown(b.choose.choice([(), (), (3,), (19,), (70,), (2, 3), (0,)]))
    if not isinstance(size, int) or size == 0 or b.choose.random() < 0.2:
        place = f"{x}.at[{before}{b.exact(f'{position} % 40 - 20')}]"
        read = b.exact(f"{place}.get(mode='fill', fill_value=1)")
        if b.choose.random() < 0.5:
            b.rounded(f"{place}.add({b.like(read)}, mode='drop')")
        return
    if ", (), " in position and b.choose.random() < 0.4:
        width = b.choose.randint(1, size)
        start = b.exact(f"{position} % {size - width + 1}")
        index = f"{before}{start}:{start} + {width}"
    else:
        index = f"{before}{b.exact(f'{position} % {2 * size} - {size}')}"
    _update(b, x, index) if b.choose.random() < 0.6 else b.exact(f"{x}[{index}]")


def ragged(b, x):
    """An array whose length depends on values, brought back to a fixed shape."""
    require(x.ndim and x.kind != "b" and _is_filled(x, 0))
    mask = b.exact(f"{b.unknown(x.shape[:1])} % 3 > 0")
    # Ends that count from the end, or lie beyond it, are among them.
    start, stop = (b.exact(f"{b.unknown()} % {3 * x.shape[0]} - {x.shape[0]}") for _ in range(2))
    step = b.choose.choice([1, 1, 2, -1])
    index = b.choose.choice([mask, f"{start}:", f":{stop}", f"{start}:{stop}:{step}"])
    part, other = f"{x}[{index}]", f"{b.like(x)}[{index}]"
    choices = [
        f"(unit({part}) * unit({other})).sum(0, {x}.dtype)",
        f"{x}.at[{index}].set({other}[::-1])",
        f"{x}.at[{index}].add(unit({other}))",
        f"xp.concatenate([{part}, {other}, {x}])[:{x.shape[0]}]",
    ]
    b.rounded(b.choose.choice(choices))


def rearranged(b, x):
    if x.ndim == 0:
        b.exact(f"{x}[None]")
        return
    axis, margins = b.axis(x), [(b.choose.randint(0, 2), b.choose.randint(0, 2)) for _ in x.shape]
    choices = [
        f"xp.transpose({x}, {b.choose.sample(range(x.ndim), x.ndim)})",
        f"xp.roll({x}, {b.choose.randint(-3, 3)}, {axis})",
        f"xp.flip({x}, {axis})",
        f"{x}.ravel()",
        f"{x}.reshape({x}.shape[::-1])",
        f"xp.pad({x}, {margins})",
        f"xp.repeat({x}, 2, {axis})",
    ]
    if all(isinstance(size, int) and size for size in x.shape):
        choices.append(f"xp.pad({x}, {margins}, '{b.choose.choice(['edge', 'wrap'])}')")
    b.exact(b.choose.choice(choices))


def joined(b, x):
    pieces = ", ".join(map(str, [x] + [b.like(x) for _ in range(b.choose.randint(1, 4))]))
    if x.ndim < 3 and (x.ndim == 0 or b.choose.random() < 0.5):
        b.exact(f"xp.stack([{pieces}], {b.choose.randint(0, x.ndim)})")
    else:
        b.exact(f"xp.concatenate([{pieces}], {b.axis(x)})")


def _is_filled(x, axis):
    return isinstance(x.shape[axis], int) and x.shape[axis] > 0


def reduced(b, x):
    axis = b.axis(x)
    factors = f"(1 + unit({x}) / 64)" if x.kind in "fc" else x
    choices = [f"average({x}, {axis})", f"average({x}.ravel(), 0)"]
    if x.kind != "b":
        choices += [f"{x} - average({x}, {axis}, True)"] * 2
    if x.kind != "b" and x.shape_at(b.n)[axis] < 300:
        choices += [f"unit(xp.cumsum({x}, {axis}, {x}.dtype))"]
        choices += [f"xp.{name}({factors}, {axis}, {x}.dtype)" for name in ("prod", "cumprod")]
    if x.kind == "f" and _is_filled(x, axis):
        choices += [f"nn.softmax({x}, {axis})"] * 2
    b.rounded(b.choose.choice(choices))


def ordered(b, x):
    x, axis = b.of_kind(x, "biuf"), b.axis(x)
    choices = [f"xp.sort({x}, {axis})", f"xp.argsort({x}, {axis})", f"{x}.max({axis}, initial=0)"]
    if _is_filled(x, axis):
        choices += [f"{x}.{name}({axis})" for name in ("max", "min", "argmax", "argmin")]
    b.exact(b.choose.choice(choices))


def product(b, x):
    require(x.ndim and x.kind != "b" and x.size_at(b.n) < 40_000)
    columns = b.choose.choice(["", 1, 3, 17, 33])
    other = b.like(b.exact(f"xp.zeros(({x}.shape[-1], {columns}), {x}.dtype)"))
    scale = f" / {x.shape_at(b.n)[-1] + 1}" if x.kind in "fc" else ""
    choices = [f"{x} @ unit({other})"] * 2
    if x.ndim > 1 and x.size_at(b.n) * x.shape_at(b.n)[-2] < 10**6:
        choices += [f"{x} @ unit({b.like(x)}).mT"]
    b.rounded(b.choose.choice(choices) + scale)


def factorised(b, x):
    x = b.of_kind(x, "fc")
    require(x.ndim >= 2 and x.dtype != "float16" and x.size_at(b.n) < 2000)
    require(_is_filled(x, -2) and _is_filled(x, -1) and x.shape[-2] < 10)
    b.rounded(b.choose.choice(MATRIX_FORMULAS).format(a=b.rounded(f"definite({x})"), x=x))


def signal(b, x):
    x, axis = b.of_kind(x, "fc"), b.axis(x)
    require(_is_filled(x, axis) and x.dtype != "float16")
    choices = [f"xp.fft.{name}({x}, axis={axis}, norm='ortho')" for name in ("fft", "ifft")]
    if x.kind == "f":
        choices.append(f"lax.complex({x}, {b.like(x)})")
        choices.append(f"xp.fft.irfft(xp.fft.rfft({x}, axis={axis}) * 1j, {x.shape[axis]}, {axis})")
    if x.ndim == 1 and x.shape[0] < 300:
        choices.append(f"xp.convolve({x}, unit({b.like(x)})[:5], 'same')")
    if x.kind == "f" and x.ndim == 2 and _is_filled(x, 0) and _is_filled(x, 1) and x.shape[0] < 20:
        kernel = f"unit({b.like(x)})[None, :, :3] / {3 * x.shape[0]}"
        choices += [f"lax.conv({x}[None], xp.concatenate([{kernel}] * 2), (1,), 'SAME')[0]"] * 3
    b.rounded(b.choose.choice(choices))


def drawn(b, x):
    x = b.of_kind(x, "f")
    sampler = b.choose.choice(["uniform", "normal"])
    b.rounded(f"{x} * random.{sampler}(random.key({b.unknown()}), {x}.shape, {x}.dtype)")


STEPS = [formula] * 7 + [updated, indexed, rearranged, reduced] * 2
STEPS += [ragged]
STEPS += [converted, masked, sliced, joined, ordered, product, product, factorised, signal, drawn]
