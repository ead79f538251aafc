import pytest
import tifffile

from tests.support.networks import convolutions
from tests.support.reference import noise


@pytest.fixture
def verify(run, tmp_path):
    tifffile.imwrite(tmp_path / "plane.tif", noise((20, 200)))
    network = convolutions(tmp_path / "net.onnx", ndim=2, channels=(1, 1), pads=1)

    def invoke(halo, *arguments):
        op = f"model:path={network},halo={halo}"
        return run("verify", str(tmp_path / "plane.tif"), "--op", op, "--device", "cpu", *arguments)

    return invoke


def test_by_default_a_box_at_the_centre_is_read_and_printed(verify):
    code, out, _ = verify(1)
    assert (code, out.splitlines()[0]) == (
        0,
        "Box 0:20,4:196 of level 0 is the same under two chunkings.",
    )


def test_a_difference_names_the_op_and_sets_the_status(verify):
    code, out, _ = verify(0, "--box", ":,:50")
    assert code == 1
    assert "Box 0:20,0:50 of level 0 differs" in out
    assert "The result of model depends" in out
    assert verify(0, "--tolerance", "1e6")[0] == 0
