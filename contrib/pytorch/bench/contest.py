"""Runs one workload on several allocators, each in a process of its own.

The processes start and warm up side by side. Then they take turns on the GPU, a few steps at a
time, so that a drift in the machine's speed falls on all alike.
"""

from __future__ import annotations

import multiprocessing
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
import training

import segalloc_torch

TURN = 2  # The number of steps in a turn. The host can run ahead in the second.
WARM_UP = 3  # The number of turns that are not timed.
TIMEOUT = 120  # The seconds that a process may take to answer.


@dataclass(frozen=True)
class Turn:
    """What a process reports after some steps. The statistics cover its whole life."""

    seconds: float
    losses: list[float]
    stats: dict[str, int]
    device: str


@dataclass
class Result:
    """One process's turns. The first ones load kernels, and the very first shares the GPU."""

    allocator: str
    turns: list[Turn]


class ContestError(Exception):
    """A process has ended or hung. If it raised, it has printed its own traceback."""


def choose_allocator(name: str) -> None:
    """Choose default, expandable, segalloc, or segalloc=SETTINGS, before CUDA is used."""
    kind, _, settings = name.partition("=")
    if kind == "segalloc":
        segalloc_torch.install(settings)
    elif kind == "expandable":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    elif kind != "default":
        raise ValueError(f"no allocator {name!r}")


def serve(allocator: str, name: str, pipe: Connection) -> None:
    """Take a turn whenever the pipe asks, until the process is ended."""
    choose_allocator(allocator)
    workload = training.make(name)
    if allocator == "expandable" and not all(s["is_expandable"] for s in torch.cuda.memory_snapshot()):
        raise RuntimeError("expandable segments are not on")
    while steps := pipe.recv():
        torch.cuda.synchronize()
        start = time.perf_counter()
        losses = torch.stack([workload.step() for _ in range(steps)]).tolist()
        seconds = time.perf_counter() - start
        pipe.send(Turn(seconds, losses, torch.cuda.memory_stats(), torch.cuda.get_device_name()))


class Contestant:
    """A process that runs serve."""

    def __init__(self, allocator: str, workload: str) -> None:
        context = multiprocessing.get_context("forkserver")  # The imports take seconds, so they are made once.
        context.set_forkserver_preload(["contest", "transformers.modeling_utils"])
        self.allocator = allocator
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(allocator, workload, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def begin_turn(self) -> None:
        try:
            self.pipe.send(TURN)
        except OSError as error:
            raise ContestError(f"the process of {self.allocator} has ended") from error

    def end_turn(self) -> Turn:
        try:
            if not self.pipe.poll(TIMEOUT):
                raise ContestError(f"the process of {self.allocator} gave no answer in {TIMEOUT} s")
            turn: Turn = self.pipe.recv()
        except (EOFError, OSError) as error:
            raise ContestError(f"the process of {self.allocator} has ended") from error
        return turn


def compete(workload: str, allocators: list[str], steps: int) -> list[Result]:
    """Return a result for each entry of allocators."""
    contestants = [Contestant(allocator, workload) for allocator in allocators]
    try:
        return take_turns(contestants, steps // TURN)
    finally:
        for c in contestants:
            c.process.kill()
        for c in contestants:
            c.process.join()


def take_turns(contestants: list[Contestant], turns: int) -> list[Result]:
    for c in contestants:
        c.begin_turn()
    results = [Result(c.allocator, [c.end_turn()]) for c in contestants]
    order = list(zip(contestants, results, strict=True))
    for _ in range(turns - 1):
        order.append(order.pop(0))
        for c, result in order:
            c.begin_turn()
            result.turns.append(c.end_turn())
    return results
