"""Any URL opens or gets a clear error. Those of servers are only parsed."""

from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkplan as cp
from chunkplan import ops
from tests.support.fuzzing import CELLS, examples, joined, near, numbers, result_or_refusal

SYNTHETIC = st.just(CELLS) | st.builds(
    "synthetic://cells?shape={}&seed={}".format, joined(numbers, 2, 3), numbers
)
NAMED = st.sampled_from(["dataset://image", "dataset://field", "DATASET://absent", "dataset://"])
AFFINES = st.just("1,0,0,0,0,1,0,2,0,0,1,0") | st.builds(
    "{},0,0,0,0,1,{},2,0,0,1,{}".format, numbers, numbers, numbers
)
REMOTE = st.builds(
    "{}{}://{}/{}{}".format,
    st.sampled_from(["", "", "zarr://", "precomputed://", " '"]),
    st.sampled_from(["http", "HTTPS", "s3", "gs", "gcs", "ftp", "file"]),
    st.sampled_from(["a.invalid", "me:word@a.invalid:80", "[::1]", "[a", "", "a.invalid:x"]),
    joined(st.sampled_from(["a.zarr", "..", "OME", "zarr.json", "a.xml/setup0", "%ff"]), 0, 4, "/"),
    st.sampled_from(["", "?signature=word", "#a", "|zarr3:"]),
)


def warps(images):
    parts = images | images.map(lambda url: quote(url, safe=""))
    return st.one_of(
        st.builds("warp://{}?affine={}".format, parts, AFFINES),
        st.builds("warp://{}?field={}".format, parts, st.just("dataset://field") | parts),
        st.builds("warp://{}&field=dataset://field&affine={}".format, parts, AFFINES),
    )


@pytest.fixture
def named(engine):
    image = cp.Pipeline(CELLS, name="image", engine=engine)
    cp.Pipeline(image, [ops.BlockMatch(image, window=8, search=1)], name="field")
    return engine


@examples(80)
@given(url=near(SYNTHETIC | NAMED | warps(SYNTHETIC | NAMED | warps(NAMED))))
def test_urls_of_our_own(named, url):
    with result_or_refusal():
        pipeline = cp.Pipeline(url, engine=named)
        assert pipeline.plan(pipeline.num_levels - 1, 0).stages


@examples(80)
@given(url=near(REMOTE))
def test_urls_of_servers_and_files(located, url):
    located.clear()
    with result_or_refusal():
        cp.open(url)
    for place, _ in located:
        if hasattr(place, "server"):
            assert place.server.scheme in ("http", "https", "s3", "gs")
            assert place.server.host
            assert ".." not in place.key.split("/")


def test_a_server_s_url_is_parsed_and_goes_no_further(located):
    with pytest.raises(cp.ChunkplanError, match="nothing is there"):
        cp.open("zarr://HTTPS://a.invalid/b/../c%20d.zarr/zarr.json?e=1")
    [(place, inner)] = located
    assert vars(place.server) == {"scheme": "https", "host": "a.invalid", "query": "e=1"}
    assert (place.key, inner) == ("c d.zarr", "")
