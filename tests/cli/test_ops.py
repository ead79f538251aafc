import enum
import json
import math

import numpy as np
import pytest
from pydantic import Field

import chunkplan as cp
from chunkplan import ops
from tests.support.packages import installed

SETTINGS = ("halo", "overlap", "slots", "batch", "buckets", "devices")


class Mode(enum.Enum):
    FAST = "fast"


class Segmenter(cp.Op):
    """Segment nuclei.

    More than the summary.
    """

    halo = (0, 8, 8)
    buckets = (1, np.int64(32))
    device = "any"
    most: float = math.inf
    mode: Mode = Mode.FAST


class Plain(cp.Op):
    radius: int

    @property
    def halo(self):
        return self.radius


@cp.kernel
def pair_sum(x):
    return x + x[1, -2]


class Unusual(cp.Op):
    batch = 20
    buckets = (1, 8, 32)
    dtype: object = np.float32
    twice: int = Field(default_factory=lambda others: 2 * others["dtype"]().itemsize)


class Broken(cp.Op):
    buckets = 8


def installed_ops(folder, *names):
    return installed(folder, "chunkplan.ops", {name: f"{__name__}:{name}" for name in names})


def refuse(constant):
    pytest.fail(f"{constant} is not JSON")


def listed(run):
    code, out, _ = run("ops", "--json")
    assert code == 0
    return {op["name"]: op for op in json.loads(out, parse_constant=refuse)}


def test_the_json_lists_every_built_in_op(run):
    found = listed(run)
    assert len(found) == len(ops.__all__) - 1
    assert [found["scale"][key] for key in SETTINGS] == [0, 0, None, None, [], ["cpu", "cuda"]]
    assert found["gaussian"]["halo"] == "varies"
    parameters = [(p["name"], p["required"], p["default"]) for p in found["gaussian"]["parameters"]]
    assert parameters[:2] == [("sigma", True, None), ("truncate", False, 4.0)]


def test_other_packages_ops_show_how_they_batch(run, tmp_path):
    with installed_ops(tmp_path, "Plain", "pair_sum", "Segmenter"):
        *_, plain, kernel, model = listed(run).values()
        table = run("ops")[1]
    assert [model[key] for key in SETTINGS] == [[0, 8, 8], 0, 1, 32, [1, 32], ["cpu", "cuda"]]
    assert [each["default"] for each in model["parameters"]] == ["inf", "fast"]
    assert model["summary"] == "Segment nuclei."
    assert [plain[key] for key in SETTINGS] == ["varies", 0, None, 1, [], ["cpu"]]
    assert kernel["halo"] == list(pair_sum().halo) == [1, 2]
    assert "most=inf, mode=fast" in table


def test_the_table_has_a_row_per_op(run):
    rows = [" ".join(line.split()) for line in run("ops")[1].splitlines()]
    assert "op parameters halo overlap slots batch buckets devices" in rows
    assert "threshold low, high=none 0 0 auto auto - cpu, cuda" in rows


def test_unusual_defaults_are_listed_and_a_broken_op_is_skipped(run, tmp_path):
    built_in = listed(run)
    with installed_ops(tmp_path, "Broken", "Unusual"):
        (unusual,) = (op for name, op in listed(run).items() if name not in built_in)
        _, out, error = run("ops")
    assert [each["default"] for each in unusual["parameters"]] == ["float32", "varies"]
    assert unusual["batch"] == 8
    assert out.split()[-1] == "cpu"
    assert error == "skipped the op 'broken': its buckets must be a tuple, not 8\n"
