"""What a kernel means, against Python running the same text."""

import math
import re
import subprocess
import sys
from typing import Annotated

import numpy as np
import pytest
from pydantic import Field
from scipy import ndimage, special

import chunkplan as cp
from tests.support.fuzzing import without_hanging
from tests.support.kernels import interpreted, kernels_in
from tests.support.reference import noise

PROGRAMS = '''
LIMIT = 4

@kernel
def branches(x, knee=7):
    """A docstring."""
    if x < -5:
        return -1
    elif 0 <= x < knee and not x == 3:
        y = x * 2
    else:
        y: float = x / 3 if x > 20 or x < 0 else 9
    y -= 1
    return y or 0.25

@kernel
def escape(x, turns=30):
    re, im = 0.0, 0.0
    for i in range(turns):
        re, im = re * re - im * im + x / 40, 2 * re * im + x[1] / 60
        if re * re + im * im > LIMIT:
            break
    return i

@kernel
def search(x):
    total = 0
    for i in range(int(x), -3, -2):
        if i % 3 == 0:
            continue
        for j in range(1, i):
            if j * i > 90:
                return total + j / 8
            if j > 6:
                break
            total += j
        total += 0.5
    return -total

@kernel
def guarded(x):
    total = 0
    if 0 < x < 9:
        # Where x is 0 or large, this loop would not end in a lifetime.
        for i in range(int(x ** 3 + (1e18 if x <= 0 or x >= 9 else 0))):
            total += i & 3
    return total

@kernel
def window(x):
    best = x
    for dy in range(-1, 2):
        for dx in range(-2 - dy, 2):
            best = max(best, x[dy, dx] - abs(dx))
    return best

@kernel
def integers(x, by: int = -3):
    n = int(x * 1.5)
    return n // by + 10 * (n % by) + (n << 2 ^ ~n >> 1 | 5) + n**2 + x // 2.5 + x % -4 + (n > 2)

@kernel
def skipping(x, seed=12345):
    total = (int(x) * 1103515245 + seed) % 256
    for i in range(-4, 5):
        if x[i // 3, i % 3 - 1] > 0:
            weight = i
        else:
            continue
        total += weight
    return total

@kernel
def zeros(x):
    return 2 * math.copysign(1, (x - 6) % 3) + math.copysign(1, -x + 0.0)

@kernel
def bits(n: int, width):
    total = 0
    for k in range(width):
        total += n >> k & 1
    return total

@kernel
def set_bits(x):
    return bits(int(x), 4) + bits(int(x[1]), 7)

@kernel
def slope(x, step: int = 1):
    return x[0, 1] - x[0, -1] * step

@kernel
def count(x, most: int, by=1.0):
    for i in range(most):
        if x * by < i:
            return i
    return most

@kernel
def row_total(x):
    total = 0.0
    for i in range(3):
        total += x[i]
    return total

@kernel
def calls(x, flag: bool = True):
    total = slope(x, step=2) + slope(x[1, 0]) + count(x, 9) * count(x[-1, 0], most=5, by=0.5)
    for i in range(2):
        total += row_total(x[i, 0]) + (count(total, i + 4) if flag else 0)
    return total + row_total(x) + round(x / 2) + math.floor(x / 3) + min(x, 3, x[1])
'''
KERNELS = kernels_in(PROGRAMS)
DATA = noise((6, 41), float) / 2 - 15


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("branches", {"knee": 9.5}),
        ("escape", {}),
        ("search", {}),
        ("guarded", {}),
        ("window", {}),
        ("integers", {}),
        ("integers", {"by": -1}),
        ("skipping", {}),
        ("zeros", {}),
        ("set_bits", {}),
        ("calls", {}),
        ("calls", {"flag": False}),
    ],
)
def test_a_kernel_means_what_python_does(on_device, name, parameters):
    expected = interpreted(PROGRAMS, name, np.pad(DATA, 6, "edge"), **parameters)[6:-6, 6:-6]
    for chunks in (None, (4, 3)):
        p = cp.Pipeline(DATA, [KERNELS[name](**parameters)], chunks, engine=on_device)
        np.testing.assert_array_equal(p.read(), expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_functions_equal_numpy_s(on_device, dtype):
    twins = {"gamma": special.gamma, "lgamma": special.gammaln, "pow": np.power}
    twins |= {"erf": special.erf, "erfc": special.erfc}
    of_one = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh"
    of_one += " tanh asinh acosh atanh erf erfc gamma lgamma fabs floor ceil trunc degrees radians"
    calls = [(name, "x") for name in f"{of_one} isnan isinf isfinite".split()]
    calls += [(name, "x, y") for name in ("pow", "atan2", "hypot", "fmod", "copysign")]
    lines = "".join(f"    if n == {i}: return math.{n}({a})\n" for i, (n, a) in enumerate(calls))
    every = kernels_in(f"@kernel\ndef f(x, n: int, y=1.7):\n{lines}    return 0")["f"]
    data = np.array([-2.5, -0.7, 0.1, 0.6, 1.5, 7, 20, np.nan], dtype)
    for i, (name, arguments) in enumerate(calls):
        with np.errstate(invalid="ignore"):
            expected = (twins.get(name) or getattr(np, name))(*[data, 1.7][: len(arguments)])
        result = cp.Pipeline(data, [every(n=i)], engine=on_device).read()
        np.testing.assert_allclose(result, expected, rtol=16 * np.finfo(dtype).eps, err_msg=name)


def test_the_cpu_s_own_exp_log_and_pow_are_within_an_ulp_everywhere(engine):
    @cp.kernel
    def f(x, n: int):
        return math.exp(x) if n == 0 else math.log(x) if n == 1 else x ** x[1]

    odd = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-45, 88.7, -103, np.inf, -np.inf, np.nan]
    random = np.random.default_rng(0)
    bits = np.frombuffer(random.bytes(40_000), np.float32)
    pairs = np.float32([(a, b) for a in odd for b in odd]).ravel()
    data = np.concatenate([pairs, bits, random.normal(2, 9, 10_000).astype(np.float32)])
    with np.errstate(all="ignore"):
        x = data.astype(float)
        powers = [math.nan if v != v else v for v in np.power(x, np.append(x[1:], x[-1]))]
        for n, expected in enumerate([np.exp(x), np.log(x), powers]):
            result = cp.Pipeline(data, [f(n)], engine=engine).read()
            np.testing.assert_allclose(result, np.float32(expected), rtol=1.2e-7, atol=2e-45)


@cp.kernel
def relu(x, gain: float = 1.0):
    return max(x * gain, 0.0)


@cp.kernel
def pair_sum(x):
    return x + x[0, 1]


@pytest.mark.parametrize("padding", ["edge", "zero"])
def test_neighbours_are_padded_before_each_op(on_device, padding):
    data = noise((3, 9, 10), np.int16) - 60
    p = cp.Pipeline(data, [pair_sum(), relu(gain=2.0), pair_sum()], 4, padding, engine=on_device)
    mode = {"edge": "nearest", "zero": "constant"}[padding]
    once = ndimage.correlate1d(data.astype(np.float32), [0, 1, 1], mode=mode)
    expected = ndimage.correlate1d(np.maximum(2 * once, 0), [0, 1, 1], mode=mode)
    np.testing.assert_array_equal(p.read(), expected, strict=True)
    assert (pair_sum().halo, relu().halo) == ((0, 1), 0)


def test_offsets_are_spatial_first_and_may_reach_time(on_device):
    @cp.kernel
    def change(x):
        return x - x[-1, 0, 0]

    data = noise((4, 5, 3), np.uint16)
    result = cp.Pipeline(cp.open(data, "yxc"), [pair_sum()], engine=on_device).read()
    np.testing.assert_array_equal(result[:, :-1], data[:, :-1] + data[:, 1:])
    result = cp.Pipeline(cp.open(data, "tyx"), [change()], engine=on_device).read()
    np.testing.assert_array_equal(result[1:], np.diff(data.astype(int), axis=0))
    with pytest.raises(cp.ChunkplanError, match=r"line \d+: change reads .* 3 axes, but .* yx"):
        cp.Pipeline(data[0], [change()])


def test_a_result_s_dtype_and_kind_follow_what_is_returned(on_device):
    @cp.kernel
    def keep(x, label: int = 0):
        return x if x >= label else 0

    @cp.kernel
    def border(x):
        return x != x[1]

    labels = np.array([1, 2**62, 2**62 + 1, 2**64 - 1, 2**64 - 1], np.uint64)
    source = cp.open(labels, kind="label")
    p = cp.Pipeline(source, [keep(2**62 + 1)], engine=on_device)
    np.testing.assert_array_equal(p.read(), labels * np.uint64([0, 0, 1, 1, 1]), strict=True)
    assert p.info().kind == "label"
    p = cp.Pipeline(source, [border()], engine=on_device)
    np.testing.assert_array_equal(p.read(), np.uint8([1, 1, 1, 0, 0]), strict=True)
    assert p.info().kind == "mask"


LABEL_KERNELS = """
@kernel
def eroded(x):
    for i in range(-1, 2):
        if x[i] != x:
            return 0
    return x

@kernel
def greatest(x):
    best = 0
    for i in range(2):
        best = max(best, x[i])
    return best

@kernel
def relabelled(x, old=2**24 + 3, new=2**24 + 5):
    if x < 10:
        return 1 if x > 5 else 2
    return new if x == old else x
"""


@pytest.mark.parametrize("name", ["eroded", "greatest", "relabelled"])
def test_labels_stay_exact_through_loops_literals_and_parameters(on_device, name):
    labels = np.uint32([3, 7, *[2**24 + 1] * 3, 2**24 + 3, 0])
    op = kernels_in(LABEL_KERNELS)[name]()
    p = cp.Pipeline(cp.open(labels, kind="label"), [op], engine=on_device)
    expected = interpreted(LABEL_KERNELS, name, labels).astype(np.uint32)
    np.testing.assert_array_equal(p.read(), expected, strict=True)
    assert p.info().kind == "label"


def test_a_parameter_that_the_dtype_cannot_hold_does_not_wrap(engine):
    op = kernels_in(LABEL_KERNELS)["relabelled"](old=20, new=-300)
    assert cp.Pipeline(np.uint8([20, 30]), [op], engine=engine).read().tolist() == [-300, 30]


def test_min_and_max_pass_nan_on_from_either_side(on_device):
    @cp.kernel
    def f(x, floor=0.0):
        return min(x[1], max(floor, x))

    data = np.float32([1, 5, np.nan, -3, 2, 2])
    for floor in (1.5, np.nan):
        expected = np.minimum(np.append(data[1:], 2), np.maximum(floor, data))
        np.testing.assert_array_equal(
            cp.Pipeline(data, [f(floor)], engine=on_device).read(), expected
        )


def test_nothing_traps(on_device):
    @cp.kernel
    def divide(x):
        return int(x) // int(x[1]) + int(x) % int(x[1]) + (1 << int(x[1]))

    data = np.array([7, 0, np.nan, -1e30, -1, 64])
    result = cp.Pipeline(data, [divide()], engine=on_device).read()
    assert result.tolist() == [1, 1, 0, -(2.0**63), 62, 1]


def test_parameters_are_validated_fields():
    @cp.kernel
    def f(x, n: int, *, gain=2, low: Annotated[float, Field(ge=0)] = 0, turns=3):
        """Says what it does."""
        for _ in range(turns):
            x = x * gain + n + low
        return x

    assert dict(f(4, gain=2.5)) == {"n": 4, "gain": 2.5, "low": 0.0, "turns": 3}
    assert (f.name, f.__doc__) == ("f", "Says what it does.")
    for parameters in ({}, {"n": 2**63}, {"n": 1, "turns": 1.5}, {"n": 1, "low": -1}):
        with pytest.raises(cp.ChunkplanError, match=rf"f: {list(parameters or 'n')[-1]} "):
            f(**parameters)


@pytest.mark.parametrize(
    ("body", "line", "reason"),
    [
        ("while x > 1:\n    x /= 2\nreturn x", 1, "while is not allowed"),
        ("y = 1\nreturn np.sqrt(x)", 2, "use math.sqrt"),
        ("print(x)\nreturn x", 1, "`print` cannot be called"),
        ("return [x]", 1, r"`\[x\]` is not allowed"),
        ("return 'x'", 1, "str values are not allowed"),
        ("return x.real", 1, "no attributes"),
        ("return x[0, k]", 1, "`k` is not a constant"),
        ("return x[int(x)]", 1, "not a constant"),
        ("return x[0.5]", 1, "not a constant whole number"),
        ("return x[1:3]", 1, "1 to 5 offsets"),
        ("for i in range(k):\n    x = x[i]\nreturn x", 2, "is computed"),
        ("y = x * 2\nreturn y[0, 1]", 2, "`y` is computed"),
        ("x[0] = 1\nreturn x", 1, "cannot be assigned to"),
        ("if x > 0:\n    return x", 1, "no return"),
        ("if x > 0:\n    y = 1\nreturn y", 3, "y may not have a value"),
        ("for i in range(k):\n    y = i\nreturn y", 3, "y may not have a value"),
        ("for i in range(2):\n    if x: continue\n    y = i\nreturn y", 4, "y may not have"),
        ("return x / 2**64", 1, "write it as a float"),
        ("for i in (1, 2):\n    x += i\nreturn x", 1, "goes over a range"),
        ("for i in range(x):\n    pass\nreturn x", 1, "range takes whole numbers"),
        ("for i in range(0, 3, 0):\n    pass\nreturn x", 1, "cannot be 0"),
        ("for i in range(3):\n    pass\nelse:\n    x = 1\nreturn x", 1, "for with else"),
        ("return x & 1", 1, r"use int\(\)"),
        ("return x is None", 1, "'is' and 'in'"),
        ("return f(x)", 1, "recursion"),
        ("return later(x)", 1, "later is not defined"),
        ("return np", 1, "`np` cannot be used"),
        ("return max(x)", 1, "takes 2 or more"),
        ("return helper(x, 1, 2)", 1, "too many positional"),
        ("return x, x", 1, "single numbers"),
        ("return x * 1j", 1, "complex values"),
        ("return x\nimport os", 2, "`import os` is not allowed"),
        ("if False:\n    assert x\nreturn x", 2, "`assert x` is not allowed"),
        ("return", 1, "needs a value"),
        ("yield x", 1, "not allowed"),
    ],
)
def test_anything_else_is_refused_with_its_place_and_reason(body, line, reason):
    head = "@kernel\ndef helper(x):\n    return x\n@kernel\ndef f(x, k: int = 1):\n"
    with pytest.raises(cp.ChunkplanError, match=rf"<cell \d+>, line {5 + line}: .*{reason}"):
        kernels_in(head + re.sub(r"(?m)^", "    ", body))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("@kernel\ndef f(): return 1", "first parameter must be the voxel"),
        ("@kernel\ndef f(x, *rest): return 1", r"\*args"),
        ("@kernel\ndef f(x, halo=1): return 1", "halo is reserved"),
        ("@kernel\ndef f(x, mode='a'): return 1", "mode must be a float"),
        ("@kernel\ndef f(x, n: int = 0.5): return 1", "default to match"),
        ("@kernel\nasync def f(x): return 1", "not a plain def"),
        ("kernel(lambda x: x)", "write it with def"),
        ("kernel(np.sqrt)", "made from a function"),
        ("exec('def f(x): return x')\nkernel(f)", "no source to read"),
    ],
)
def test_a_function_that_cannot_be_a_kernel_says_why(text, reason):
    with pytest.raises(cp.ChunkplanError, match=reason):
        kernels_in(text)


def test_outside_numbers_are_those_of_the_definition(engine):
    def adding(amount):
        @cp.kernel
        def add(x):
            return x + amount

        return add()

    results = [cp.Pipeline(np.zeros(1), [adding(n)], engine=engine).read()[0] for n in (1, 2.5)]
    assert results == [1, 2.5]


CONSOLE = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("import numpy as np, chunkplan as cp")
for gain in (2, 3):
    shell.run_cell(f"@cp.kernel\\ndef f(x):\\n    return {gain} * x[1]", store_history=True)
    shell.run_cell("print(cp.Pipeline(np.arange(3), [f()], engine=cp.Engine('cpu')).read())")
"""


def test_a_kernel_can_be_defined_and_redefined_in_ipython(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    output = subprocess.check_output([sys.executable, "-c", CONSOLE], text=True)
    assert output.splitlines() == ["[2. 4. 4.]", "[3. 6. 6.]"]


DOUBLING = "@kernel\ndef h0(x):\n    return x + 1\n" + "".join(
    f"@kernel\ndef h{i + 1}(x):\n    return h{i}(h{i}(x))\n" for i in range(40)
)
ELIFS = "".join(f"    elif x > {i}: return {i}\n" for i in range(500))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (DOUBLING, "over 20,000 steps"),
        (f"@kernel\ndef f(x):\n    if x < 0: return 0\n{ELIFS}    return x", "nested too deeply"),
        ("@kernel\ndef f(x):\n    return x + 9**9**9", "must fit in 64 bits"),
        ("@kernel\ndef f(x, n=2**63):\n    return x + n", "default of n must fit in 64 bits"),
    ],
    ids=["helpers", "branches", "a power", "a default"],
)
def test_a_kernel_that_is_too_large_is_refused(text, reason):
    with without_hanging(), pytest.raises(cp.ChunkplanError, match=reason):
        kernels_in(text)
