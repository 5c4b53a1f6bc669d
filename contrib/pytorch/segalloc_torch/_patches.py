"""Wraps the calls of PyTorch's that concern an allocator and do not reach it."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Callable

import torch

from . import _shim

# PyTorch reads the first of these that is set.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
SETTERS = ("_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_set_allocator_settings")

# segalloc's settings have these keys too. Each new string of PyTorch's resets the first four.
RESET = ("max_split_size_mb", "max_non_split_rounding_mb", "roundup_power2_divisions", "garbage_collection_threshold")
SHARED = (*RESET, "large_segment_size_mb", "per_process_memory_fraction")
REUSE = "graph_capture_record_stream_reuse"
PAIR = re.compile(r"(\w+):(\[[^\]]*\]|[^,]*)")


def follow_pytorch_settings(shim: _shim.Shim) -> None:
    """Pass PyTorch's own settings on, from its variable now and from its call later."""
    values: dict[str, str] = {}

    def apply(text: str) -> None:
        for key in RESET:
            values.pop(key, None)
        values.update(PAIR.findall("".join(text.split())))
        tuning = ",".join(f"{key}:{values[key]}" for key in SHARED if key in values)
        shim.call("tune", _shim.text(tuning), ctypes.c_int(values.get(REUSE) == "True"))

    def following(setter: Callable[[str], None]) -> Callable[[str], None]:
        @functools.wraps(setter)
        def set_both(text: str) -> None:
            setter(text)
            apply(text)

        return set_both

    apply(next((os.environ[name] for name in VARIABLES if name in os.environ), ""))
    for name in SETTERS:
        if hasattr(torch._C, name):
            setattr(torch._C, name, following(getattr(torch._C, name)))


def report_failed_captures(shim: _shim.Shim) -> None:
    """Tell the shim at once of a capture that has failed.

    PyTorch 2.11 and older do not, and the shim would have to ask a stream that may have been destroyed by then.
    """

    def reporting(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def call(*arguments: object, **options: object) -> None:
            try:
                method(*arguments, **options)
            except BaseException:
                shim.call("notice_failed_captures")
                raise

        return call

    for name in ("capture_begin", "capture_end"):
        setattr(torch.cuda.CUDAGraph, name, reporting(getattr(torch.cuda.CUDAGraph, name)))
