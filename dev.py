"""Set up and run napari-chunkplan with nothing but Python.

python dev.py demo        open napari on the demo; with no display, write demo.png
python dev.py test        run the tests, and the widget's again under PySide6; or pytest's arguments
python dev.py lint        run ruff, mypy and import-linter
python dev.py docs        build the manual into .site; a broken link is an error
python dev.py setup       only install what test, lint and docs need, all at once
python dev.py bench       run the benchmarks; further arguments name the ones to run
python dev.py gpu-test    run the tests that need a GPU, with no napari, Qt or dask
python dev.py gpu-bench   run the GPU benchmarks, likewise; further arguments are as for bench
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
GPU_VENV = ROOT / ".venv-gpu"
INTERPRETER = Path("Scripts/python.exe" if os.name == "nt" else "bin/python")
PYTHON = VENV / INTERPRETER
BIN = PYTHON.parent
LIBRARY_FOLDER = "Lib" if os.name == "nt" else "lib"
LIBRARY_TESTS = r"site-packages.*[\\/]_?tests[\\/]"

# What Qt and a GL canvas need on Linux: each library, and the Debian package that has it.
LIBRARIES = {
    "libGL.so.1": "libgl1",
    "libEGL.so.1": "libegl1",
    "libGLX_mesa.so.0": "libglx-mesa0",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
    "libxcb-icccm.so.4": "libxcb-icccm4",
    "libxcb-image.so.0": "libxcb-image0",
    "libxcb-keysyms.so.1": "libxcb-keysyms1",
    "libxcb-randr.so.0": "libxcb-randr0",
    "libxcb-render-util.so.0": "libxcb-render-util0",
    "libxcb-xinerama.so.0": "libxcb-xinerama0",
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libxcb-shape.so.0": "libxcb-shape0",
    "libxcb-xfixes.so.0": "libxcb-xfixes0",
    "libdbus-1.so.3": "libdbus-1-3",
    "libfontconfig.so.1": "libfontconfig1",
    "libglib-2.0.so.0": "libglib2.0-0",
}
HEADLESS_PROGRAMS = {"Xvfb": "xvfb", "xauth": "xauth"}
# These have no library to look for. Without them there is no software GL, and no text.
COMPANIONS = ["libgl1-mesa-dri", "fonts-dejavu-core"]


def say(message):
    print(f"dev.py: {message}", flush=True)


def run(*command, **options):
    status = subprocess.run([str(part) for part in command], cwd=ROOT, **options).returncode
    if status:
        say(f"failed with status {status}: {shlex.join(map(str, command))}")
        sys.exit(status)


def is_headless():
    displays = ("DISPLAY", "WAYLAND_DISPLAY")
    return sys.platform == "linux" and not any(map(os.environ.get, displays))


def loads(library):
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def missing_from_system():
    """What is missing, and the Debian package that has each."""
    missing = {name: package for name, package in LIBRARIES.items() if not loads(name)}
    if is_headless():
        missing |= {
            name: each for name, each in HEADLESS_PROGRAMS.items() if not shutil.which(name)
        }
    return missing


def apt_install(packages):
    """False where that cannot be done: not Debian or Ubuntu, or no way to become root."""
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    if not all(map(shutil.which, [*sudo, "apt-get", "dpkg"])):
        return False
    say(f"installing system packages with {' '.join([*sudo, 'apt-get'])}: {' '.join(packages)}")
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    # One stale repository fails the update, and need not fail the install.
    subprocess.run([*apt, "update"])
    return subprocess.run([*apt, "install", "-y", *packages]).returncode == 0


def set_up_system():
    if sys.platform != "linux" or not (missing := missing_from_system()):
        return
    if not apt_install([*missing.values(), *COMPANIONS]):
        listed = ", ".join(f"{name} (Debian: {package})" for name, package in missing.items())
        say(f"napari may not start, because these are missing; please install them: {listed}")


def cuda_extra():
    """The extra that suits the NVIDIA driver, if there is one."""
    try:
        report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    match = re.search(r"CUDA (?:UMD )?Version:\s*(\d+)", report)
    if match is None:
        return None
    if int(match[1]) < 12:
        say(f"the NVIDIA driver supports only CUDA {match[1]}, so the CPU will compute")
        return None
    return f"cuda{min(int(match[1]), 13)}"


def make_venv(folder):
    python = folder / INTERPRETER
    if python.exists() and not subprocess.run([python, "-c", "import pip"]).returncode:
        return
    say(f"making a virtual environment in {folder}")
    try:
        import ensurepip  # noqa: F401
    except ImportError:
        # Debian ships this part of Python apart.
        package = f"python3.{sys.version_info.minor}-venv"
        if not apt_install([package]):
            sys.exit(f"dev.py: this Python cannot make virtual environments; install {package}")
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")


def project():
    import tomllib

    return tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def pip_install(folder, wanted):
    """Into a virtual environment, unless each has been installed there for this pyproject.toml."""
    make_venv(folder)
    digest = hashlib.sha256(repr((project(), ROOT)).encode()).hexdigest()
    record, python = folder / f"installed-{digest[:16]}", folder / INTERPRETER
    done = record.read_text("utf-8").splitlines() if record.exists() else []
    if set(wanted) <= set(done):
        return
    say(f"installing {' '.join(wanted)}; the first time takes a few minutes")
    options = ["--quiet", "--disable-pip-version-check", "--no-compile"]
    run(python, "-m", "pip", "install", *options, *wanted)
    # pip would compile on one core, and the libraries' own tests too. As for pip, a file that does
    # not compile is no error.
    compile_all = ["-W", "ignore", "-m", "compileall", "-qq", "-j0", "-x", LIBRARY_TESTS]
    subprocess.run([python, *compile_all, folder / LIBRARY_FOLDER])
    record.write_text("\n".join([*done, *wanted]), "utf-8")


def install(*groups):
    """The project, and these dependency groups."""
    wanted = [each for group in groups for each in project()["dependency-groups"][group]]
    pip_install(VENV, [f"--editable=.[{','.join(filter(None, ['qt', cuda_extra()]))}]", *wanted])


def install_with_system(*groups):
    """Likewise, while apt installs what a window needs."""
    # This may need apt too, which allows one user at a time.
    make_venv(VENV)
    with ThreadPoolExecutor(1) as pool:
        system = pool.submit(set_up_system)
        install(*groups)
    system.result()


def is_installed(requirement):
    try:
        return bool(importlib.metadata.version(re.match(r"[\w.-]+", requirement)[0]))
    except importlib.metadata.PackageNotFoundError:
        return False


def run_for_gpu(*arguments):
    """With this Python if it has all that is needed, since a GPU server may be offline."""
    python, wanted = sys.executable, project()["dependency-groups"]["gpu"]
    if not (importlib.util.find_spec("cupy") and all(map(is_installed, wanted))):
        if (extra := cuda_extra()) is None:
            sys.exit(
                "dev.py: this needs an NVIDIA GPU, and nvidia-smi finds none for CUDA 12 or 13"
            )
        pip_install(GPU_VENV, [*wanted, *project()["project"]["optional-dependencies"][extra]])
        python = GPU_VENV / INTERPRETER
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    run(python, *arguments, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)})


def on_a_screen(*command, number=99):
    if not is_headless():
        return command
    if not shutil.which("xvfb-run"):
        sys.exit("dev.py: there is no display, and xvfb-run is not installed")
    return ("xvfb-run", "-n", number, "-a", "-s", "-screen 0 1600x1000x24", *command)


def demo(arguments):
    install_with_system()
    if is_headless() and not any(each.startswith("--screenshot") for each in arguments):
        say("there is no display, so the demo pans under Xvfb")
        arguments = [*arguments, "--screenshot", "demo.png"]
    run(*on_a_screen(PYTHON, "-m", "chunkplan", "demo", *arguments))


def test(arguments):
    install_with_system("test")
    pytest = (PYTHON, "-m", "pytest")
    if arguments:
        run(*on_a_screen(*pytest, *arguments))
        return
    # The tests start many processes, each of which would compile all of the source anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Two processes: one for the viewer, and one that mostly compiles kernels.
    everything = partial(run, *on_a_screen(*pytest, "-n", "2", "--dist", "loadgroup"))
    # An X server of its own, or the two runs' windows would compete for the keyboard.
    widgets = on_a_screen(*pytest, "-q", "-m", "widget", "tests/viewer", number=150)
    with tempfile.TemporaryDirectory() as kernels, tempfile.TemporaryFile("w+") as log:
        os.environ["CHUNKPLAN_TEST_CACHE"] = kernels
        pyside = os.environ | {"QT_API": "pyside6", "PYTEST_QT_API": "pyside6"}
        options = {"env": pyside, "stdout": log, "stderr": subprocess.STDOUT}
        try:
            with ThreadPoolExecutor(2 if is_headless() else 1) as pool:
                runs = [pool.submit(everything), pool.submit(run, *widgets, **options)]
        finally:
            say("the widget's tests under PySide6:")
            log.seek(0)
            print(log.read(), flush=True)
    for each in runs:
        each.result()


def lint(arguments):
    install("lint")
    run(BIN / "ruff", "check", ".")
    run(BIN / "ruff", "format", "--check", ".")
    run(BIN / "mypy")
    run(BIN / "lint-imports")


def docs(arguments):
    install("docs")
    run(PYTHON, "-m", "mkdocs", "build", "--strict", "-f", ".mkdocs.yml", "-d", ".site", *arguments)


def setup(arguments):
    install_with_system("test", "lint", "docs")


def bench(arguments):
    install_with_system("bench")
    run(*on_a_screen(PYTHON, "-m", "benchmarks", *arguments))


def gpu_test(arguments):
    run_for_gpu("-m", "pytest", "-m", "gpu", "--require-gpu", *arguments)


def gpu_bench(arguments):
    run_for_gpu("-m", "benchmarks", "gpu", *arguments)


if __name__ == "__main__":
    offered = (demo, test, lint, docs, setup, bench, gpu_test, gpu_bench)
    commands = {command.__name__.replace("_", "-"): command for command in offered}
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"dev.py: Python 3.11 or later is needed, and this is {sys.version.split()[0]}")
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    try:
        commands[sys.argv[1]](sys.argv[2:])
    except KeyboardInterrupt:
        sys.exit(130)
