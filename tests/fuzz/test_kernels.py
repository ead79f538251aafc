"""Any function that Python accepts becomes a kernel, or is refused with its line."""

import re
import textwrap
import warnings

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

import chunkplan as cp
from chunkplan._kernels.language import FUNCTIONS
from tests.support.fuzzing import examples, result_or_refusal, words
from tests.support.kernels import kernels_in

HEAD = """\
TABLE, BIG = ([1],), np.uint64(2**64 - 1)
@kernel
def near(x, w=2):
    return x[0, 1] * w
@kernel
def looped(x, turns: int = 2):
    total = 0
    for i in range(turns):
        total += x
    return total
@kernel
"""
NUMBERS = words("x x x a a n g on 0 1 -1 2 0.5 True x[1] x[-1,0] 63 64 1e999 1e308 5e-324 2**62")
NUMBERS += ["9223372036854775807", "(-9223372036854775807 - 1)", "math.nan", "int(x)", "(x > 1)"]
OTHERS = words("i b BIG TABLE f near math np.pi None ... 'a' 1j [x] (x,) x.real x[:] x[()] x[n]")
OTHERS += ["(b := x)", "(lambda: x)", "f'{x}'", "(yield)", "near(*x)", "near(**x)", "TABLE(x)"]
OTHERS += ["0x" + "f" * 5000, "9**9**9"]
SIGNS = words("+ - * / // % ** & | ^ << >> < <= == != > and or")
CALLED = [f"{each.__module__}.{each.__name__}".removeprefix("builtins.") for each in FUNCTIONS]
CALLED += ["near", "looped"] * 5
RARELY = st.integers(0, 24).map(lambda n: n == 24)


@st.composite
def expressions(draw, depth=2):
    if draw(RARELY):
        return draw(st.sampled_from(OTHERS))
    if not depth or draw(st.integers(0, 3)) == 0:
        return draw(st.sampled_from(NUMBERS))
    sign, name = draw(st.sampled_from(SIGNS)), draw(st.sampled_from(CALLED))
    forms = [f"({{}} {sign} {{}})"] * 4 + [f"{name}({{}})"] * 2 + [f"{name}({{}}, {{}})"]
    forms += ["({} if {} else {})", "(-{})", "(~{})", "(not {})", "x[{}]", "max({}, {})"]
    form = draw(st.sampled_from(forms))
    return form.format(*(draw(expressions(depth - 1)) for _ in range(form.count("{}"))))


SIMPLE = ["a = {}", "a += {}", "b = {}", "a, b = {}, a", "x = {}", "n = {}", "return {}"]
ODD = ["{}", "del a", "a: int", "a = b = {}", "global z", "*a, b = {}, 1", "a @= {}", "raise {}"]
BLOCKS = ["if {}:", "if {}:", "for i in range({}):", "for i in range(3):", "for a in range(n):"]
BLOCKS += ["for i in range({}, 4, {}):"]


@st.composite
def statements(draw, depth=2, in_loop=False):
    lines = []
    for _ in range(draw(st.integers(1, 2))):
        forms = SIMPLE + BLOCKS * (depth > 0) + ["break", "continue"] * in_loop
        form = draw(st.sampled_from(ODD if draw(RARELY) else forms))
        lines.append(form.format(*(draw(expressions(1)) for _ in range(form.count("{}")))))
        if form in BLOCKS:
            inner = statements(depth - 1, in_loop or form.startswith("for"))
            lines.append(textwrap.indent(draw(inner), "    "))
            if form.startswith("if") and draw(st.booleans()):
                lines += ["else:", textwrap.indent(draw(inner), "    ")]
    return "\n".join(lines)


@st.composite
def functions(draw):
    default = draw(st.sampled_from(["2", "2", "0", "-1", "2**63", "np.int8(3)", "True", "0.5"]))
    voxel = draw(st.sampled_from(["x", "x", "x: int", "x: np.ones(2)", "x, /"]))
    body = f"a = 0\n{draw(statements())}\nreturn {draw(expressions())}"
    head = f"def f({voxel}, n: int = {default}, *, g=1.5, on=False):\n"
    return head + textwrap.indent(body, "    ")


VALID = """\
def f(x, n: int = 2):
    a, b = 0, x [ 0 , 1 ]
    for i in range ( -1 , 2 ):
        if x [ i ] > b and not a >= n:
            continue
        for j in range ( n ):
            a += near ( x [ i , 0 ] ) // 2 + looped ( b , 3 )
            if a > 9:
                break
        b = max ( b , math.sqrt ( abs ( a ) ) )
    return a if int ( x ) & 1 else b ** 2
"""
# Only the body changes, since Python runs the signature.
WORDS = [each.span() for each in re.finditer(r"[\w.]+|[-+*/<>=&]+", VALID) if each.start() > 21]


@st.composite
def altered(draw):
    text = VALID
    spans = draw(st.sets(st.sampled_from(WORDS), min_size=1, max_size=2))
    for start, stop in sorted(spans, reverse=True):
        is_sign = not re.match(r"\w|-\d", text[start:stop])
        new = draw(st.sampled_from(SIGNS if is_sign else NUMBERS + OTHERS + CALLED[-20:]))
        text = text[:start] + new + text[stop:]
    return text


def check(text, dtype, engine):
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        try:
            compile(text, "text", "exec")
        except SyntaxError:
            assume(False)
        with result_or_refusal():
            try:
                op = kernels_in(HEAD + text)["f"]
            except cp.ChunkplanError as error:
                assert re.match(r"<cell \d+>, line \d+: ", str(error))  # noqa: PT017
                raise
            pipeline = cp.Pipeline(np.zeros((4, 5, 6), dtype), [op()], engine=engine)
            assert pipeline.plan().stages
            pipeline.explain()


DTYPES = st.sampled_from(["float32", "uint8", "int64", "uint64", "float64", "bool"])


@examples(50)
@given(text=functions(), dtype=DTYPES)
def test_functions_from_the_grammar(engine, text, dtype):
    check(text, dtype, engine)


@examples(20)
@given(text=altered(), dtype=DTYPES)
def test_a_kernel_with_words_changed(engine, text, dtype):
    check(text, dtype, engine)
