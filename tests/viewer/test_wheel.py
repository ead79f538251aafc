"""The wheel, built from the source distribution, installed, and run away from the checkout."""

import ast
import os
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import imageio.v3 as iio
import pytest
import tifffile
import zarr
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dev import INTERPRETER, ROOT, project
from tests.support.reference import assert_close, gaussian, noise

INFO = f"napari_chunkplan-{project()['project']['version']}.dist-info"
PACKAGE = ROOT / "src/chunkplan"


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build = (sys.executable, "-m", "hatchling", "build", "-d", folder, "-t")
    run(*build, "sdist", folder=ROOT)
    (sdist,) = folder.iterdir()
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    run(*build, "wheel", folder=folder / sdist.name.removesuffix(".tar.gz"))
    (built,) = folder.glob("*-py3-none-any.whl")
    return built


@pytest.fixture(scope="module")
def distribution(wheel):
    with zipfile.ZipFile(wheel) as archive:
        yield metadata.PathDistribution(zipfile.Path(archive, f"{INFO}/"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs a program of a new environment, which holds the wheel and borrows the libraries."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=os.name != "nt")
    python = folder / INTERPRETER
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, folder=folder)
    # Python reads no .pth file in a folder that is added so. The editable install stays out.
    (info,) = folder.glob(f"**/{INFO}")
    (info.parent / "borrowed.pth").write_text(sysconfig.get_path("purelib"), "utf-8")

    def program(name, *arguments):
        return run(python.with_stem(name), *arguments, folder=folder)

    origin = program("python", "-c", "import chunkplan; print(chunkplan.__file__)")
    assert Path(origin.strip()).samefile(info.parent / "chunkplan/__init__.py")
    return program


def test_it_holds_the_package_the_manifest_and_the_licence_and_nothing_else(wheel):
    copied = {f"chunkplan/{p.relative_to(PACKAGE).as_posix()}": p for p in PACKAGE.rglob("*.py")}
    copied |= {
        "chunkplan/napari.yaml": ROOT / "napari.yaml",
        "chunkplan/ops/_nuclei.npz": PACKAGE / "ops/_nuclei.npz",
        "chunkplan/py.typed": PACKAGE / "py.typed",
        f"{INFO}/licenses/LICENSE": ROOT / "LICENSE",
    }
    written = [f"{INFO}/{name}" for name in ("METADATA", "RECORD", "WHEEL", "entry_points.txt")]
    with zipfile.ZipFile(wheel) as archive:
        assert sorted(archive.namelist()) == sorted([*copied, *written])
        assert not [name for name, p in copied.items() if archive.read(name) != p.read_bytes()]


def test_its_metadata_names_the_command_the_plugin_and_the_licence(distribution):
    assert {(each.group, each.name, each.value) for each in distribution.entry_points} == {
        ("console_scripts", "chunkplan", "chunkplan._cli:main"),
        ("napari.manifest", "napari-chunkplan", "chunkplan:napari.yaml"),
    }
    fields = distribution.metadata
    assert fields["License-Expression"] == "BSD-3-Clause"
    assert "Framework :: napari" in fields.get_all("Classifier")
    oldest = fields["Requires-Python"].removeprefix(">=")
    assert f"Programming Language :: Python :: {oldest}" in fields.get_all("Classifier")


def libraries_imported():
    names = set()
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.split(".")[0] for name in names} - {"chunkplan", *sys.stdlib_module_names}


def test_it_requires_the_libraries_that_it_imports_and_no_others(distribution):
    always = [each for each in map(Requirement, distribution.requires) if each.marker is None]
    optional = {"bioio", "bioio_base", "cupy", "distributed", "hdf5plugin"}
    imported = {"pyyaml" if name == "yaml" else name for name in libraries_imported() - optional}
    assert {canonicalize_name(each.name) for each in always} == set(map(str.lower, imported))
    assert not [each for each in always if not each.specifier]


def test_the_manifest_is_valid_and_its_commands_import(installed):
    report = installed("python", "-m", "npe2", "validate", "--imports", "napari-chunkplan")
    assert "valid!" in report


def test_the_command_exports(installed, tmp_path):
    array, source, target = noise((6, 90, 100)), tmp_path / "in.tif", tmp_path / "out.ome.zarr"
    tifffile.imwrite(source, array, metadata={"axes": "ZYX"})
    installed("chunkplan", "export", source, target, "--op", "gaussian:sigma=2")
    assert_close(zarr.open_group(target, mode="r")["0"][...], gaussian(array, 2))


@pytest.mark.usefixtures("display")
def test_view_saves_a_screenshot_and_prints_statistics(installed, tmp_path):
    cells, picture = "synthetic://cells?shape=32,600,600", tmp_path / "view.png"
    shown = installed(
        "chunkplan", "view", cells, "--op", "gaussian:sigma=2", "--screenshot", picture
    )
    assert "mean batch" in shown
    middle = iio.imread(picture)[300:600, 550:900, :3]
    assert 0.02 < (middle.min(axis=2) > 150).mean() < 0.5
