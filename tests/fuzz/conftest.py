from types import SimpleNamespace

import pytest

import chunkplan as cp
from chunkplan._formats import place


@pytest.fixture(autouse=True)
def located(monkeypatch):
    """The places that text named. It may name any, so none is read and no server is made."""
    places = []

    def server(scheme, host, query):
        return SimpleNamespace(scheme=scheme, host=host, query=query)

    def open_place(*where):
        places.append(where)
        raise cp.ChunkplanError("nothing is there")

    monkeypatch.setattr(place, "Server", server)
    monkeypatch.setattr(place.Place, "json", lambda *_: None)
    monkeypatch.setattr("chunkplan._pipeline.open.open_place", open_place)
    monkeypatch.setattr("chunkplan._pipeline.open._stacked", open_place)
    return places
