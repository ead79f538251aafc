"""No password, query or fragment of a URL reaches a message, a log, a script or an export."""

import itertools
import logging
import traceback
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

import chunkplan as cp
from chunkplan import ops
from chunkplan._pipeline import recipe
from chunkplan._secrets import redacted

SECRET = "hunter2"
FORMS = {
    "fragment": "http://{host}/{name}#token=hunter2",
    "upper case": "HTTP://me:hunter2@{host}/{name}",
    "space in the query": "http://{host}/{name}?title=a b&token=c hunter2",
    "space in the password": "http://me:a hunter2@{host}/{name}",
    "format hint": "zarr://http://{host}/{name}?token=hunter2",
    "in a warp": "warp://http://me:hunter2@{host}/{name}?token=a hunter2&affine=1,0,0,0,1,0",
    "encoded in a warp": "warp://http%3A%2F%2F{host}%2F{name}%3Ftoken%3Dhunter2?affine=1,0,0,0,1,0",
}


@pytest.fixture(params=FORMS)
def url_of(request, server, tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((8, 8), np.uint8))
    group = zarr.create_group(tmp_path / "two.zarr")
    for name in "ab":
        group.create_array(name, data=np.ones((8, 8), np.uint8))
    return lambda name: FORMS[request.param].format(host=server.url[7:], name=name)


def test_nothing_that_is_shown_or_stored_has_the_secret(url_of, engine, tmp_path, run, caplog):
    url = url_of("a.zarr")
    p = cp.Pipeline(url, [ops.Add(url)], name=url, engine=engine)
    assert (p.read() == 2).all()
    out = cp.export(p, tmp_path / "out.zarr")
    logging.getLogger("chunkplan").warning("an op says %r", url)
    shown = [repr(p), repr(p.source), repr(p.ops), str(p.ops[0]), str(p.plan()), str(p.explain())]
    shown += [recipe.as_python(p), *run("info", url)[1:], *run("plan", url)[1:], caplog.text]
    assert SECRET not in "".join(shown)
    files = filter(Path.is_file, out.rglob("*"))
    assert not [each for each in files if SECRET.encode() in each.read_bytes()]


def test_no_error_has_the_secret(url_of, server, engine, tmp_path):
    url = url_of("a.zarr")
    p = cp.Pipeline(url, engine=engine)
    server.faults["a.zarr/c/0/0"] = itertools.repeat(400)
    server.faults["refused.zarr/zarr.json"] = itertools.repeat(400)
    (tmp_path / "bad.zarr").mkdir()
    (tmp_path / "bad.zarr/zarr.json").write_text("{")
    (tmp_path / "absent.yaml").write_text(f"version: 1\nsource: '{url_of('absent.zarr')}'")
    attempts = [
        *(lambda n=n: cp.open(url_of(f"{n}.zarr")) for n in ("absent", "refused", "bad", "two")),
        p.read,
        lambda: cp.open([url, url]),
        lambda: cp.export(p, url),
        lambda: p.save(tmp_path / "r.yaml"),
        lambda: cp.Pipeline.load(url),
        lambda: ops.Gaussian(url),
        lambda: cp.Pipeline.load(tmp_path / "absent.yaml", engine),
    ]
    for attempt in attempts:
        with pytest.raises(cp.ChunkplanError) as raised:
            attempt()
        assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://a:b/c#d@host/x?k=v, or not?", "see https://host/x?..., or not?"),
        ("s3://key:secret@bucket/a b#c: gone", "s3://bucket/a b#...: gone"),
        ("'tcp://host?k=a b' is down", "'tcp://host?...' is down"),
        (f"warp://a?field={quote(quote('gs://b/f?k=v', ''))}", "warp://a?field=gs://b/f?..."),
        ("http://host:80/a@2x.zarr: no op 'a' (did you mean 'b'?)", None),
        ("warp://C:/a@b.tif?field=synthetic://cells?shape=8,8 file:///z#.tif", None),
        ("warp://http%3A%2F%2Fhost%2Fa?field=b.zarr", None),
    ],
)
def test_the_rest_of_the_text_stays(text, shown):
    assert redacted(text) == redacted(redacted(text)) == (shown or text)
