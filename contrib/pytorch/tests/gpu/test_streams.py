import ctypes
import random

import pytest
import torch

import segalloc_torch


def gather_on_a_side_stream(*, record: bool) -> int:
    """Build weights on one stream and use them on a slower one, as sharded training does. Count the wrong sums."""
    side, sizes = torch.cuda.Stream(), random.Random(1)
    sums, wanted = [], []
    for layer in range(300):
        size = sizes.randint(1, 8) << 20 if record else 1 << 20
        with torch.cuda.stream(side):
            weights = torch.full((size,), layer, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        if record:
            weights.record_stream(torch.cuda.current_stream())
        torch.cuda._sleep(2_000_000)
        sums.append(weights.sum())
        wanted.append(size * layer)
        del weights
    return sum(got != want for got, want in zip(torch.stack(sums).tolist(), wanted, strict=True))


def test_record_stream_keeps_results_right() -> None:
    before = torch.cuda.memory_reserved()
    assert gather_on_a_side_stream(record=True) == 0
    assert torch.cuda.max_memory_reserved() - before < 1 << 30, "of the 10 GiB that passed through"


def test_without_it_they_are_wrong() -> None:
    assert gather_on_a_side_stream(record=False) > 0


def test_memory_outlasts_the_work_on_it() -> None:
    """Growing sizes make the allocator release or remap idle memory, while the GPU is behind."""
    before, sums = torch.cuda.memory_reserved(), []
    for n in range(1, 20):
        x = torch.ones(n * 30 << 20, dtype=torch.int32, device="cuda")
        torch.cuda._sleep(20_000_000)
        sums.append(x.sum(dtype=torch.int32))
        del x
    assert torch.stack(sums).tolist() == [n * 30 << 20 for n in range(1, 20)]
    assert torch.cuda.max_memory_reserved() - before < 8 << 30, "of the 22 GiB that passed through"


@pytest.mark.parametrize("closed", [True, False])
def test_an_external_stream_can_be_destroyed(closed: bool) -> None:
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    before = torch.cuda.memory_reserved()
    torch.cuda.synchronize()
    for _ in range(100):
        assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        stream = torch.cuda.ExternalStream(handle.value)
        shared = torch.ones(1 << 22, device="cuda")
        stream.wait_stream(torch.cuda.current_stream())
        shared.record_stream(stream)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000)
            x = shared + 1
        torch.cuda.current_stream().wait_stream(stream)
        if closed:
            segalloc_torch.close_stream(stream)
        assert driver.cuStreamDestroy_v2(handle) == 0
        del shared
        assert x.sum() == 2 << 22
        del x
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


def test_the_per_thread_stream_is_refused() -> None:
    with pytest.raises(RuntimeError, match="PER_THREAD"):
        torch.cuda.caching_allocator_alloc(8, stream=2)
