"""Records training and inference runs, each with what PyTorch's own tensors add up to at several moments.

`categories.py DIR NAME` writes DIR/NAME.pickle.gz, a snapshot, and DIR/NAME.json.gz, the ground truth.
`categories.py DIR` records every run, each in a process of its own. It needs a GPU, transformers and torchvision.
"""

from __future__ import annotations

import contextlib
import gzip
import json
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import models
import torch
from torch import distributed, nn
from torch.utils import checkpoint

STEPS = 4
RANKS = 4  # of a sharded run, whose other ranks are PyTorch's fake process group

OPTIMIZERS: dict[str, Callable[[list[nn.Parameter]], torch.optim.Optimizer]] = {
    "adamw": lambda p: torch.optim.AdamW(p, lr=1e-5),
    "fused": lambda p: torch.optim.AdamW(p, lr=1e-5, fused=True),
    "loop": lambda p: torch.optim.Adam(p, lr=1e-5, foreach=False),
    "amsgrad": lambda p: torch.optim.Adam(p, lr=1e-5, amsgrad=True),
    "momentum": lambda p: torch.optim.SGD(p, lr=1e-5, momentum=0.9),
    "sgd": lambda p: torch.optim.SGD(p, lr=1e-5),
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=1e-5),
    "rmsprop": lambda p: torch.optim.RMSprop(p, lr=1e-5, momentum=0.9),
    "adafactor": lambda p: torch.optim.Adafactor(p, lr=1e-5),
}


@dataclass(frozen=True)
class Run:
    """How a model is run and recorded."""

    model: str
    optimizer: str | None = "adamw"  # None is inference
    stacks: Literal["python", "all"] | None = "python"
    first_step: int | None = None  # the step at which recording begins, if not before the model is made
    max_entries: int = sys.maxsize
    annotate: bool = True
    build_on_device: bool = False
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    zero_grad: Literal["last", "first", "before backward"] = "last"
    set_to_none: bool = True
    accumulate: int = 1
    clip: bool = False
    checkpoint: Literal["reentrant", "plain"] | None = None
    frozen: bool = False  # whether only the last third of the parameters is trained
    keep_output: bool = False  # whether the logits stay in a variable until the next step
    fail_in: Literal["forward", "backward"] | None = None  # where the last step runs out of memory
    wrap: Literal["ddp", "ddp-views", "fsdp", "fsdp2", "compile"] | None = None


BF16 = torch.bfloat16

# The rules were developed on these.
DEVELOPMENT = {
    "gpt2": Run("gpt2"),
    "gpt2-native": Run("gpt2", stacks="all", autocast=BF16, clip=True, annotate=False),
    "gpt2-late": Run("gpt2", first_step=2, optimizer="fused", zero_grad="first", annotate=False),
    "gpt2-checkpoint": Run("gpt2", checkpoint="plain", autocast=BF16, keep_output=True),
    "gpt2-fsdp": Run("gpt2", wrap="fsdp", annotate=False),
    "llama-accumulate": Run("llama", build_on_device=True, dtype=BF16, accumulate=3, optimizer="loop", stacks="all"),
    "llama-fsdp2": Run("llama", wrap="fsdp2"),
    "llama-inference": Run("llama", optimizer=None, dtype=BF16, annotate=False),
    "resnet": Run("resnet", optimizer="momentum", set_to_none=False, zero_grad="first", annotate=False),
    "resnet-ddp": Run("resnet", optimizer="momentum", wrap="ddp", autocast=torch.float16, stacks="all"),
    "encoder": Run("encoder", zero_grad="before backward", keep_output=True, annotate=False),
    "encoder-bare": Run("encoder", stacks=None, optimizer="adagrad", annotate=False),
    "encoder-compile": Run("encoder", wrap="compile", annotate=False),
    "mlp": Run("mlp", stacks="all"),
    "mlp-ring": Run("mlp", max_entries=500, set_to_none=False, optimizer="sgd", annotate=False),
    "mlp-fails": Run("mlp", fail_in="backward", annotate=False),
    "mlp-fails-forward": Run("mlp", fail_in="forward", annotate=False),
}

# These were held out at first. Some rules were corrected after a look at them.
SECOND = {
    "bert": Run("bert", autocast=BF16, clip=True, zero_grad="first"),
    "bert-ddp": Run("bert", wrap="ddp-views", optimizer="fused", annotate=False),
    "bert-late": Run("bert", first_step=1, stacks="all", set_to_none=False, optimizer="amsgrad"),
    "bert-fsdp2": Run("bert", wrap="fsdp2", stacks="all", annotate=False),
    "t5": Run("t5", optimizer="adafactor", build_on_device=True, accumulate=2, annotate=False),
    "t5-bare": Run("t5", stacks=None, autocast=BF16, zero_grad="before backward"),
    "qwen-frozen": Run("qwen", frozen=True, dtype=BF16, stacks="all", keep_output=True, annotate=False),
    "qwen-checkpoint": Run("qwen", checkpoint="reentrant", build_on_device=True, optimizer="fused"),
    "qwen-ring": Run("qwen", max_entries=6000, autocast=torch.float16, annotate=False),
    "vit": Run("vit", optimizer="rmsprop", autocast=BF16, keep_output=True, annotate=False),
    "vit-inference": Run("vit", optimizer=None, stacks="all"),
    "mobilenet": Run("mobilenet", optimizer="momentum", zero_grad="before backward", stacks="all", annotate=False),
    "mobilenet-late": Run("mobilenet", first_step=2, optimizer="loop", accumulate=2),
    "lstm": Run("lstm", optimizer="sgd", clip=True, zero_grad="first", annotate=False),
    "mlp-compile": Run("mlp", wrap="compile", autocast=BF16, stacks="all", optimizer="fused"),
}

# No rule was changed for these.
HELD_OUT = {
    "opt": Run("opt", autocast=BF16, optimizer="fused", clip=True, stacks="all", annotate=False),
    "opt-fsdp": Run("opt", wrap="fsdp", first_step=1, autocast=BF16),
    "opt-ddp": Run("opt", wrap="ddp", first_step=2, accumulate=2, annotate=False),
    "opt-fails": Run("opt", fail_in="backward", stacks="all", zero_grad="first"),
    "neox-checkpoint": Run("neox", checkpoint="plain", stacks="all", dtype=BF16, annotate=False),
    "neox-fsdp2": Run("neox", wrap="fsdp2", first_step=2, optimizer="fused", annotate=False),
    "neox-bare": Run("neox", stacks=None, first_step=1, accumulate=2, annotate=False),
    "mixtral": Run("mixtral", build_on_device=True, dtype=BF16, zero_grad="first", keep_output=True),
    "mixtral-ring": Run("mixtral", max_entries=5000, optimizer="loop", annotate=False),
    "convnext": Run("convnext", autocast=torch.float16, set_to_none=False, annotate=False),
    "convnext-late": Run("convnext", first_step=2, optimizer="momentum", stacks="all"),
    "densenet": Run("densenet", optimizer="momentum", frozen=True, zero_grad="before backward", annotate=False),
    "swin-bare": Run("swin", stacks=None, autocast=BF16, zero_grad="first", annotate=False),
    "swin-inference": Run("swin", optimizer=None, build_on_device=True, annotate=False),
    "encoder-compile-late": Run("encoder", wrap="compile", first_step=2, autocast=BF16, stacks="all"),
}

RUNS = DEVELOPMENT | SECOND | HELD_OUT


class Saved:
    """A tensor that autograd keeps for the backward pass."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()


def storages(tensors: Iterable[object]) -> dict[int, int]:
    """Return the bytes of the tensors' distinct storages, by address."""
    found = {}
    for tensor in tensors:
        local = getattr(tensor, "_local_tensor", tensor)  # this rank's shard of a DTensor
        if isinstance(local, torch.Tensor) and local.device.type == models.DEVICE:
            storage = local.untyped_storage()
            if storage.nbytes() > 0:
                found[storage.data_ptr()] = storage.nbytes()
    return found


def calls_so_far() -> int:
    """Return the number of allocations and frees since the process began, which places a moment in the trace."""
    stats = torch.cuda.memory_stats()
    return int(stats["allocation.all.allocated"] + stats["allocation.all.freed"])


class Truth:
    """Asks PyTorch which storages are parameters, gradients, optimizer state and saved tensors."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self.model = model
        self.optimizer = optimizer
        self.saved: weakref.WeakSet[Saved] = weakref.WeakSet()
        self.marks: list[dict[str, Any]] = []

    def pack(self, tensor: torch.Tensor) -> Saved:
        saved = Saved(tensor)
        self.saved.add(saved)
        return saved

    def watching(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self.pack, lambda saved: saved.tensor)

    def mark(self, name: str) -> None:
        """Note the storages of each category. One that is in two categories counts in the first."""
        parameters = list(self.model.parameters())
        state = []
        if self.optimizer:
            parameters += self.optimizer.param_groups[0]["params"]
            state = [value for values in self.optimizer.state.values() for value in values.values()]
        gathered = [getattr(p, "_full_param_padded", None) for p in parameters]  # what FSDP makes of the shards
        categories = {
            "parameters": storages([*parameters, *gathered, *self.model.buffers()]),
            "gradients": storages(p.grad for p in parameters if p.is_leaf),
            "optimizer state": storages(state),
            "activations": storages(saved.tensor for saved in self.saved),
        }
        seen: set[int] = set()
        for category, found in categories.items():
            categories[category] = {address: size for address, size in found.items() if address not in seen}
            seen.update(found)
        self.marks.append({"name": name, "calls": calls_so_far(), "storages": categories})


def wrap(model: models.Model, run: Run) -> nn.Module:
    if run.wrap is None:
        return model
    if run.wrap == "compile":
        model.compile()
        return model
    if run.wrap in ("ddp", "ddp-views"):
        backend = distributed.get_default_backend_for_device(models.DEVICE)
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=run.wrap == "ddp-views")

    from torch.distributed import device_mesh, fsdp
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    if run.wrap == "fsdp":
        policy = ModuleWrapPolicy({type(model.layers()[0])})
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device(models.DEVICE, 0))
    mesh = device_mesh.init_device_mesh(models.DEVICE, (RANKS,))
    for module in [*model.layers(), model]:
        fsdp.fully_shard(module, mesh=mesh)
    return model


class Program:
    """A model with its optimizer, run a step at a time."""

    def __init__(self, run: Run) -> None:
        self.run = run
        with torch.device(models.DEVICE if run.build_on_device else "cpu"):
            self.model = models.make(run.model)
        self.model.to(models.DEVICE, run.dtype)
        self.model.train(run.optimizer is not None)
        if run.checkpoint:
            self.model.checkpoint(reentrant=run.checkpoint == "reentrant")
        if run.frozen:
            parameters = list(self.model.parameters())
            for parameter in parameters[: 2 * len(parameters) // 3]:
                parameter.requires_grad_(False)
        self.wrapped = wrap(self.model, run)
        self.optimizer = None
        if run.optimizer:
            self.optimizer = OPTIMIZERS[run.optimizer]([p for p in self.wrapped.parameters() if p.requires_grad])
        self.scaler = torch.GradScaler(models.DEVICE, init_scale=8, enabled=run.autocast == torch.float16)
        self.truth = Truth(self.wrapped, self.optimizer)
        self.output: torch.Tensor | None = None

    def phase(self, name: str) -> contextlib.AbstractContextManager[object]:
        return torch.profiler.record_function(name) if self.run.annotate else contextlib.nullcontext()

    def predict(self) -> torch.Tensor:
        batch, target = (tensor.to(models.DEVICE) for tensor in self.model.batch())
        autocast = torch.autocast(models.DEVICE, self.run.autocast, enabled=self.run.autocast is not None)
        # Recording Python's stacks while checkpointing stops a recomputation early is a SystemError in PyTorch 2.11.
        to_the_end = checkpoint.set_checkpoint_early_stop(False)
        with self.phase("## forward ##"), self.truth.watching(), autocast, to_the_end:
            output = self.wrapped(batch)
            loss = nn.functional.cross_entropy(output.flatten(0, -2), target.flatten())
        if self.run.keep_output:
            self.output = output
        return loss

    def zero_grad(self, when: str) -> None:
        if self.optimizer and self.run.zero_grad == when:
            self.optimizer.zero_grad(set_to_none=self.run.set_to_none)

    def fail(self, *_: object) -> None:
        self.truth.mark("at the failure")
        torch.empty(1 << 50, dtype=torch.uint8, device=models.DEVICE)

    def failing_step(self) -> None:
        """Run out of memory halfway through a pass."""
        leaves = [module for module in self.model.modules() if isinstance(module, nn.Linear)]
        middle = leaves[len(leaves) // 2]
        if self.run.fail_in == "forward":
            middle.register_forward_hook(self.fail)
        else:
            middle.weight.register_post_accumulate_grad_hook(self.fail)
        with contextlib.suppress(torch.OutOfMemoryError):
            self.step()

    def step(self) -> None:
        if not self.optimizer:
            with torch.no_grad():
                self.predict()
            self.truth.mark("after forward")
            return
        self.zero_grad("first")
        for _ in range(self.run.accumulate):
            loss = self.predict()
            self.truth.mark("after forward")
            self.zero_grad("before backward")
            with self.phase("## backward ##"):
                self.scaler.scale(loss).backward()
            self.truth.mark("after backward")
        with self.phase("## optimizer ##"):
            if self.run.clip:
                nn.utils.clip_grad_norm_(self.wrapped.parameters(), 1.0)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.truth.mark("after optimizer")
        self.zero_grad("last")


def record(name: str, directory: Path) -> None:
    run = RUNS[name]

    def start() -> None:
        context = "all" if run.stacks else None
        torch.cuda.memory._record_memory_history(
            context=context, stacks=run.stacks or "python", max_entries=run.max_entries
        )

    if run.first_step is None:
        start()
    program = Program(run)
    for step in range(STEPS):
        if step == run.first_step:
            start()
        program.step()
    if run.fail_in:
        program.failing_step()
    program.truth.mark("at the end")
    with gzip.open(directory / f"{name}.pickle.gz", "wb") as file:
        pickle.dump(torch.cuda.memory._snapshot(), file)
    with gzip.open(directory / f"{name}.json.gz", "wt") as text:
        json.dump({"held_out": name in HELD_OUT, "marks": program.truth.marks}, text)


def record_apart(name: str, directory: Path) -> bool:
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    status = subprocess.run([sys.executable, __file__, directory, name], env=environment, check=False).returncode
    print(name, "failed" if status else "recorded", flush=True)
    return status == 0


def main() -> None:
    directory = Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    if len(sys.argv) > 2:
        record(sys.argv[2], directory)
        return
    slowest_first = sorted(RUNS, key=lambda name: (RUNS[name].wrap != "compile", RUNS[name].stacks != "all"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        recorded = list(pool.map(lambda name: record_apart(name, directory), slowest_first))
    sys.exit(0 if all(recorded) else 1)


if __name__ == "__main__":
    main()
