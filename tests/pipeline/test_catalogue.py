import sys

import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._pipeline.catalogue import all_ops, parse_op
from tests.support.networks import convolutions
from tests.support.reference import noise

FILES = {
    "extra_ops.py": "import chunkplan as cp\n@cp.kernel\ndef twice(x, Plus=0):\n return 2*x + Plus",
    "raising_ops.py": "import a_missing_dependency",
    "exiting_ops.py": "raise SystemExit(3)",
    "extra-1.dist-info/METADATA": "Name: extra\nVersion: 1",
    "extra-1.dist-info/entry_points.txt": """[chunkplan.ops]
raising = raising_ops:Op
exiting = exiting_ops:Op
number = math:pi
gaussian = extra_ops:twice
Twice = extra_ops:twice
""",
}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    all_ops.cache_clear()
    yield
    all_ops.cache_clear()
    sys.modules.pop("extra_ops", None)


def test_another_package_adds_ops_and_broken_ones_are_skipped(installed, engine):
    assert parse_op("gaussian:2") == ops.Gaussian(2)
    assert "extra_ops" not in sys.modules
    with pytest.warns(RuntimeWarning) as warnings:
        op = parse_op("twice:plus=0.5")
    causes = ["a_missing_dependency", "SystemExit: 3", "not a subclass of Op", "has that name"]
    assert all(c in str(w.message) for c, w in zip(causes, warnings, strict=True))
    data = noise((4, 4))
    assert (cp.Pipeline(data, [op], engine=engine).read() == 2 * data + 0.5).all()
    assert all_ops()["gaussian"] is ops.Gaussian


def test_every_built_in_op_can_be_typed_and_has_starting_values(tmp_path):
    assert len(all_ops()) == len(ops.__all__) - 1
    data = noise((1, 4, 4, 4))
    cp.Pipeline(noise((3, 4, 4, 4)), name="a field")
    inputs = dict.fromkeys(("other", "mask", "fixed"), "synthetic://cells?shape=4,4,4")
    inputs |= {"field": "dataset://a field", "path": convolutions(tmp_path / "a,b.onnx")}
    for name, cls in all_ops().items():
        fields = {key: field for key, field in cls.model_fields.items() if field.is_required()}
        text = ",".join(f"{key}={inputs.get(key) or f.examples[0]}" for key, f in fields.items())
        cp.Pipeline(cp.open(data, voxel_size=0.5), [parse_op(f"{name}:{text}")])
        assert all(field.description for field in cls.model_fields.values())
    assert parse_op("top-hat:5,per_plane=true") == ops.TopHat(5, per_plane=True)
