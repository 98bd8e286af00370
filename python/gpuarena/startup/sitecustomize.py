"""Calls `gpuarena.install()` as Python starts. `gpuarena run --python-frameworks` puts this folder in PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]

# The installation's own module of this name comes first, since it may extend the path.
if _hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    assert _hidden.loader
    _hidden.loader.exec_module(sys.modules["sitecustomize"])

try:
    import gpuarena

    gpuarena.install()
except ImportError as error:
    print(f"gpuarena: {sys.executable} runs without it ({error}); install the package there too", file=sys.stderr)
