"""With this folder on PYTHONPATH, the checkout runs uninstalled: kernels/ is found as vtgfast.kernels."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[2]


class _Kernels:
    @staticmethod
    def find_spec(name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name == "vtgfast.kernels":
            return importlib.util.spec_from_file_location(name, _ROOT / "kernels" / "__init__.py")
        return None


sys.meta_path.insert(0, _Kernels)

# This file hides the environment's own sitecustomize, which must still run.
_hidden = importlib.machinery.PathFinder.find_spec(
    "sitecustomize", [folder for folder in sys.path if Path(folder).resolve() != _HERE]
)
if _hidden is not None and _hidden.loader is not None:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
