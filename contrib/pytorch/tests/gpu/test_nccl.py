"""Two ranks share the GPU, which takes NCCL 2.30.3 or later. SEGALLOC_NCCL names one, if PyTorch's own is older."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import torch

HOOK = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
REUSE = "IPC reuse buffer"

pytestmark = pytest.mark.skipif(
    not os.environ.get("SEGALLOC_NCCL") and torch.cuda.nccl.version() < (2, 30, 3), reason="NCCL is too old"
)


def run(program: str, folder: Path, *, segalloc: bool = True, **variables: str) -> tuple[list[Any], str]:
    """Return each rank's result, and NCCL's log of registrations."""
    folder.mkdir(exist_ok=True)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "segalloc_torch"] if segalloc else []
    environment = os.environ | {
        HOOK: "1",
        "LD_PRELOAD": os.environ.get("SEGALLOC_NCCL", ""),
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "REG",
        "NCCL_DEBUG_FILE": "nccl%p.log",
    }
    command = [sys.executable, *torchrun, *launcher, Path(__file__).with_name("ranks.py"), program]
    ran = subprocess.run(
        ["timeout", "-k5", "80", *command], cwd=folder, env=environment | variables, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    results = [json.loads((folder / f"result{rank}.json").read_text()) for rank in (0, 1)]
    return results, "".join(log.read_text() for log in folder.glob("nccl*.log"))


def test_training_gives_the_same_losses_and_only_segalloc_is_not_copied(tmp_path: Path) -> None:
    ours, our_log = run("train", tmp_path / "segalloc")
    theirs, their_log = run("train", tmp_path / "default", segalloc=False)
    print(ours, theirs, our_log.count(REUSE), their_log.count(REUSE), sep="\n")
    for kind in ("ddp", "fsdp", "fsdp2"):
        assert [rank[kind] for rank in ours] == [rank[kind] for rank in theirs]
    assert REUSE in our_log
    assert REUSE not in their_log


@pytest.mark.parametrize("nonblocking", ["0", "1"])
@pytest.mark.parametrize("program", ["churn", "abort", "foreign"])
def test_with_the_hook(program: str, nonblocking: str, tmp_path: Path) -> None:
    _, log = run(program, tmp_path, TORCH_NCCL_USE_COMM_NONBLOCKING=nonblocking)
    assert "IPC register buffer" in log


def test_a_captured_collective(tmp_path: Path) -> None:
    assert "IPC register buffer" in run("capture", tmp_path)[1]


def test_register_mem_pool(tmp_path: Path) -> None:
    assert "IPC register buffer" in run("pools", tmp_path, **{HOOK: "0"})[1]
