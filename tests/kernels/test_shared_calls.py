import re

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._devices.cuda_device import cuda_device
from chunkplan._kernels.cuda import cuda_source
from chunkplan._kernels.cuda.groups import groups_of
from tests.support import nvrtc
from tests.support.kernels import interpreted, kernels_in, program_of
from tests.support.reference import noise

TEXT = """
@kernel
def halvings(x):
    for i in range(20):
        if x < 1:
            break
        x /= 2
    return i

@kernel
def plain(x):
    return x * x

@kernel
def twice(x):
    return halvings(x) if x > 60 else 100 * halvings(x[1] * 3)

@kernel
def ignoring(x, unused=1):
    return halvings(x) + 1

@kernel
def unlike(x):
    return ignoring(x, 2) + ignoring(x[1], x)

@kernel
def once(x):
    return halvings(x) + plain(x) + plain(x[1])
"""
KERNELS, DATA = kernels_in(TEXT), noise((4, 50), float)


def variant_of(name):
    return groups_of(program_of([KERNELS[name]()], DATA))[0].variant


@pytest.mark.skipif(nvrtc.library() is None, reason="NVRTC is not installed")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_a_shared_helper_is_one_function_with_two_calls(architecture):
    for shares, counts in [(True, (1, 2)), (False, (0, 0))]:
        source = cuda_source(variant_of("twice"), shares_calls=shares)
        status, log, ptx = nvrtc.compiled(source, architecture)
        assert status == 0, log
        assert (ptx.count(".func"), len(re.findall(r"\bcall\b", ptx))) == counts


def test_a_kernel_with_no_such_helper_has_one_variant(emulated_gpu, make_engine):
    variant, engine = variant_of("once"), make_engine("cuda")
    assert cuda_source(variant, shares_calls=True) == cuda_source(variant)
    p, compiles = cp.Pipeline(DATA, [KERNELS["once"]()], engine=engine), engine.stats().compiles
    emulated_gpu.launches.clear()
    p.read()
    assert (engine.stats().compiles - compiles, len(emulated_gpu.launches)) == (1, 1)
    assert "calls to" not in str(p.explain())


@pytest.mark.parametrize("winner", ["shared", "inline"])
def test_both_variants_are_timed_once_and_the_winner_is_kept(
    emulated_gpu, make_engine, monkeypatch, tmp_path, winner
):
    def variants():
        return ["shared" if "__noinline__" in each else "inline" for each in emulated_gpu.launches]

    monkeypatch.setenv("CHUNKPLAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        emulated_gpu.cuda,
        "get_elapsed_time",
        lambda *_: 1.0 if variants()[-1:] == [winner] else 3.0,
    )
    expected = interpreted(TEXT, "twice", DATA)
    p = cp.Pipeline(DATA, [KERNELS["twice"]()], engine=make_engine("cuda"))
    assert "whichever is faster" in str(p.explain())
    np.testing.assert_array_equal(p.read(), expected)
    assert {"shared", "inline"} <= set(variants()[-3:])
    assert variants()[-1] == winner
    assert f"calls to halvings: {winner} (timed: " in str(p.explain())

    # As in another process: only the disk remembers.
    cuda_device.cache_clear()
    p = cp.Pipeline(DATA, [KERNELS["twice"]()], engine=make_engine("cuda"))
    emulated_gpu.launches.clear()
    np.testing.assert_array_equal(p.read(), expected)
    assert variants() == [winner]


def test_timing_does_not_count_voxels_twice(on_device, monkeypatch, tmp_path):
    monkeypatch.setenv("CHUNKPLAN_CACHE_DIR", str(tmp_path))
    p = cp.Pipeline(DATA, [KERNELS["twice"]()], engine=on_device)
    assert p.reduce() == interpreted(TEXT, "twice", DATA).sum()


def test_calls_that_differ_in_an_unused_argument_share_a_helper(on_device):
    result = cp.Pipeline(DATA, [KERNELS["unlike"]()], engine=on_device).read()
    np.testing.assert_array_equal(result, interpreted(TEXT, "unlike", DATA))


def test_on_the_cpu_helpers_stay_inline(engine):
    report = str(cp.Pipeline(DATA, [KERNELS["twice"]()], engine=engine).explain())
    assert report.count("calls to") == 1
    assert "calls to halvings: inline, as always on the CPU" in report
