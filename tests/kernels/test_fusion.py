import dataclasses
import inspect
from collections import OrderedDict

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._kernels import cache, ir
from chunkplan._kernels.cuda import cuda_source
from chunkplan._kernels.cuda.groups import Variant, groups_of
from tests.support.kernels import program_of
from tests.support.probes import Gate, maximum, probe
from tests.support.reference import noise

DATA = noise((5, 12, 14))


@cp.kernel
def times(x, gain=1.0):
    return x * gain


@cp.kernel
def pair_sum(x):
    unused = x[0, 5]  # noqa: F841
    return x + x[0, 1]


@cp.kernel
def same(x):
    return x


@cp.kernel
def looks_but_ignores(x):
    total, ignored = 0, 0
    for i in range(3):
        total += x
        ignored += x[i, 1]
    return total if True else ignored


@cp.kernel
def seven(x):
    return 7


def dispatches(chain, data=DATA, **options):
    return ["+".join(group.ops) for group in cp.Pipeline(data, chain, **options).explain().groups]


CHAINS = [
    ([ops.Scale(2), ops.Clip(0, 99), times(3), ops.Threshold(9)], ["scale+clip+times+threshold"]),
    ([ops.Gaussian(1), times(2), ops.Cast("uint8")], ["gaussian+times+cast"]),
    ([times(2), pair_sum(), times(2)], ["times", "pair_sum+times"]),
    ([ops.Median(2), ops.Invert(), ops.Erode(2)], ["median+invert", "erode"]),
    # Steps that do nothing never split a dispatch.
    ([same(), pair_sum()], ["pair_sum"]),
    ([ops.Scale(1, 0), times(1), ops.Clip(), ops.Gamma(1), pair_sum()], ["pair_sum"]),
    ([ops.Cast("float32"), ops.Cast("uint16"), ops.Cast("uint8"), ops.Erode(2)], ["erode"]),
    ([ops.Gaussian(0), ops.Mean(1), ops.Gaussian(1)], ["gaussian"]),
    ([times(2), ops.Gaussian(0), ops.Median(1), times(2)], ["times+times"]),
    ([times(2), looks_but_ignores()], ["times+looks_but_ignores"]),
    ([ops.Gaussian(1), seven()], ["seven"]),
    ([ops.Clip(0, 255), pair_sum()], ["pair_sum"]),
    ([ops.Cast("uint16"), ops.Scale(1, 0), ops.Downsample(2), times(2)], ["downsample+times"]),
    ([times(2), ops.Downsample(1), times(2)], ["times+times"]),
    ([ops.Cast("int8"), pair_sum()], ["cast", "pair_sum"]),
]


@pytest.mark.parametrize(("chain", "expected"), CHAINS)
def test_the_report_is_what_is_launched(emulated_gpu, make_engine, chain, expected):
    p = cp.Pipeline(DATA, chain, engine=make_engine("cuda"))
    assert dispatches(chain) == expected
    emulated_gpu.launches.clear()
    p.read()
    steps = [step for node in p.node.upstream[1:] for step in node.steps_at(0)]
    launched = [group for step in steps for group in groups_of(step.program)]
    assert emulated_gpu.launches == [cuda_source(group.variant) for group in launched]
    assert sum(len(g.passes) for g in launched) == sum(g.passes for g in p.explain().groups)
    assert len(p.explain().dropped) == len(chain) - "+".join(expected).count("+") - 1


@pytest.mark.parametrize("chain", [chain for chain, _ in CHAINS])
def test_fused_unfused_and_op_by_op_are_identical(make_engine, chain):
    expected = DATA
    for op in chain:
        expected = cp.Pipeline(expected, [op], engine=make_engine()).read()
    for fuse in (True, False):
        result = cp.Pipeline(DATA, chain, 8, engine=make_engine(fuse=fuse)).read()
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_pointwise_chain_is_one_pass_and_follows_a_filter_for_free():
    def passes(*chain):
        return [group.passes for group in cp.Pipeline(DATA, chain).explain().groups]

    tail = [ops.Scale(2), ops.Clip(0, 99), ops.Threshold(9)]
    assert passes(*tail) == [1]
    assert passes(ops.Gaussian(1), *tail) == passes(ops.Gaussian(1)) == [3]


def test_dead_reads_add_no_halo():
    assert (pair_sum().halo, looks_but_ignores().halo) == ((0, 1), 0)


def test_each_dispatch_says_why_it_starts(make_engine):
    class Kept(ops.Scale):
        name, cache = "kept", True

    chain = [times(2), pair_sum(), ops.Mean(3), maximum(1), Kept(2), times(2), ops.Downsample(2)]
    report = cp.Pipeline(DATA, [*chain, probe(Gate(), batch=2)]).explain()
    lines, _ = inspect.findsource(inspect.getmodule(dispatches) or dispatches)
    line = lines.index("    return x + x[0, 1]\n") + 1
    assert [group.why for group in report.groups] == [
        None,
        f"pair_sum reads neighbours of what times computes, at {__file__}, line {line}",
        "mean reads neighbours of what pair_sum computes",
        "max is opaque: it is not a kernel",
        "kept follows max, which is opaque",
        "times is in a new stage, so the result of kept is held",
        "downsample changes the grid",
        "probe is opaque: it is not a kernel",
    ]
    assert "3. mean (3 passes)\n   mean reads neighbours" in str(report)
    unfused = cp.Pipeline(DATA, [times(2), times(3)], engine=make_engine(fuse=False)).explain()
    assert [(g.why, g.passes) for g in unfused.groups] == [(None, 1), ("fusion is turned off", 1)]


def templates(chain):
    return [each.template for each in program_of(chain, DATA).passes]


def edited(value):
    return [
        *(ops.Gaussian(value), ops.Scale(value, value - 1), ops.Gamma(value / 2)),
        *(ops.Mean(round(value) + 2), ops.Median(round(value) + 4), ops.TopHat(round(value) + 2)),
        *(times(value), ops.Threshold(value)),
    ]


def test_dragging_any_slider_compiles_nothing_and_builds_no_ir(
    make_engine, device, monkeypatch, tmp_path
):
    # Kernels that an earlier test or run has compiled would hide a new variant.
    monkeypatch.setenv("CHUNKPLAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_ready", OrderedDict())
    engine, first = make_engine(device), templates(edited(0.6))
    cp.Pipeline(DATA[:2, :3], edited(0.6), engine=engine).read()
    compiles = engine.stats().compiles
    assert compiles
    monkeypatch.setattr(ir.hashlib, "blake2b", hash_all_but_nodes(ir.hashlib.blake2b))
    for value in (1, 1.3):
        assert all(a is b for a, b in zip(templates(edited(value)), first, strict=True))
        cp.Pipeline(DATA[:2, :3], edited(value), 2, engine=engine).read()
    assert engine.stats().compiles == compiles


def hash_all_but_nodes(real):
    def blake2b(*arguments, **options):
        assert inspect.currentframe().f_back.f_code is not ir.make.__code__
        return real(*arguments, **options)

    return blake2b


def test_dragging_a_sigma_down_to_nothing_needs_few_variants():
    sigmas = np.linspace(0, 30, 301)
    assert len({t.key for s in sigmas for t in templates([ops.Gaussian(s), times(2)])}) == 4


def test_fusing_and_lowering_leave_a_template_as_it_was():
    (template,) = templates([ops.Cast("int8")])
    before = [(node, node.op, node.sources) for node in ir.walk([template.root])]
    cuda_source(Variant.direct(template))
    (longer,) = templates([times(2), ops.Cast("uint8"), ops.Cast("int8"), times(2)])
    cuda_source(Variant.direct(longer))
    assert templates([ops.Cast("int8")]) == [template]
    assert [(node, node.op, node.sources) for node in ir.walk([template.root])] == before
    for frozen in (template, template.root):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, dataclasses.fields(frozen)[0].name, None)


def test_a_very_long_chain_needs_no_recursion():
    (template,) = templates([ops.Scale(1.5, 1)] * 600)
    assert cuda_source(Variant.direct(template)).count(" * v") == 600


def test_a_node_is_never_taken_for_a_truth_value():
    with pytest.raises(TypeError, match="use select"):
        max(ir.load(0, ir.UINT8), ir.const(3, ir.UINT8))
