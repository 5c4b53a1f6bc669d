import inspect
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.cuda import _memory_viz

import segalloc_torch

SIZE = 12345678


@pytest.fixture(autouse=True)
def _stop_recording() -> Iterator[None]:
    yield
    torch.cuda.memory._record_memory_history(None)


def make_weights() -> torch.Tensor:
    return torch.empty(SIZE, dtype=torch.uint8, device="cuda")


def frames_of(snapshot: dict[str, Any]) -> list[dict[str, Any]]:
    [block] = [b for s in snapshot["segments"] for b in s["blocks"] if b["requested_size"] == SIZE]
    return block["frames"]


@pytest.mark.parametrize("stacks", ["python", "all"])
def test_both_kinds_of_dump_have_the_stacks(stacks: str, tmp_path: Path) -> None:
    torch.cuda.memory._record_memory_history(stacks=stacks)
    with torch.profiler.record_function("loading"):
        weights = make_weights()
    torch.cuda.memory._dump_snapshot(tmp_path / "theirs.pickle")
    segalloc_torch.dump(tmp_path / "ours.pickle")
    theirs, ours = (pickle.loads((tmp_path / f"{name}.pickle").read_bytes()) for name in ("theirs", "ours"))
    line = inspect.getsourcelines(make_weights)[1] + 1
    assert {"filename": __file__, "line": line, "name": "make_weights"} in frames_of(theirs)
    assert any("empty_cuda" in frame["name"] for frame in frames_of(theirs)) == (stacks == "all")
    assert frames_of(ours) == frames_of(theirs)
    assert [a["stage"] for a in theirs["external_annotations"] if a["name"] == "loading"] == ["START", "END"]
    for snapshot in (theirs, ours):
        [event] = [e for e in snapshot["device_traces"][0] if e["action"] == "alloc"]
        assert (event["addr"], event["frames"]) == (weights.data_ptr(), frames_of(theirs))
        assert "total_allocated" in _memory_viz.segsum(snapshot)
        assert "b = a[0:" in _memory_viz.trace(snapshot)
        assert "make_weights" in _memory_viz.memory(snapshot, format_flamegraph=str)
        assert "MemoryViz" in _memory_viz.trace_plot(snapshot)


def test_an_observer_can_take_a_snapshot_of_the_failure() -> None:
    seen = []
    torch.cuda.memory._record_memory_history(stacks="python")
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: seen.append(torch.cuda.memory._snapshot()))
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")
    failure = seen[0]["device_traces"][0][-1]
    assert (failure["action"], failure["size"], failure["frames"][0]["filename"]) == ("oom", 4 << 40, __file__)
