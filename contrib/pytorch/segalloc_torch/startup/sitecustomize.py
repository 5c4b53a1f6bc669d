"""Installs segalloc as soon as PyTorch has been imported.

python -m segalloc_torch puts this folder on PYTHONPATH, so Python runs this file at its start, in child processes too.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType


class AfterTorch:
    """Finds PyTorch as the other finders would, and adds a step to its import."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, found), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            install(module)

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def install(torch: ModuleType) -> None:
    """A child may be another environment's Python, which has no need to fail."""
    if torch.version.cuda is None:
        warnings.warn("segalloc is not in use: this PyTorch is not built for CUDA", stacklevel=1)
    elif importlib.util.find_spec("segalloc_torch") is None:
        warnings.warn(f"segalloc is not in use: {sys.executable} lacks the package segalloc_torch", stacklevel=1)
    else:
        importlib.import_module("segalloc_torch")._install_at_startup()


def run_hidden_file() -> None:
    """Run the file of the same name that this one has hidden, if there is one."""
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


sys.meta_path.insert(0, AfterTorch())
run_hidden_file()
