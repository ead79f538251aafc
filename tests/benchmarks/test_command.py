import sys
from types import SimpleNamespace

import pytest

from benchmarks import command
from benchmarks.harness.figure import Figure, MeasurementError
from benchmarks.harness.process import Process

PAGE = "Before.\n<!-- view -->old<!-- /view -->\nBetween.\n<!-- engine -->old<!-- /engine -->\n"
FAST = Figure("Blur, faster than a peer", range(1, 10), "×", at_least=4, seconds=(2.5, 0.5))


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setenv("NAPARI_CONFIG", "")
    monkeypatch.setattr(command, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(command, "CHART", tmp_path / "chart.svg")
    command.PAGE.write_text(PAGE)

    def run(*flags, **benchmarks):
        for name, each in benchmarks.items():
            module = SimpleNamespace(__doc__="A benchmark.", run=each)
            monkeypatch.setitem(sys.modules, f"benchmarks.{name}", module)
        return command.main([*flags, *benchmarks])

    return run


def test_it_writes_the_tables_and_the_chart(bench):
    pytest.importorskip("matplotlib")
    slow = Figure("Memory", [1200], " MB", under=1000)
    assert bench(view=lambda _: [FAST], engine=lambda _: [slow]) == command.MISSED
    lines = command.PAGE.read_text("utf-8").splitlines()
    assert (
        "| Blur, faster than a peer | 5× | 2 to 8 | 1 to 9 | 2.5 s / 500 ms | at least 4× |"
        in lines
    )
    assert "| Memory | 1,200 MB | under 1,000 MB, **missed** |" in lines
    assert {"Before.", "Between."} < set(lines)
    assert "old" not in "".join(lines)
    assert FAST.what in command.CHART.read_text("utf-8")


def test_it_can_leave_the_docs_alone(bench):
    assert bench("--no-docs", view=lambda _: [FAST], engine=lambda _: [FAST]) == 0
    assert command.PAGE.read_text() == PAGE
    assert not command.CHART.exists()


def breaks_off(folder):
    yield FAST
    yield Figure("The next", [], "×")


@pytest.mark.parametrize("broken", [lambda _: [], breaks_off])
def test_a_benchmark_that_fails_writes_nothing_and_fails_the_run(bench, broken, capsys):
    assert bench(view=broken, engine=lambda _: [FAST]) == command.FAILED
    assert "FAILED: view" in capsys.readouterr().err
    kept, written = command.PAGE.read_text("utf-8").split("Between.")
    assert kept == PAGE.split("Between.")[0]
    assert FAST.what in written
    assert not command.CHART.exists()


def test_the_docs_have_a_place_for_every_benchmark():
    page = command.PAGE.read_text("utf-8")
    for name in (*command.NAMES, *command.ONLY_BY_NAME):
        assert page.count(f"<!-- {name} -->") == page.count(f"<!-- /{name} -->") == 1, name


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("", "reported nothing"),
        ("print()", "reported nothing"),
        ("raise SystemExit('out of memory')", "(?s)reported nothing.*out of memory"),
        ("""print('{"seconds": 0.')""", "unreadable"),
        ("print('{}')", "lacks seconds"),
        ("print(3)", "lacks seconds"),
        ("""print('{"seconds": null}')""", "None is no measurement"),
        ("""print('{"seconds": NaN}')""", "nan is no measurement"),
        ("""print('{"seconds": 0}')""", "0 is no measurement"),
    ],
)
def test_a_process_s_missing_empty_or_unreadable_report_fails(tmp_path, code, why):
    (tmp_path / "child.py").write_text(code)
    with Process("child", PYTHONPATH=tmp_path) as child, pytest.raises(MeasurementError, match=why):
        child.numbers("seconds")
