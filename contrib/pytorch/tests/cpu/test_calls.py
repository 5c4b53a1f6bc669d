"""The package's calls, with a PyTorch for the CPU. The shim is the real one, built for the fake GPUs."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

import segalloc_torch
from segalloc_torch import _build, _shim

BUILD = Path(__file__).parents[2] / "build"


@pytest.fixture(scope="module")
def _fake_cuda(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CUDA_HOME", os.environ["CUDA_NEWEST"])
        patch.setenv("CXX", "c++ -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE")
        patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "per_process_memory_fraction:0.5,max_split_size_mb:64")
        patch.setattr(torch, "__file__", str(BUILD / "NEWEST" / "torch" / "__init__.py"))
        patch.setattr(torch.version, "cuda", "13.2")
        patch.setattr(torch.cuda, "init", lambda: None)
        patch.setattr(torch.cuda, "current_device", lambda: 1)
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(torch.cuda, "memory_stats", lambda index: {"index": index})
        segalloc_torch.install("policy:tight")
        yield


@pytest.fixture
def _not_installed(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(segalloc_torch, "_current", None)


@pytest.mark.usefixtures("_not_installed")
class TestBeforeInstalling:
    def test_a_pytorch_without_cuda(self, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setattr(torch.version, "cuda", None)
        with pytest.raises(RuntimeError, match="CUDA build"):
            segalloc_torch.install()
        assert not segalloc_torch.installed()

    def test_too_late(self, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setattr(torch.version, "cuda", "13.2")
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        with pytest.raises(RuntimeError, match="before the first use of CUDA"):
            segalloc_torch.install()

    def test_settings_that_are_not_text(self) -> None:
        with pytest.raises(TypeError, match="not dict"):
            segalloc_torch.install({"policy": "tight"})  # type: ignore[arg-type]

    def test_the_other_calls(self) -> None:
        for call in (segalloc_torch.stats, segalloc_torch.record_history, segalloc_torch.snapshot):
            with pytest.raises(RuntimeError, match=r"install\(\) first"):
                call()

    def test_a_shim_that_does_not_load(self, tmp_path: Path) -> None:
        (tmp_path / "shim.so").write_text("cut short")
        with pytest.raises(RuntimeError, match=r"delete .*shim\.so"):
            _shim.Shim(tmp_path / "shim.so", _build.library(), "")


@pytest.mark.usefixtures("_fake_cuda")
class TestInstalled:
    def test_nccl_registers_no_captured_tensor(self) -> None:
        assert os.environ["NCCL_GRAPH_REGISTER"] == "0"

    def test_a_second_call(self) -> None:
        segalloc_torch.install("policy:tight")
        with pytest.raises(RuntimeError, match="already, with the settings 'policy:tight'"):
            segalloc_torch.install()
        assert segalloc_torch.installed()

    @pytest.mark.parametrize(
        ("device", "index"), [(None, 1), ("cuda", 1), ("cuda:0", 0), (torch.device("cuda", 0), 0), (0, 0)]
    )
    def test_stats(self, device: torch.device | str | int | None, index: int) -> None:
        assert segalloc_torch.stats(device) == {"index": index, "num_reclaims": 0, "num_handovers": 0}

    @pytest.mark.parametrize("device", ["cpu", "cuda:2", -1, 256])
    def test_stats_of_no_gpu(self, device: str | int) -> None:
        with pytest.raises(ValueError, match="CUDA device"):
            segalloc_torch.stats(device)

    def test_snapshots(self, tmp_path: Path) -> None:
        segalloc_torch.record_history(10)
        taken = segalloc_torch.snapshot()
        assert taken["segments"] == []
        segalloc_torch.dump(tmp_path / "é.json")
        assert json.loads((tmp_path / "é.json").read_text()).keys() == taken.keys()

    def test_pytorchs_settings_are_followed(self) -> None:
        def in_force() -> str:
            return str(segalloc_torch.snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])

        assert "max_split_size_mb:64,per_process_memory_fraction:0.5,policy:tight" in in_force()
        torch._C._accelerator_setAllocatorSettings("roundup_power2_divisions: [256:1, >:4], expandable_segments:True")
        assert "True,roundup_power2_divisions:[256:1,>:4],per_process_memory_fraction:0.5,policy" in in_force()

    def test_a_failed_capture_is_reported_and_still_raises(self, monkeypatch: pytest.MonkeyPatch) -> None:
        calls: list[str] = []
        monkeypatch.setattr(segalloc_torch._current, "call", calls.append)
        with pytest.raises(AttributeError):
            torch.cuda.CUDAGraph.capture_end(None)  # type: ignore[arg-type]
        assert calls == ["notice_failed_captures"]

    def test_bad_paths(self, tmp_path: Path) -> None:
        with pytest.raises(RuntimeError, match="is a directory"):
            segalloc_torch.dump(tmp_path)
        with pytest.raises(ValueError, match="NUL"):
            segalloc_torch.dump(f"{tmp_path}/a\0b")
        assert not list(tmp_path.iterdir())

    @pytest.mark.parametrize("entries", [-1, 1 << 64])
    def test_a_history_out_of_range(self, entries: int) -> None:
        with pytest.raises(ValueError, match="must be from 0"):
            segalloc_torch.record_history(entries)

    def test_wrong_types(self) -> None:
        for call in (segalloc_torch.record_history, segalloc_torch.stats, segalloc_torch.close_stream):
            with pytest.raises(TypeError, match="float"):
                call(0.5)  # type: ignore[arg-type]


def test_a_child_forked_while_another_thread_installs() -> None:
    program = """
import os, signal, segalloc_torch
with segalloc_torch._lock:
    if os.fork() == 0:
        signal.alarm(10)
        segalloc_torch.install()
    os.wait()
"""
    result = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=True)
    assert "needs a CUDA build" in result.stderr


def test_the_wheel_is_for_one_platform_and_has_no_fakes() -> None:
    [path] = (BUILD / "wheel").iterdir()
    assert path.name.endswith(f"-py3-none-{sysconfig.get_platform().replace('-', '_')}.whl")
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        assert b"Root-Is-Purelib: false" in wheel.read(next(name for name in names if name.endswith("/WHEEL")))
    assert {"native/libsegalloc.so", "py.typed", "startup/sitecustomize.py", "shim/nccl/api.h"} <= {
        name.removeprefix("segalloc_torch/") for name in names
    }
    assert not [name for name in names if "fake" in name or "test" in name]
    assert Path(segalloc_torch.__file__).is_relative_to(BUILD / "site")
