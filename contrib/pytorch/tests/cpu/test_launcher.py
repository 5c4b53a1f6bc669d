"""python -m segalloc_torch. A stand-in for PyTorch says when it is imported, and one for install when it is called."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TORCH = """
import os, types
version = types.SimpleNamespace(cuda=os.environ.get("FAKE_CUDA"))
print("imported with", os.environ.get("SETTING"), flush=True)
"""

# The launcher's own file of this name must not keep it from running.
SITECUSTOMIZE = """
import segalloc_torch
segalloc_torch.install = lambda: print("installed", flush=True)
"""


def launch(folder: Path, script: str, *command: str, cuda: str | None = "13.0") -> subprocess.CompletedProcess[str]:
    site = folder / "site"
    site.mkdir()
    (site / "torch.py").write_text(TORCH)
    (site / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (folder / "train.py").write_text(script)
    variables = {"PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"} | ({"FAKE_CUDA": cuda} if cuda else {})
    return subprocess.run([sys.executable, *command], cwd=folder, env=variables, capture_output=True, text=True)


def test_the_script_sets_its_variables_before_pytorch_is_imported(tmp_path: Path) -> None:
    script = """
import importlib.util, os, sys
assert importlib.util.find_spec("torch") and "torch" not in sys.modules
os.environ["SETTING"] = "the script's"
import torch
import torch
print(__name__, sys.argv)
sys.exit(3)
"""
    ran = launch(tmp_path, script, "-m", "segalloc_torch", "train.py", "-h", "a b")
    assert ran.stdout == "imported with the script's\ninstalled\n__main__ ['train.py', '-h', 'a b']\n"
    assert (ran.returncode, ran.stderr) == (3, "")


def test_child_processes_get_it_too(tmp_path: Path) -> None:
    script = """
import multiprocessing, subprocess, sys
def work():
    import torch
if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", "import torch"])
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
"""
    assert launch(tmp_path, script, "-m", "segalloc_torch", "train.py").stdout.count("installed") == 2


@pytest.mark.parametrize(
    ("command", "want"),
    [
        ("-O -m segalloc_torch train.py x", "1 ['x']"),
        ("-Om segalloc_torch train.py", "1 []"),
        ("-Omsegalloc_torch train.py", "1 []"),
        ("-msegalloc_torch -m train x", "0 ['x']"),
        ("-u -m segalloc_torch --local-rank=1 train.py x", "0 ['x', '--local-rank=1']"),
    ],
)
def test_options_stay_with_python_and_arguments_with_the_program(command: str, want: str, tmp_path: Path) -> None:
    ran = launch(tmp_path, "import sys, torch; print(sys.flags.optimize, sys.argv[1:])", *command.split())
    assert ran.stdout.splitlines()[1:] == ["installed", want]


def test_a_pytorch_without_cuda_runs_with_a_warning(tmp_path: Path) -> None:
    ran = launch(tmp_path, "import torch", "-m", "segalloc_torch", "train.py", cuda=None)
    assert (ran.returncode, "installed" in ran.stdout) == (0, False)
    assert "segalloc is not in use" in ran.stderr


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("-m segalloc_torch", 2, "usage:"),
        ("-m segalloc_torch --help", 0, "usage:"),
        ("-m segalloc_torch missing.py", 2, "missing.py"),
        ("-S -m segalloc_torch train.py", 1, "call segalloc_torch.install()"),
    ],
)
def test_mistakes_are_explained(command: str, status: int, message: str, tmp_path: Path) -> None:
    ran = launch(tmp_path, "", *command.split())
    assert ran.returncode == status
    assert message in ran.stdout + ran.stderr
