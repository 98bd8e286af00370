"""What the tests of the package share."""

import os
import re
import subprocess
import sys
from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30
SKIPPED = 77
HERE = Path(__file__).parent
# A build tree and the bundle have the page beside the tests.
PAGE = next(path for path in (HERE / "python.md", HERE.parents[1] / "docs/python.md") if path.exists())


def snippet(heading):
    """Returns the first Python block under a heading of docs/python.md."""
    return re.search(rf"^#+ {heading}\n.*?^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S)[1]


def run(*command, cwd=None, **variables):
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=90
    )


def gpuarena_command(*arguments, **keywords):
    return run(sys.executable, "-m", "gpuarena", *arguments, **keywords)


LEAKS = """\
import {module}
def leak_weights():
    return {allocate}(3 << 20)
def leak_cache():
    return {allocate}(2 << 20)
def leak_scratch():
    return {allocate}(1 << 20)
import ctypes
for leaked in leak_weights(), leak_cache(), leak_scratch():
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
"""


def check_planted_leaks(folder, module, allocate, *flags):
    """The leak report and the report's page name the function and the line of each of three leaks."""
    script, trace, page = (Path(folder) / name for name in ("leaks.py", "leaks.csv", "leaks.html"))
    script.write_text(LEAKS.format(module=module, allocate=allocate))
    flags = "--python-frameworks", "--call-stacks", "--leak-report", "--trace", trace, *flags
    result = gpuarena_command("run", *flags, "--", sys.executable, script)
    assert result.returncode == 0, result.stderr
    report = gpuarena_command("report", trace, "-o", page)
    assert report.returncode == 0, report.stderr
    for function, line, size in ("leak_weights", 3, 3), ("leak_cache", 5, 2), ("leak_scratch", 7, 1):
        frame = f"{function} ({script}:{line})"
        assert re.search(rf"{size} MiB in 1 block\n(      .*\n)*? +{re.escape(frame)}", result.stderr), result.stderr
        assert frame in page.read_text()
