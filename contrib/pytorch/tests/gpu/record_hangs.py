"""Makes PyTorch jobs hang, and keeps their flight-recorder dumps: record_hangs.py nccl|gloo FOLDER [JOB...]

With NCCL, all ranks share one GPU, and PyTorch's watchdog writes the dumps. A thread writes them where the watchdog
does not: with Gloo, in a healthy job, and where a call blocks before the watchdog hears of it.
"""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

BACKEND = sys.argv[1]
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"
TIMEOUT = timedelta(seconds=5)
armed = threading.Event()
RANKS_AT_ONCE = 16 if BACKEND == "nccl" else 4


def ones(count: int = 1024, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device=DEVICE).fill_(1)


def wait() -> None:
    if BACKEND == "nccl":
        torch.cuda.synchronize()


def arm(*groups: dist.ProcessGroup) -> None:
    """Shorten the timeouts, once the slow start is over."""
    dist.barrier()
    wait()
    for group in (None, *groups):
        dist.distributed_c10d._set_pg_timeout(TIMEOUT, group)
    armed.set()


def subgroup(name: str, members: list[list[int]]) -> dist.ProcessGroup:
    group = dist.new_subgroups_by_enumeration(members, group_desc=name)[0]
    assert isinstance(group, dist.ProcessGroup)
    dist.all_reduce(ones(), group=group)
    return group


def exchange(send_to: list[int], receive_from: list[int]) -> None:
    batch = [dist.P2POp(dist.isend, ones(1 << 21), peer) for peer in send_to]
    batch += [dist.P2POp(dist.irecv, ones(1 << 21), peer) for peer in receive_from]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def gather_unevenly(rank: int) -> None:
    dist.all_gather([ones(8 + peer) for peer in range(4)], ones(8 + rank))


def healthy(rank: int) -> None:
    pair = subgroup("pair", [[0, 2], [1, 3]])
    dist.broadcast(ones(), 1)
    dist.reduce(ones(), 2)
    dist.all_gather([ones() for _ in range(4)], ones())
    dist.all_gather_into_tensor(ones(4096), ones().view(-1, 1 + rank % 2 if BACKEND == "nccl" else 1).squeeze(1))
    dist.reduce_scatter_tensor(ones(), ones(4096))
    dist.gather(ones(), [ones() for _ in range(4)] if rank == 1 else None, 1)
    dist.scatter(ones(), [ones() for _ in range(4)] if rank == 3 else None, 3)
    dist.all_to_all_single(ones(4 * (rank + 1)), ones(10), [rank + 1] * 4, [1, 2, 3, 4])
    dist.all_gather_object([""] * 4, "x" * rank)
    if rank < 2:
        exchange([1 - rank], [1 - rank])
    if rank < 2:
        dist.send(ones(), rank + 2, group=pair)
    else:
        dist.recv(ones(), rank - 2, group=pair)
    if BACKEND == "nccl":
        gather_unevenly(rank)
        dist.reduce_scatter(ones(8 + rank), [ones(8 + peer) for peer in range(4)])
        dist.all_to_all([ones(rank + 1) for _ in range(4)], [ones(peer + 1) for peer in range(4)])
        with dist.distributed_c10d._coalescing_manager(device=torch.device("cuda:0")):
            dist.all_reduce(ones(8))
            dist.all_reduce(ones(16))
    dist.barrier()
    exchange([(rank + 1) % 4], [(rank - 1) % 4])


def absent(rank: int) -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(DEVICE))
    for step in range(5):
        if step == 2:
            arm()
        if step == 4 and rank == 2:
            time.sleep(600)
        model(ones(64)).sum().backward()


def skipped(rank: int) -> None:
    for step in range(3):
        if step == 1:
            arm()
        if step != 2 or rank != 1:
            dist.all_gather_into_tensor(ones(4 << 20), ones(1 << 20))
        dist.all_reduce(ones())


def size(rank: int) -> None:
    dist.all_reduce(ones(1 << 22))
    arm()
    dist.all_reduce(ones(1 << (22 if rank == 3 else 20)))
    dist.barrier()


def dtype(rank: int) -> None:
    dist.all_reduce(ones(1 << 22, torch.bfloat16))
    arm()
    dist.all_reduce(ones(1 << 22, torch.bfloat16 if rank == 0 else torch.float32))
    dist.barrier()


def unmatched(rank: int) -> None:
    for step in range(14):
        if step == 1:
            arm()
        if rank > 0:
            dist.recv(ones(), rank - 1)
        if step == 13 and rank == 1:
            time.sleep(600)
        if rank < 3:
            dist.send(ones(), rank + 1)
    dist.all_reduce(ones())


def crossed(rank: int) -> None:
    for step in range(2):
        if rank % 2 == 0 and (step == 0 or rank == 0):
            dist.send(ones(), rank ^ 1)
            dist.recv(ones(), rank ^ 1)
        else:
            dist.recv(ones(), rank ^ 1)
            dist.send(ones(), rank ^ 1)
        if step == 0:
            arm()
    dist.barrier()


def batch(rank: int) -> None:
    for step in range(12):
        if step == 1:
            arm()
        exchange([] if step == 11 and rank == 3 else [(rank + 1) % 4], [(rank - 1) % 4])
    dist.all_reduce(ones())


def order(rank: int) -> None:
    first = subgroup("first", [[0, 1, 2, 3]])
    second = subgroup("second", [[0, 1, 2, 3]])
    arm(first, second)
    for group in (second, first) if rank == 2 else (first, second):
        dist.all_reduce(ones(), group=group)


def killed(rank: int) -> None:
    arm()
    if rank == 3:
        os._exit(1)
    dist.all_reduce(ones())


def kernel(rank: int) -> None:
    torch.cuda._sleep(1)
    arm()
    tensor = ones()
    if rank == 1:
        torch.cuda._sleep(1 << 40)
    dist.all_reduce(tensor)


def uneven(rank: int) -> None:
    gather_unevenly(rank)
    arm()
    if rank == 0:
        time.sleep(600)
    gather_unevenly(rank)


def splits(rank: int) -> None:
    for step in range(2):
        expected = [1 << 20, 1 << 20, 1 << 20, 1 << (22 if step == 1 and rank == 2 else 20)]
        dist.all_to_all_single(ones(sum(expected)), ones(4 << 20), expected, [1 << 20] * 4)
        if step == 0:
            arm()
    dist.barrier()


def sharded(rank: int) -> None:
    mesh = init_device_mesh(DEVICE, (2, 4), mesh_dim_names=("replicate", "shard"))
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).to(DEVICE)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    for step in range(4):
        if step == 2:
            arm(*mesh.get_all_groups())
        if step == 3 and rank == 5:
            time.sleep(600)
        model(ones(64)).sum().backward()


def grid(rank: int) -> None:
    """Run two replicas of a pipeline of four stages, each of two ranks."""
    tensor = subgroup("tensor", [[r, r + 1] for r in range(0, 16, 2)])
    data = subgroup("data", [[r, r + 2] for r in range(16) if r % 4 < 2])
    pipeline = subgroup("pipeline", [list(range(r, 16, 4)) for r in range(4)])
    for step in range(7):
        if step == 1:
            arm(tensor, data, pipeline)
        if rank >= 4:
            dist.recv(ones(), rank - 4, group=pipeline)
        if step == 6 and rank == 9:
            time.sleep(600)
        dist.all_reduce(ones(2048), group=tensor)
        if rank < 12:
            dist.send(ones(), rank + 4, group=pipeline)
            dist.recv(ones(), rank + 4, group=pipeline)
        if rank >= 4:
            dist.send(ones(), rank - 4, group=pipeline)
        dist.all_reduce(ones(4096), group=data)
        wait()
    dist.all_reduce(ones(1))


WRAPPED = {"TORCH_FR_BUFFER_SIZE": "10"}
JOBS: dict[Callable[[int], None], tuple[int, dict[str, str]]] = {
    healthy: (4, {}),
    absent: (4, {}),
    skipped: (4, {}),
    size: (4, {}),
    dtype: (4, {}),
    unmatched: (4, WRAPPED),
    crossed: (4, {}),
    batch: (4, WRAPPED),
    order: (4, {}),
    killed: (4, {}),
    kernel: (4, {"TORCH_NCCL_ENABLE_TIMING": "1"}),
    uneven: (4, {}),
    splits: (4, {}),
    sharded: (8, {}),
    grid: (16, {"TORCH_FR_BUFFER_SIZE": "20"}),
}


def write_other_forms(folder: Path, rank: int, finished: threading.Event) -> None:
    """Write the JSON form, and the form with only unfinished entries, once the job has finished or timed out."""
    own = folder / "pickle" / f"nccl_trace_rank_{rank}"
    while not finished.is_set() and not armed.wait(0.1):
        pass
    deadline = time.monotonic() + 3 * TIMEOUT.total_seconds()
    while not finished.wait(0.1) and not own.exists() and time.monotonic() < deadline:
        pass
    time.sleep(0.3)
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace" if BACKEND == "nccl" else "_dump_fr_trace")
    as_json = getattr(torch._C._distributed_c10d, dump.__name__ + "_json")
    if not own.exists():
        own.write_bytes(dump())
    (folder / "json" / f"rank{rank}.json").write_bytes(as_json())
    (folder / "active" / f"_dump_{rank}").write_bytes(dump(includeStackTraces=False, onlyActive=True))


def run_rank(job: Callable[[int], None], folder: Path, rank: int) -> None:
    ranks, variables = JOBS[job]
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(29600 + list(JOBS).index(job)),
        NCCL_HOSTID=f"host{rank}",
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_NVLS_ENABLE="0",
        TORCH_FR_BUFFER_SIZE="2000",
        TORCH_FR_DUMP_TEMP_FILE=str(folder / "pickle" / "nccl_trace_rank_"),
        TORCH_NCCL_DUMP_ON_TIMEOUT="1",
    )
    os.environ.update(variables)
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    finished = threading.Event()
    eager = torch.device("cuda:0") if job is sharded and BACKEND == "nccl" else None
    dist.init_process_group(BACKEND, rank=rank, world_size=ranks, device_id=eager)
    threading.Thread(target=write_other_forms, args=(folder, rank, finished)).start()
    dist.all_reduce(ones())
    try:
        job(rank)
        wait()
        if job is healthy:
            finished.set()
    except RuntimeError as error:
        print(error, file=sys.stderr, flush=True)
    time.sleep(600)


def record(jobs: list[Callable[[int], None]], root: Path) -> None:
    processes, expected = [], []
    for job in jobs:
        folder = root / job.__name__
        for form in ("pickle", "json", "active"):
            (folder / form).mkdir(parents=True)
        for rank in range(JOBS[job][0]):
            processes.append(multiprocessing.get_context("fork").Process(target=run_rank, args=(job, folder, rank)))
            processes[-1].start()
            if job is not killed or rank != 3:
                expected.append(folder / "active" / f"_dump_{rank}")
    start = time.monotonic()
    while time.monotonic() < start + 70 and not all(path.exists() for path in expected):
        time.sleep(0.2)
    time.sleep(1)
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
    missing = [str(path) for path in expected if not path.exists()]
    print(*(job.__name__ for job in jobs), f"{time.monotonic() - start:.0f} s", "missing:", missing, flush=True)


def main() -> None:
    waiting = [job for job in JOBS if job.__name__ in sys.argv[3:] or len(sys.argv) == 3]
    while waiting:
        jobs = [waiting.pop(0)]
        while waiting and sum(JOBS[job][0] for job in [*jobs, waiting[0]]) <= RANKS_AT_ONCE:
            jobs.append(waiting.pop(0))
        record(jobs, Path(sys.argv[2]))


main()
