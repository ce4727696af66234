"""What the driver is asked, what NVRTC makes, and what mistakes with CUDA kernels look like."""

import functools
import struct
import subprocess
import sys
from pathlib import Path

import jaxlib
import numpy as np
import pytest
from foreign.support import assert_close, normal
from jax.extend.mlir import serialize_portable_artifact
from xla.recording_driver import (
    INVALID_VALUE,
    OUT_OF_RESOURCES,
    STREAM,
    recording_driver,  # noqa: F401
)
from xla.test_cuda_kernels import SOURCE, a_thread_an_item, adding, running_sum

import ferrule
from ferrule import foreign, vmap
from ferrule.backends.xla.custom_calls import driver, frames
from ferrule.foreign import nvrtc

xla = functools.partial(ferrule.jit, backend="xla")
X, K = normal(2, 3, 9), np.arange(3, dtype=np.int32)
COPY = "__global__ void copy(int64_t batch, const double *x, double *y) { *y = %s; }"
HERE = r"test_cuda_launches.py:\d+: "
IN_CONTEXT = ["cuStreamGetCtx", "cuCtxPushCurrent_v2"]


@pytest.fixture
def recorded(request):
    return request.getfixturevalue("recording_driver")


def copy(source=COPY % "*x", symbol="copy", signature="()->()", **options):
    return foreign.cuda(source, symbol, signature, **{"launch": a_thread_an_item} | options)


def added(add):
    return lambda x: add(x, K, scale=0.25, shift=-2)


def text_for(platform, f, *arguments):
    return xla(f).lower(*arguments).as_text(platform=platform)


def test_the_structures_are_those_of_xlas_header():
    names = {
        frames.Buffer: "Buffer",
        frames.Args: "Args",
        frames.Attrs: "Attrs",
        frames.Array: "Array",
        frames.CallFrame: "CallFrame",
        frames.ApiVersion: "Api_Version",
        frames.Metadata: "Metadata",
        frames.MetadataExtension: "Metadata_Extension",
        frames.ErrorCreateArgs: "Error_Create_Args",
        frames.StreamGetArgs: "Stream_Get_Args",
        frames.Api: "Api",
    }
    facts = {
        f"offsetof(XLA_FFI_{name}, {member})": getattr(structure, member).offset
        for structure, name in names.items()
        for member, _ in structure._fields_
        if member != "not_used"
    }
    facts |= {
        "offsetof(XLA_FFI_Rets, rets)": frames.Args.args.offset,
        "offsetof(XLA_FFI_Rets, size)": frames.Args.size.offset,
        "offsetof(XLA_FFI_Metadata_Extension, extension_base.type)": frames.Extension.type.offset,
        "XLA_FFI_Extension_Metadata": frames.METADATA_EXTENSION,
        "XLA_FFI_Error_Code_UNKNOWN": frames.UNKNOWN_ERROR,
        "XLA_FFI_DataType_TOKEN": frames.TOKEN,
        "XLA_FFI_API_MAJOR": frames.API_MAJOR,
        "XLA_FFI_API_MINOR": frames.installed_minor_version(),
    }
    for name in "S8 S16 S32 S64 U8 U16 U32 U64 F16 BF16 F32 F64 C64 C128".split():  # noqa: SIM905
        facts[f"bytes[XLA_FFI_DataType_{name}]"] = int(name.lstrip("SUBFC")) // 8
    header = Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"
    source = (
        f'#include "{header}"\nint bytes[] = {{{str(frames.ELEMENT_BYTES)[1:-1]}}};\n'
        f"int facts(int64_t *y) {{ {''.join(f'*y++ = {fact};' for fact in facts)} return 0; }}"
    )
    found = foreign.c(source, "facts", f"->({len(facts)})", dtype="int64")()
    assert dict(zip(facts, found.tolist(), strict=True)) == facts


def test_a_launch_has_xlas_stream_the_users_shape_and_every_argument(recorded):
    asked = []
    add = adding(launch=lambda batch, n: asked.append((batch, n)) or ((batch, 3), (1, 4), 96))
    f = xla(vmap(added(add)))
    f(X).block_until_ready()
    recorded.calls.clear()
    assert_close(f(X), X + 0.25 * K[:, None] - 2)
    assert recorded.calls == [*IN_CONTEXT, "cuLaunchKernel", "cuCtxPopCurrent_v2"]
    *launch, (batch, x, k, y, *values) = recorded.launches[-1]
    assert (asked, launch) == ([(6, 9)], ["add_to", (6, 3, 1), (1, 4, 1), 96, STREAM])
    assert x == y != k
    assert [batch, *values] == list(map(struct.pack, "qqfb", [6, 9, 0.25, -2]))


def test_each_function_keeps_the_code_for_its_own_kind_of_gpu(recorded):
    def kernel_of(f):
        f(X).block_until_ready()
        return recorded.last_kernel

    add = adding()
    first, second = xla(added(add)), xla(added(add))
    own = kernel_of(first)
    recorded.capability = (7, 5)
    assert kernel_of(second) != own == kernel_of(first)


def test_nothing_is_launched_for_empty_arrays(recorded):
    f = xla(added(adding()))
    assert [f(x).shape for x in (X[:0], X[..., :0])] == [(0, 3, 9), (2, 3, 0)]
    assert not recorded.launches


@pytest.mark.parametrize(("effect", "launches"), [(False, 0), (True, 2)])
def test_only_an_effect_is_launched_for_nothing(recorded, effect, launches):
    f = added(adding(effect=effect))
    xla(lambda x: (f(x), f(x), x)[2])(X).block_until_ready()
    assert len(recorded.launches) == launches


def test_a_host_kernels_copies_are_on_the_stream(recorded):
    @ferrule.primitive("(n),()->(n)", vectorized=True)
    def scale(x, k):
        recorded.calls.append("kernel")
        return x * k[..., None]

    assert_close(xla(scale)(X, K), X * K[:, None])
    # The first copy is of the run's number.
    before = [*IN_CONTEXT, *["cuMemcpyDtoHAsync_v2"] * 3, "cuStreamSynchronize"]
    after = ["cuMemcpyHtoDAsync_v2", "cuStreamSynchronize", "cuCtxPopCurrent_v2"]
    assert recorded.calls == [*before, "kernel", *after]


@pytest.mark.parametrize(
    "failing", [*IN_CONTEXT, "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize", "cuMemcpyHtoDAsync_v2"]
)
def test_a_failed_copy_raises(recorded, failing):
    f, recorded.failing = xla(ferrule.primitive("(n)->(n)")(np.sort)), {failing: INVALID_VALUE}
    if failing == "cuStreamSynchronize":
        recorded.enqueue = lambda *copy: None  # a stream that has failed copies nothing
    try:
        with pytest.raises(RuntimeError, match=HERE + "CUDA failed.*CUDA_ERROR_INVALID_VALUE"):
            f(X)
    finally:
        vars(recorded).pop("enqueue", None)
    recorded.failing = {}
    assert_close(f(X), np.sort(X))


def test_a_refused_launch_raises_at_the_kernels_line(recorded):
    recorded.failing = {"cuLaunchKernel": OUT_OF_RESOURCES}
    with pytest.raises(RuntimeError, match=HERE + ".*launch of add_to.*OUT_OF_RESOURCES"):
        xla(added(adding()))(X)


def test_the_module_is_well_formed_without_a_driver(monkeypatch):
    monkeypatch.setattr(driver, "current", None)
    running, sort = running_sum(), ferrule.primitive("(n)->(n)")(np.sort)
    f = ferrule.value_and_grad(lambda x: (running(x, reverse=False) * sort(X)).sum())
    text = text_for("cuda", f, X)
    assert (text.count("@ferrule_on_stream"), text.count("@ferrule_with_copies")) == (2, 1)
    assert "test_cuda_launches.py" in text
    assert serialize_portable_artifact(text, "1.3.0")  # this parses and verifies it


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_source_compiles_to_cubin(architecture):
    cubin = running_sum().cubin(architecture)
    assert cubin[:4] == b"\x7fELF" and struct.unpack_from("<H", cubin, 18) == (190,)  # EM_CUDA
    assert architecture.encode() in cubin and b"slow_square" in cubin


@pytest.mark.parametrize(
    ("preamble", "value"),
    [
        ("typedef long int64_t;", "*x"),
        ("#include <cstdint>\n#include <cmath>", "std::sqrt(M_PI) + INFINITY + std::int8_t(NAN)"),
        ("#include <cuda_runtime.h>\n#include <float.h>", "DBL_EPSILON * FLT_MAX"),
    ],
)
def test_the_usual_headers(preamble, value):
    assert copy(f"{preamble}\n{COPY % value}").cubin()


def test_builds_are_cached_until_something_changes(tmp_path, monkeypatch):
    builds, compile = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *given: builds.append(0) or compile(*given))
    file, header = tmp_path / "my kernel.cu", tmp_path / "inner.h"
    file.write_text('#include "outer.h"\nextern "C" ' + COPY % "VALUE + MORE")
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    cubins = []
    for value, more in [(1, 0), (1, 0), (2, 0), (2, 5)]:
        header.write_text(f"#define VALUE {value}")
        cubins.append(copy(file, flags=[f"-DMORE={more}"]).cubin())
    assert (len(builds), len(set(cubins)), cubins[0]) == (2 * 3, 3, cubins[1])  # each has a probe


def launched(returned):
    return lambda: text_for("cuda", copy(launch=lambda batch: returned), X)


def only_for(platform):
    p = ferrule.Primitive("lonely")
    p.def_abstract_eval(lambda x: x)
    p.def_lowering(lambda x: x, platform=platform)
    return p


ON_THE_CPU = r'copy has no way to run on the platform "cpu".*"cuda".*backend="xla"'
MISTAKES = [
    (lambda: copy(COPY % "oops"), RuntimeError, r'NVRTC.*\n.*\(1\): error: identifier "oops"'),
    (
        lambda: copy("template <class T>" + COPY % "T::oops", "copy<int>"),
        RuntimeError,
        r"NVRTC.*\n.*error",
    ),
    (lambda: copy(flags=["--no-such-flag"]), RuntimeError, r"NVRTC.*\n.*--no-such-flag"),
    (lambda: copy(flags="-G"), TypeError, "flags must be a list"),
    (lambda: copy("kernel.cu"), TypeError, "pathlib.Path"),
    (lambda: copy(Path("no such file.cu")), FileNotFoundError, "cannot be read"),
    (lambda: copy(COPY % "1" + "\0"), ValueError, "zero byte"),
    (lambda: copy(symbol="paste"), LookupError, "no kernel 'paste'"),
    (lambda: copy(SOURCE + "__device__ int v;", "&v"), LookupError, "no kernel '&v'"),
    (lambda: copy(signature="(n)->(n)"), TypeError, r"\n.*\*result0, int64_t n\)\n.*double \*\)"),
    (lambda: copy(COPY.replace("int64_t", "int") % 1), TypeError, r"\n.*\n.*copy\(int32_t, const"),
    (lambda: copy(launch=(1, 1)), TypeError, "launch="),
    (launched(8), TypeError, r"returned 8. Return \(grid, block\)"),
    (launched((1.5, 1)), TypeError, "an integer"),
    (launched((1, (1, 1, 1, 1))), TypeError, "up to three"),
    (launched((1, (64, 64))), ValueError, "1024 threads"),
    (launched(((1, 70_000), 1)), ValueError, "65535"),
    (launched((-1, 1)), ValueError, "Keep the grid"),
    (launched((0, 64)), ValueError, "no thread would write"),
    (lambda: copy()(X), NotImplementedError, ON_THE_CPU),
    (lambda: copy()(np.ones(5000)), NotImplementedError, ON_THE_CPU),
    (lambda: ferrule.jit(copy())(X), NotImplementedError, ON_THE_CPU),
    (lambda: xla(copy())(X), NotImplementedError, ON_THE_CPU),
    (lambda: text_for("tpu", copy(), X), NotImplementedError, 'copy.*platform "tpu"'),
    (lambda: text_for("cuda", only_for("tpu"), X), NotImplementedError, 'lonely.*platform "cuda"'),
    (
        lambda: text_for("tpu", ferrule.primitive("(n)->(n)")(np.sort), X),
        NotImplementedError,
        'sort.*platform "tpu"',
    ),
    (lambda: driver._open("no such driver"), RuntimeError, r'pip install "ferrule\[cuda\]"'),
]


@pytest.mark.parametrize(("mistake", "kind", "text"), MISTAKES)
def test_mistakes(mistake, kind, text):
    with pytest.raises(kind, match=f"{HERE}.*{text}"):
        mistake()


def test_the_checker_says_what_it_could_not_check():
    p = ferrule.primitive("()->()")(np.positive)
    p.def_lowering(copy(), platform="cuda")
    with pytest.warns(UserWarning, match="lowering rule for cuda of positive was not checked"):
        ferrule.testing.check_primitive(p, 1.0)


def test_a_missing_extra_names_the_install_command():
    program = (
        "import sys; sys.modules['cuda'] = None; import ferrule\n"
        "ferrule.foreign.cuda('', 'f', '()->()', launch=print)"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install "ferrule[cuda]"' in run.stderr


def test_an_unknown_option_is_refused():
    with pytest.raises(TypeError, match=r"unexpected keyword .*stream"):
        copy(stream=0)
