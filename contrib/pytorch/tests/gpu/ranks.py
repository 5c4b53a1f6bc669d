"""Programs of two ranks on one GPU, for test_nccl.py. Usage: ranks.py PROGRAM, under torchrun."""

import contextlib
import ctypes
import gc
import json
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import segalloc_torch

RANK = int(os.environ["RANK"])
MIB = 1 << 20


def join() -> None:
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))


def registered() -> list[bool]:
    """Report for each segment whether a communicator holds it."""
    return [bool(segment.get("registered")) for segment in segalloc_torch.snapshot()["segments"]]


def check_gather(size: int, make: Callable[[int], torch.Tensor] = lambda n: torch.empty(n, device="cuda")) -> None:
    mine, both = make(size).fill_(RANK + size % 7), make(2 * size)
    dist.all_gather_into_tensor(both, mine)
    low, high = both.view(2, -1).aminmax(dim=1)
    assert low.tolist() == high.tolist() == [size % 7, 1 + size % 7]


def train() -> dict[str, object]:
    """Train with DDP and with both kinds of FSDP, from a model that is older than the group."""
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    def build() -> torch.nn.Sequential:
        torch.manual_seed(0)
        blocks = [
            torch.nn.Sequential(torch.nn.Linear(2048, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 2048))
            for _ in range(4)
        ]
        return torch.nn.Sequential(*blocks).cuda()

    def shard(model: torch.nn.Sequential) -> torch.nn.Module:
        for block in model:
            fully_shard(block)
        return fully_shard(model)

    models = [build()]
    join()
    results: dict[str, object] = {}
    for name, wrap in {
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "fsdp": lambda model: FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({torch.nn.Linear})),
        "fsdp2": shard,
    }.items():
        wrapped = wrap(models.pop() if models else build())
        optimizer = torch.optim.Adam(wrapped.parameters(), 1e-4)
        torch.manual_seed(1 + RANK)
        losses = []
        for step in range(10):
            x = torch.randn(500 + 700 * (step * 3 % 10) + 64 * RANK, 2048, device="cuda")
            loss = (wrapped(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        assert not segalloc_torch.installed() or all(registered())
        results[name] = torch.stack(losses).tolist()
        results[f"{name} MiB"] = torch.cuda.max_memory_reserved() // MIB
        del wrapped, optimizer, loss, losses
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    dist.destroy_process_group()
    return results


def churn() -> None:
    """Map and unmap segments on one thread while groups are made and used on another."""
    done = threading.Event()

    def disturb() -> None:
        sizes = random.Random(RANK)
        while not done.is_set():
            torch.empty(sizes.randint(1, 80) * MIB, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()

    thread = threading.Thread(target=disturb, daemon=True)
    thread.start()
    join()
    sizes = random.Random(2)
    for _ in range(150):
        check_gather(sizes.randint(1, 16) * MIB + sizes.randint(0, 6))
    done.set()
    thread.join()
    kept = torch.ones(MIB, device="cuda")
    assert torch.cuda.memory_stats()["num_device_free"] > 100
    assert all(registered())
    dist.destroy_process_group()
    assert registered()
    assert not any(registered())
    del kept
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def abort() -> None:
    """Rank 0 aborts a collective that hangs. Its peer launches late, and aborts too."""
    join()
    mine, both = torch.ones(32 * MIB, device="cuda"), torch.empty(64 * MIB, device="cuda")
    dist.all_gather_into_tensor(both, mine)
    torch.cuda.synchronize()
    time.sleep(RANK)
    with contextlib.suppress(dist.DistError):
        dist.all_gather_into_tensor(both, mine, async_op=True)
    time.sleep(0.3)
    dist.distributed_c10d._abort_process_group()
    assert not any(registered())
    assert mine.sum().item() == 32 * MIB
    del mine, both
    torch.cuda.empty_cache()
    assert torch.ones(5, device="cuda").sum().item() == 5


def foreign() -> None:
    """Only rank 0's tensors are from cudaMalloc, which NCCL cannot register."""

    def make(size: int) -> torch.Tensor:
        torch.cuda.caching_allocator_enable(RANK != 0)
        made = torch.empty(size, device="cuda")
        torch.cuda.caching_allocator_enable(True)
        return made

    join()
    size = 16 * MIB
    check_gather(size, make)
    for root in (0, 1):
        x = make(size).fill_(RANK + 1)
        dist.broadcast(x, root)
        assert (x == root + 1).all()
        x.fill_(RANK + 5)
        dist.send(x, 1 - root) if root == RANK else dist.recv(x, root)
        assert (x == root + 5).all()
    x = make(size).fill_(RANK + 1)
    dist.all_reduce(x)
    assert (x == 3).all()
    halves = x.view(2, -1)
    halves[RANK].fill_(RANK + 7)
    dist.all_gather_into_tensor(x, halves[RANK])
    assert halves.mean(dim=1).tolist() == [7, 8]
    dist.reduce_scatter_tensor(halves[RANK], x)
    assert (halves[RANK] == 14 + 2 * RANK).all()
    y = make(size)
    dist.all_to_all_single(y, x.fill_(RANK))
    assert y.view(2, -1).mean(dim=1).tolist() == [0, 1]
    dist.destroy_process_group()


def capture() -> None:
    join()
    mine = torch.zeros(8 * MIB, device="cuda")
    check_gather(8 * MIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        both = torch.empty(16 * MIB, device="cuda")
        dist.all_gather_into_tensor(both, mine + RANK)
    for value in range(3):
        mine.fill_(value)
        torch.cuda.empty_cache()
        graph.replay()
        assert both.view(2, -1).mean(dim=1).tolist() == [value, value + 1]
    del graph
    dist.destroy_process_group()
    assert not any(registered())


def pools() -> None:
    """Register MemPools: a plain one, one with ncclMemAlloc, and each as windows."""
    nccl = ctypes.CDLL("libnccl.so.2")

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def take(size: int, _device: int, _stream: int) -> int | None:
        start = ctypes.c_void_p()
        nccl.ncclMemAlloc(ctypes.byref(start), ctypes.c_size_t(size))
        return start.value

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def give(start: int, _size: int, _device: int, _stream: int) -> None:
        nccl.ncclMemFree(ctypes.c_void_p(start))

    from_nccl = torch._C._cuda_customAllocator(*(ctypes.cast(f, ctypes.c_void_p).value for f in (take, give)))
    join()
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    for allocator, symmetric in [(None, False), (from_nccl, False), (None, True), (from_nccl, True)]:
        pool = torch.cuda.MemPool(allocator)

        def make(size: int, pool: torch.cuda.MemPool = pool) -> torch.Tensor:
            with torch.cuda.use_mem_pool(pool):
                return torch.empty(size, device="cuda")

        make(4 * MIB)
        backend.register_mem_pool(pool, symm=symmetric)
        check_gather(4 * MIB, make)
        check_gather(MIB)
        assert sum(registered()) == (0 if symmetric else 2)
        backend.deregister_mem_pool(pool)
        check_gather(4 * MIB, make)
        assert not any(registered())
        del pool, make
    dist.destroy_process_group()


torch.cuda.set_device(0)
result = globals()[sys.argv[1]]()
Path(f"result{RANK}.json").write_text(json.dumps(result))
