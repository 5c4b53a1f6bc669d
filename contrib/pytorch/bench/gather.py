"""Times an all-gather of 128 MiB from each rank, on whichever allocator the process has.

export TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK=1
torchrun --nproc-per-node 2 gather.py
torchrun --nproc-per-node 2 -m segalloc_torch gather.py
"""

import os
import statistics
import time

import torch
import torch.distributed as dist

SIZE, WARM_UP, RUNS = 128 << 20, 5, 100


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    mine = torch.ones(SIZE, dtype=torch.uint8, device=device)
    everyone = torch.empty(SIZE * dist.get_world_size(), dtype=torch.uint8, device=device)
    times = []
    for _ in range(WARM_UP + RUNS):
        start = time.perf_counter()
        dist.all_gather_into_tensor(everyone, mine)
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    if dist.get_rank() == 0:
        timed = times[WARM_UP:]
        print(f"{torch.cuda.get_allocator_backend()}: median {statistics.median(timed):.2f} ms, best {min(timed):.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
