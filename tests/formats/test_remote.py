"""Stores on loopback servers."""

import email.utils
import itertools
import json
import os
import threading
import time

import numpy as np
import pytest
import zarr
from zarr.codecs import ShardingCodec

import chunkplan as cp
from chunkplan import ops
from chunkplan._formats import place
from chunkplan._formats.server import Server
from tests.formats.writers import DATA, members_of, sum_in_another_process, write_ome
from tests.support.probes import TIMEOUT
from tests.support.reference import assert_close, gaussian, noise
from tests.support.server import CUT, HANG

PLANE = noise((32, 32)) + 1


@pytest.fixture
def plane(tmp_path, server):
    zarr.create_array(tmp_path / "a", data=PLANE, chunks=(8, 8), fill_value=200)
    return f"{server.url}/a"


@pytest.mark.parametrize("fault", [500, 408, 520, CUT])
def test_a_passing_fault_is_retried(server, plane, read, fault):
    server.faults["a/c/0/1"] = iter([fault] * 2)
    np.testing.assert_array_equal(read(plane), PLANE)
    assert len(server.requests_for("a/c/0/1")) == 3


@pytest.mark.parametrize("status", [429, 503])
def test_a_server_that_asks_for_a_wait_gets_it(server, plane, read, status):
    times = []
    server.before_answer = lambda key: key == "a/c/0/1" and times.append(time.monotonic())
    server.faults["a/c/0/1"] = iter([(status, {"Retry-After": "1"})] * 2)
    np.testing.assert_array_equal(read(plane), PLANE)
    assert len(times) == 3
    assert times[2] - times[1] >= 1


def test_a_wait_of_hours_is_an_error_that_says_so(server, plane, read):
    date = email.utils.formatdate(time.time() + 7200, usegmt=True)
    server.faults["a/c/0/1"] = itertools.repeat((429, {"Retry-After": date}))
    with pytest.raises(cp.ChunkplanError, match=r"429.*a wait of 7,\d{3} s"):
        read(plane)


def test_a_lasting_fault_fails_its_chunk_and_its_neighbours_halos_until_it_ends(
    server, plane, engine
):
    server.faults["a/c/3/3"] = itertools.repeat(500)
    p = cp.Pipeline(plane, [ops.Gaussian(1)], chunks=8, engine=engine)
    with pytest.raises(cp.ChunkplanError, match=r"a/c/3/3.*500"):
        p.read()
    assert len(server.requests_for("a/c/3/3")) == 5
    source, smoothed = p.plan().stages
    assert source.compute == {(3, 3)}
    assert smoothed.compute == {(2, 2), (2, 3), (3, 2), (3, 3)}
    server.faults.clear()
    assert_close(p.read(), gaussian(PLANE, 1))


def test_404_is_the_fill_value_and_403_only_on_request(tmp_path, server, plane, read):
    (tmp_path / "a/c/1/0").unlink()
    expected = PLANE.copy()
    expected[8:16, :8] = 200
    np.testing.assert_array_equal(read(plane), expected)
    server.absent = 403
    with pytest.raises(cp.ChunkplanError, match=r"a/c/1/0.*403.*forbidden_is_empty=True"):
        read(plane)
    for chunks in (None, 20):
        np.testing.assert_array_equal(
            read(cp.open(plane, chunks=chunks, forbidden_is_empty=True)), expected
        )
    server.faults["a/c/0/0"] = itertools.repeat(401)
    with pytest.raises(cp.ChunkplanError, match="401"):
        read(cp.open(plane, forbidden_is_empty=True))


def test_of_a_shard_only_the_index_and_the_chunk_travel(tmp_path, server, read):
    zarr.create_array(tmp_path, data=PLANE, chunks=(8, 8), shards=(32, 32), compressors=None)
    source = cp.open(server.url)
    for box in (np.s_[8:16, 8:16], np.s_[:8, 24:]):
        np.testing.assert_array_equal(read(source, 0, box), PLANE[box])
    assert [each.size for each in server.requests_for("c/0/0")] == [16 * 16 + 4, 64, 64]
    server.honours_range = False
    with pytest.raises(cp.ChunkplanError, match="honours Range"):
        read(server.url)


def test_opening_asks_for_no_chunk(tmp_path, server):
    write_ome(tmp_path / "é x.zarr", "0.4")
    source = cp.open(f"{server.url}/é x.zarr/?token=a%2Fb")
    assert source.info(1) == cp.open(tmp_path / "é x.zarr").info(1)
    assert {each.query for each in server.log} == {"token=a%2Fb"}
    assert not [each for each in server.log if each.key[-1].isdigit()]


def test_chunks_are_fetched_side_by_side_and_take_no_worker(server, plane, make_engine):
    engine = make_engine(workers=1)
    p = cp.Pipeline(plane, engine=engine)
    all_asked, computed = threading.Barrier(17, timeout=TIMEOUT), threading.Event()
    server.before_answer = lambda key: "/c/" in key and (all_asked.wait(), computed.wait(TIMEOUT))
    request = p.request()
    all_asked.wait()
    assert_close(cp.Pipeline(PLANE, [ops.Gaussian(1)], engine=engine).read(), gaussian(PLANE, 1))
    assert not request.done()
    computed.set()
    np.testing.assert_array_equal(request.result(TIMEOUT), PLANE)


def test_a_server_that_never_answers_times_out(server, plane, engine, monkeypatch):
    opened = []
    monkeypatch.setattr(place, "Server", lambda *a: opened.append(Server(*a)) or opened[-1])
    p = cp.Pipeline(plane, engine=engine)
    # Only what hangs is given so little time, which a busy machine would exceed for any chunk.
    for box in (np.s_[:16], np.s_[24:], np.s_[:, :8], np.s_[:, 16:]):
        p.read(0, box)
    server.faults["a/c/2/1"] = iter([HANG])
    with monkeypatch.context() as patch:
        patch.setattr(*opened, "timeout_seconds", 1)
        with pytest.raises(
            cp.ChunkplanError, match=r"chunk \(2, 1\) of .*/a did not arrive within 1 s"
        ):
            p.read()
        patch.setenv("CHUNKPLAN_TIMEOUT", "1")
        server.faults["a/zarr.json"] = iter([HANG])
        with pytest.raises(cp.ChunkplanError, match=r"zarr\.json did not arrive within 1 s"):
            cp.open(plane)
    server.released.set()
    np.testing.assert_array_equal(p.read(), PLANE)


def test_a_stalled_connection_is_tried_again(server, plane, monkeypatch):
    server.faults["a/c/0/0"] = iter([HANG])
    for name in [name for name in os.environ if name.startswith("TENSORSTORE_CURL")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CHUNKPLAN_TIMEOUT", "100")
    after_a_second = "from chunkplan._formats import server; server._STALL_SHARE = 1 / 128"
    assert sum_in_another_process(plane, after_a_second) == PLANE.sum()


@pytest.mark.parametrize(
    ("path", "absent", "cause"),
    [
        ("nothing", 404, "no zarr, N5"),
        ("nothing", 403, "not there, or not for you to read.*403"),
        ("a.ome.tif", 404, "from disk only"),
    ],
)
def test_what_cannot_be_opened_says_why(server, path, absent, cause):
    server.absent = absent
    with pytest.raises(cp.ChunkplanError, match=cause):
        cp.open(f"{server.url}/{path}")


@pytest.fixture
def buckets(tmp_path, server, monkeypatch):
    write_ome(tmp_path / "bucket/project/a b.zarr", "0.5")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", server.url)
    # With a token at hand tensorstore looks no further, and if it did it would ask this server.
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "secret")
    monkeypatch.setenv("GCE_METADATA_ROOT", server.url.removeprefix("http://"))


@pytest.mark.parametrize("scheme", ["s3", "gs", "zarr://gs"])
@pytest.mark.usefixtures("buckets")
def test_a_public_bucket_is_read_and_listed_with_no_credentials(tmp_path, server, read, scheme):
    np.testing.assert_array_equal(read(f"{scheme}://bucket/project/a b.zarr"), DATA)
    write_ome(tmp_path / "bucket/project/c.zarr", "0.4")
    members = members_of(f"{scheme}://bucket/project/")
    assert list(members) == ["a b.zarr", "c.zarr"]
    np.testing.assert_array_equal(read(members["a b.zarr"]), DATA)
    assert {each.authorization for each in server.log} == {None}


@pytest.mark.parametrize(("scheme", "signature"), [("s3", "AWS4-HMAC"), ("gs", "Bearer secret")])
@pytest.mark.usefixtures("buckets")
def test_a_private_bucket_is_read_with_the_user_s_credentials(
    server, monkeypatch, scheme, signature
):
    """In a process of its own, as tensorstore notes Google's endpoint and token only once."""
    server.is_private = True
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "someone")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    assert sum_in_another_process(f"{scheme}://bucket/project/a b.zarr") == DATA.sum()
    assert server.log[-1].authorization.startswith(signature)


@pytest.mark.usefixtures("buckets")
def test_a_private_bucket_is_explained_to_someone_with_no_credentials(server):
    server.is_private = True
    with pytest.raises(cp.ChunkplanError, match="not for you to read"):
        cp.open("s3://bucket/project/a b.zarr")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text + " " * 2**26, "over 64 MiB"),
        (lambda text: text[:-1] + ', "a": ' + "[" * 70 + "]" * 70 + "}", "nests more than 64"),
        (lambda text: "[" * 10**6, "nests more than 64"),
        (lambda text: text[:-9], "not valid JSON"),
        (
            lambda text: json.dumps(
                json.loads(text) | {"shape": [2**20] * 2, "chunks": [2**16] * 2}
            ),
            "4.0 GiB once decoded",
        ),
    ],
)
def test_metadata_past_a_limit_is_refused(tmp_path, server, change, cause):
    zarr.create_array(tmp_path, data=PLANE, zarr_format=2)
    (tmp_path / ".zarray").write_text(change((tmp_path / ".zarray").read_text().strip()))
    for target in (tmp_path, server.url):
        with pytest.raises(cp.ChunkplanError, match=cause):
            cp.open(target)


@pytest.mark.parametrize("status", [301, 307])
def test_a_store_that_has_moved_is_followed(tmp_path, server, read, status):
    write_ome(tmp_path / "new/a.zarr", "0.4")
    server.moved = (status, "old/", "new/")
    np.testing.assert_array_equal(read(f"{server.url}/old/a.zarr"), DATA)


def test_a_fault_above_an_array_is_only_noted(server, plane, read, caplog):
    server.faults["zarr.json"] = itertools.repeat(400)
    np.testing.assert_array_equal(read(plane), PLANE)
    assert "/zarr.json: Bad Request" in caplog.text


def test_errors_leave_out_passwords_and_signatures(server, plane, read):
    url = f"{plane.replace('//', '//me:secret@')}?signature=secret"
    for key in ("a/c/0/0", "a/zarr.json"):
        server.faults[key] = itertools.repeat(400)
        with pytest.raises(cp.ChunkplanError, match=key) as caught:
            read(url)
        assert "secret" not in str(caught.value)


def test_huge_metadata_is_refused_before_it_has_arrived(tmp_path, server, plane):
    os.truncate(tmp_path / "a/zarr.json", 2**26 + 1)
    server.faults["a/zarr.json"] = iter([HANG])
    with pytest.raises(cp.ChunkplanError, match="over 64 MiB"):
        cp.open(plane)


@pytest.mark.parametrize(
    "faults", [[500], [CUT], [None, 500], [None, 403], [None, 200], [None, CUT]], ids=str
)
@pytest.mark.usefixtures("buckets")
def test_a_listing_that_fails_is_not_taken_as_complete(tmp_path, server, faults):
    write_ome(tmp_path / "bucket/project/c.zarr", "0.5")
    server.page_size = 1
    assert list(members_of("s3://bucket/project")) == ["a b.zarr", "c.zarr"]
    server.faults["bucket"] = itertools.cycle(faults)
    with pytest.raises(cp.ChunkplanError, match="the listing of s3://bucket/project/"):
        cp.open("s3://bucket/project")


@pytest.mark.parametrize("variable", ["AWS_REGION", "AWS_DEFAULT_REGION"])
@pytest.mark.usefixtures("buckets")
def test_requests_to_another_endpoint_are_signed_for_the_region(server, monkeypatch, variable):
    server.is_private = True
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "someone")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv(variable, "lab-2")
    cp.open("s3://bucket/project/a b.zarr")
    signatures = {each.authorization for each in server.log} - {None}
    assert {each.split("/")[2] for each in signatures} == {"lab-2"}


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (40, 12), "zarr_format": 2},
        {"chunks": (40, 12)},
        {"chunks": (40, 12), "shards": (80, 24)},
        {"chunks": (16, 16), "shards": (32, 32), "serializer": ShardingCodec(chunk_shape=(4, 4))},
    ],
    ids=["v2", "v3", "sharded", "shards in shards"],
)
@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
def test_chunks_that_overhang_the_array_or_nest_are_decoded(tmp_path, server, read, options):
    zarr.create_array(tmp_path, data=PLANE, compressors=None, **options)
    np.testing.assert_array_equal(read(server.url), PLANE)
