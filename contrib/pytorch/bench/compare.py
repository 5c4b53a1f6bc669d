"""Runs models on each allocator, and compares losses, time a step and peak memory.

The models have random weights, and new shapes at each step:

  gpt2              GPT-2 training on 8 sequences of 128 to 896 tokens
  llama             a Llama of 4 layers, training on 4 sequences of 256 to 2,048 tokens
  gpt2-small-batch  GPT-2 training on 4 sequences of 32 to 512 tokens, where the host sets the pace
  resnet50          ResNet-50 training on images of 160 to 288 pixels
  sharded           fine-tuning on 2,048 to 16,384 tokens, with weights and batches from two side streams
  serving           generation with a Qwen2 of 6 layers, for six requests that come and go, with growing KV caches

Each allocator has a process, and PyTorch's default has two, which shows how much processes differ.
They take turns of two steps, and the first three turns are not timed. A time is compared with the
mean of the default's processes, with two standard errors over the turns. Efficiency is peak requested
over peak reserved bytes. Pending frees count as requested, so all allocators get the least of their peaks.

It exits with 1 if a workload fails or its losses differ. The other workloads still run.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import sys
import time
from dataclasses import dataclass

import torch
from contest import TURN, WARM_UP, ContestError, Result, compete
from training import WORKLOADS

MIB = 1 << 20


@dataclass(frozen=True)
class Row:
    """The figures of one process."""

    allocator: str
    step_ms: float
    slowdown: float
    noise: float  # Two standard errors of the slowdown.
    median_slowdown: float  # That of the median turn, which a stall of the machine does not move.
    requested: int
    reserved: int
    efficiency: float
    maps: int
    late_maps: int
    same_losses: bool


def timed(result: Result) -> list[float]:
    return [turn.seconds for turn in result.turns[WARM_UP:]]


def losses(result: Result) -> list[float]:
    return [loss for turn in result.turns for loss in turn.losses]


def slowdown(seconds: list[float], base: list[float]) -> tuple[float, float]:
    """Return by what part the turns took longer than those of base, and two standard errors of that.

    Turns of the same index have the same shapes, so the error comes from the differences between those.
    """
    ratio = sum(seconds) / sum(base)
    residuals = [ours - ratio * theirs for ours, theirs in zip(seconds, base, strict=True)]
    return ratio - 1, 2 * statistics.stdev(residuals) * math.sqrt(len(base)) / sum(base)


def rows_of(results: list[Result]) -> list[Row]:
    """Compare each process with the mean of those that have the first allocator."""
    first = results[0]
    bases = [timed(r) for r in results if r.allocator == first.allocator]
    base = [statistics.mean(turn) for turn in zip(*bases, strict=True)]
    # Requested bytes include pending frees. With the least peak for all, no allocator gains by holding those longer.
    needed = min(r.turns[-1].stats["requested_bytes.all.peak"] for r in results)
    rows = []
    for r in results:
        halfway, end = r.turns[len(r.turns) // 2 - 1].stats, r.turns[-1].stats
        slower, noise = slowdown(timed(r), base)
        row = Row(
            allocator=r.allocator,
            step_ms=statistics.mean(timed(r)) / TURN * 1000,
            slowdown=slower,
            noise=noise,
            median_slowdown=statistics.median(ours / theirs for ours, theirs in zip(timed(r), base, strict=True)) - 1,
            requested=end["requested_bytes.all.peak"],
            reserved=end["reserved_bytes.all.peak"],
            efficiency=needed / end["reserved_bytes.all.peak"],
            maps=end["num_device_alloc"],
            late_maps=end["num_device_alloc"] - halfway["num_device_alloc"],
            same_losses=losses(r) == losses(first),
        )
        rows.append(row)
    return rows


def against_expandable(row: Row, rows: list[Row]) -> float:
    """Return by what part row reserved more than expandable segments did, or NaN if they did not run."""
    return next((row.reserved / r.reserved - 1 for r in rows if r.allocator == "expandable"), math.nan)


def percent(part: float) -> str:
    return "" if math.isnan(part) else f"{part:+.1%}"


def print_table(lines: list[dict[str, str]]) -> None:
    print("|", " | ".join(lines[0]), "|")
    print("|---" + "|--:" * (len(lines[0]) - 1) + "|")
    for line in lines:
        print("|", " | ".join(line.values()), "|")
    print(flush=True)


def print_workload(rows: list[Row]) -> None:
    lines = [
        {
            "allocator": row.allocator,
            "ms a step": f"{row.step_ms:.2f}",
            f"against {rows[0].allocator}": f"{row.slowdown:+.1%} ± {row.noise:.1%}",
            "median turn": percent(row.median_slowdown),
            "peak requested, MiB": f"{row.requested // MIB:,}",
            "peak reserved, MiB": f"{row.reserved // MIB:,}",
            "against expandable": percent(against_expandable(row, rows)),
            "efficiency": f"{row.efficiency:.1%}",
            "maps": f"{row.maps:,}",
            "late maps": f"{row.late_maps:,}",
            "losses": "the same" if row.same_losses else "DIFFERENT",
        }
        for row in rows
    ]
    print_table(lines)


def print_summary(tables: list[list[Row]]) -> None:
    lines = []
    for rows in zip(*tables, strict=True):
        excess = max(against_expandable(row, table) for row, table in zip(rows, tables, strict=True))
        line = {
            "allocator": rows[0].allocator,
            "efficiency: mean": f"{statistics.mean(r.efficiency for r in rows):.1%}",
            "worst": f"{min(r.efficiency for r in rows):.1%}",
            "reserved against expandable: worst": percent(excess),
            f"time against {tables[0][0].allocator}: mean": percent(statistics.mean(r.slowdown for r in rows)),
            "slowest": percent(max(r.slowdown for r in rows)),
            "losses": "the same" if all(r.same_losses for r in rows) else "DIFFERENT",
        }
        lines.append(line)
    print_table(lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument(
        "--allocators",
        nargs="+",
        default=["default", "expandable", "segalloc", "default"],
        help="default, expandable, segalloc or segalloc=SETTINGS; name one twice to see how processes differ",
    )
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}: choose from {', '.join(WORKLOADS)}")
    if args.steps < 2 * WARM_UP * TURN or args.steps % TURN:
        parser.error(f"--steps must be a multiple of {TURN}, from {2 * WARM_UP * TURN}")
    return args


def main() -> int:
    args = parse_arguments()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Otherwise an import could start CUDA before the fork.
    workloads = args.workloads or list(WORKLOADS)
    tables = []
    for workload in workloads:
        start = time.monotonic()
        try:
            results = compete(workload, args.allocators, args.steps)
        except ContestError as error:
            print(f"{workload} FAILED: {error}\n", flush=True)
            continue
        seen = losses(results[0])
        print(f"{workload}: {args.steps} steps on {results[0].turns[0].device}, PyTorch {torch.__version__}.")
        print(f"The loss went from {seen[0]:.4f} to {seen[-1]:.4f}. It all took {time.monotonic() - start:.0f} s.\n")
        tables.append(rows_of(results))
        print_workload(tables[-1])
    if len(tables) > 1:
        print(f"All {len(tables)} workloads that finished:\n")
        print_summary(tables)
    same = all(row.same_losses for rows in tables for row in rows)
    return 0 if same and len(tables) == len(workloads) else 1


if __name__ == "__main__":
    sys.exit(main())
