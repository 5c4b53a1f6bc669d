from pathlib import Path

import pytest
import torch
from programs import output_of, start

import segalloc_torch

MiB = 1 << 20


def block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_statistics_and_empty_cache() -> None:
    assert torch.cuda.get_allocator_backend() == "segalloc"
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    x, nothing = block(100 * MiB), block(0)
    assert nothing.data_ptr() == 0
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == allocated + 100 * MiB
    del x
    assert torch.cuda.memory_reserved() >= allocated + 100 * MiB
    torch.cuda.empty_cache()
    stats = segalloc_torch.stats()
    assert stats["reserved_bytes.all.current"] == reserved
    assert stats["allocated_bytes.all.peak"] == allocated + 100 * MiB
    assert "num_reclaims" in stats
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_a_tensor_that_spans_pages() -> None:
    program = """
        segalloc_torch.install()
        torch.empty(5 << 20, device="cuda")  # Its idle segment is too small for x, so the pool turns to pages.
        x = torch.arange(50 << 20, dtype=torch.int32, device="cuda")
        for segment in segalloc_torch.snapshot()["segments"]:
            if any(block["address"] == x.data_ptr() for block in segment["blocks"]):
                print(segment["is_expandable"])
        print(torch.equal(x.clone().cpu(), torch.arange(50 << 20, dtype=torch.int32)))
    """
    assert output_of(start(program)).split() == ["True", "True"]


def test_out_of_memory_explains_and_loses_nothing() -> None:
    total = torch.cuda.mem_get_info()[1]
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. Tried to .* segalloc: .*really full"):
        block(2 * total)
    fraction = (torch.cuda.memory_reserved() + 300 * MiB) / total
    torch.cuda.set_per_process_memory_fraction(fraction)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
    x = block(200 * MiB).fill_(7)
    with pytest.raises(torch.OutOfMemoryError, match="cannot allocate 200 MiB under a limit of"):
        block(200 * MiB)
    assert x.min() == 7
    del x
    assert block(280 * MiB).fill_(1).max() == 1


def test_out_of_memory_in_the_backward_thread() -> None:
    x = torch.ones(1, device="cuda", requires_grad=True)
    x.register_hook(lambda _: block(1 << 50))
    with pytest.raises(torch.OutOfMemoryError, match="segalloc"):
        (x * 2).sum().backward()


def test_snapshots(tmp_path: Path) -> None:
    segalloc_torch.record_history(100)
    x = block(3 * MiB + 1)
    taken = segalloc_torch.snapshot()
    segalloc_torch.record_history(0)
    live = {b["address"]: b for s in taken["segments"] for b in s["blocks"] if b["state"] == "active_allocated"}
    assert live[x.data_ptr()]["requested_size"] == 3 * MiB + 1
    assert [e["addr"] for e in taken["device_traces"][0] if e["action"] == "alloc"] == [x.data_ptr()]
    assert "total_reserved" in torch.cuda._memory_viz.segsum(taken)
    with pytest.raises(RuntimeError, match="is a directory"):
        segalloc_torch.dump(tmp_path)


def test_the_profiler_sees_allocations() -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        x = block(5 * MiB)
    assert x.numel() in [e.device_memory_usage for e in profile.events()]
