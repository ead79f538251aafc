"""Measurements from another process, which prints each set of them as a line of JSON."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from benchmarks.harness.figure import MeasurementError, number

ROOT = Path(__file__).resolve().parents[2]
_MAX_SECONDS = 900


class Process:
    def __init__(self, module, *arguments, **variables):
        self._name = " ".join(map(str, [module, *arguments]))
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            cwd=ROOT,
            env=os.environ | {name: str(value) for name, value in variables.items()},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
        self._errors.close()

    def ask(self, *names):
        """Have it measure again."""
        try:
            os.write(self._process.stdin.fileno(), b"\n")
        except OSError:
            raise self._failure("it has ended") from None
        return self.numbers(*names)

    def numbers(self, *names, above=0):
        found = self.reply(*names)
        return [number(f"{self._name}, {name}", found[name], above=above) for name in names]

    def reply(self, *names):
        deadline = threading.Timer(_MAX_SECONDS, self._process.kill)
        deadline.start()
        try:
            line = self._process.stdout.readline()
        finally:
            deadline.cancel()
        if not line.strip():
            raise self._failure("it reported nothing")
        try:
            found = json.loads(line)
        except ValueError:
            raise self._failure(f"its report is unreadable: {line!r}") from None
        for name in names:
            if not isinstance(found, dict) or name not in found:
                raise self._failure(f"its report lacks {name}")
        return found

    def _failure(self, why):
        self._errors.seek(0)
        return MeasurementError(f"{self._name}: {why}\n{self._errors.read()[-2000:]}".rstrip())


def report(**measurements):
    print(json.dumps(measurements), flush=True)


def peak_bytes():
    """This process's resident memory at its highest."""
    if (status := Path("/proc/self/status")).exists():
        # Unlike `ru_maxrss`, it does not start from the parent's.
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
    if os.name == "nt":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
