"""A short kernel cannot make tracing take long."""

import pytest

import chunkplan as cp
from tests.support.fuzzing import without_hanging
from tests.support.kernels import kernels_in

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
