"""Seeded random kernels: chains against NumPy, and control flow against Python."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest

import chunkplan as cp
from tests.support.kernels import interpreted, kernels_in
from tests.support.reference import noise

# Each form in a kernel, and in NumPy.
FORMS = [
    *((f"({{}} {sign} {{}})",) * 2 for sign in "+-*+-"),
    ("({} / (abs({}) + 1.5))",) * 2,
    ("math.sqrt(abs({} - {}))",) * 2,
    ("min({}, {})", "np.minimum({}, {})"),
    ("max({}, {})", "np.maximum({}, {})"),
    ("({0} if {0} * gain < {1} else {1} % 7)", "np.where({0} * gain < {1}, {0}, {1} % 7)"),
]


def formula(draw, depth, reads_neighbours):
    if not depth:
        offsets = f"[{draw.randint(-2, 2)}, {draw.randint(-2, 2)}]"
        voxel = "x" + offsets * (reads_neighbours and draw.random() < 0.5)
        scale = draw.choice(["gain", "0.3", "1", "-2"])
        return f"({voxel} * {scale})", f"({voxel.replace('x[', 'near[')} * {scale})"
    parts = [formula(draw, depth - 1, reads_neighbours) for _ in range(2)]
    return tuple(form.format(*both) for form, *both in zip(draw.choice(FORMS), *parts, strict=True))


class Shifted:
    def __init__(self, array, mode):
        self._padded, self._shape = np.pad(array, [(0, 0), (2, 2), (2, 2)], mode), array.shape

    def __getitem__(self, offsets):
        y, x = (slice(2 + o, 2 + o + n) for o, n in zip(offsets, self._shape[1:], strict=True))
        return self._padded[:, y, x]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_chain_equals_numpy_to_the_bit(make_engine, device, seed):
    draw, chain = random.Random(seed), []
    data = noise((2, 11, 39), draw.choice(["uint8", "int16", "float32", "float64"]), seed)
    padding, mode = draw.choice([("edge", "edge"), ("zero", "constant")])
    x = data.astype(np.float64 if data.dtype == np.float64 else np.float32)
    for _ in range(4):
        ours, theirs = formula(draw, 2, reads_neighbours=draw.random() < 0.4)
        gain = draw.uniform(-1, 1)
        chain.append(kernels_in(f"@kernel\ndef f(x, gain):\n    return {ours}")["f"](gain))
        names = {"np": np, "math": SimpleNamespace(sqrt=np.sqrt), "near": Shifted(x, mode)}
        x = eval(theirs, names | {"x": x, "gain": gain})
    for fuse in (True, False)[: 1 + (seed < 2)]:
        chunks = [draw.randint(1, side) for side in data.shape]
        p = cp.Pipeline(data, chain, chunks, padding, engine=make_engine(device, fuse=fuse))
        np.testing.assert_array_equal(p.read(), x, strict=True)


def statements(draw, depth, counters, calls):
    def number():
        atoms = ["a", "b", "c", "x", "x[1]", "x[-1, 0]", "2", "0.5", *counters, *counters]
        first, second = draw.choice(atoms), draw.choice(atoms)
        forms = ["{} + {}", "{} - {}", "{} * 0.25 + {}", "min({}, {})", "{} % 5 - {}", *calls]
        return draw.choice(forms).format(first, second)

    lines = []
    inner = functools.partial(statements, draw, depth - 1, calls=calls)
    for _ in range(draw.randint(2, 3)):
        test = f"if {number()} > {draw.randint(-3, 9)}:"
        choice = draw.choice(["set", "set", "leave", *["if", "for", "for"] * (depth > 0)])
        if choice == "set":
            lines.append(f"{draw.choice('abc')} {draw.choice(['=', '+='])} {number()}")
        elif choice == "leave":
            ways = [f"return {number()}", *["break", "continue"] * 2 * bool(counters)]
            lines += [test, f"    {draw.choice(ways)}"]
        elif choice == "if":
            lines += [test, *inner(counters), "else:", *inner(counters)]
        else:
            counter = f"i{depth}"
            span = draw.choice(["3", "int(x) % 4", "4, 0, -2", "n", f"int(b) % 3, {depth + 2}"])
            lines += [f"for {counter} in range({span}):", *inner([*counters, counter])]
    return [f"    {line}" for line in lines]


def program(seed):
    draw, text = random.Random(seed), ""
    for name, depth, calls in [("g", 1, []), ("f", 3, ["g(x, 2) + {}", "g(x[1]) - {}"])]:
        body = "\n".join(statements(draw, depth, [], calls))
        text += f"@kernel\ndef {name}(x, n: int = 3):\n    a, b, c = 0, x, 1.5\n{body}\n"
        text += "    return a + b * 3 - c\n"
    return text


@pytest.mark.parametrize("seed", range(10))
def test_random_control_flow_equals_python(on_device, seed):
    text, data = program(seed), noise((3, 21), float, seed) // 8 - 3
    expected = interpreted(text, "f", np.pad(data, 2, "edge"))[2:-2, 2:-2]
    result = cp.Pipeline(data, [kernels_in(text)["f"]()], engine=on_device).read()
    np.testing.assert_array_equal(result, expected, err_msg=text)
