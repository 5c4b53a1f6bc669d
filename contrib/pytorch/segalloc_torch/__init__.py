"""segalloc as PyTorch's CUDA allocator.

    import segalloc_torch
    segalloc_torch.install()  # before the first use of CUDA

Or, with no edit to a script: python -m segalloc_torch train.py

After that, torch.cuda.memory_stats, empty_cache and the like report on segalloc and act on it.
"""

from __future__ import annotations

import ctypes
import operator
import os
import pickle
import sys
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _build, _shim

# PyTorch reads its variables when it is imported, so python -m segalloc_torch leaves that to the script.
if TYPE_CHECKING:
    import torch

__all__ = ["close_stream", "dump", "install", "installed", "record_history", "snapshot", "stats"]

_lock = threading.Lock()
_current: _shim.Shim | None = None
_at_startup = False  # Whether python -m segalloc_torch has installed it, and the script has not.


def _renew_lock() -> None:
    """Another thread may have held it at the fork."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def install(settings: str = "") -> None:
    """Make segalloc this process's allocator, for good. Call it before CUDA is used.

    settings, as in "policy:tight,limit:40GiB", apply after those of SEGALLOC_CONF. A mistake
    in them is raised when a device is first used. A second call must give the same ones.

    The first call with a version of PyTorch compiles a shim, which is then cached.
    It sets NCCL_GRAPH_REGISTER=0 unless that variable is set. It does not affect the processes that this one
    spawns, which need segalloc in order to receive its tensors: call it there too, or use python -m segalloc_torch.
    """
    global _current, _at_startup
    import torch

    from . import _patches

    if not isinstance(settings, str):
        raise TypeError(f'settings must be a string such as "policy:tight", not {type(settings).__name__}')
    with _lock:
        if _current is not None and settings == _current.settings:
            return
        if _current is not None and not _at_startup:
            raise RuntimeError(f"segalloc is installed already, with the settings {_current.settings!r}")
        if torch.version.cuda is None:
            raise RuntimeError("segalloc needs a CUDA build of PyTorch")
        if torch.cuda.is_initialized():
            raise RuntimeError("call segalloc_torch.install() before the first use of CUDA")
        target = _build.Target(
            root=Path(torch.__file__).parent,
            version=f"{torch.__version__} {torch.version.git_version}",
            cuda=torch.version.cuda,
            cxx11_abi=torch.compiled_with_cxx11_abi(),
        )
        with _build.shim_for(target) as shim:
            loaded = _shim.Shim(shim, _build.library(), settings)
        _patches.follow_pytorch_settings(loaded)
        _patches.report_failed_captures(loaded)
        _current, _at_startup = loaded, False
        # NCCL would register each tensor of a captured collective as one allocation, and a tensor may span pages.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def _install_at_startup() -> None:
    """Install with no settings, which the script may still give."""
    global _at_startup
    install()
    _at_startup = True


def installed() -> bool:
    """Report whether install has succeeded."""
    return _current is not None


def stats(device: torch.device | str | int | None = None) -> dict[str, int]:
    """Return torch.cuda.memory_stats, with two more keys.

    num_reclaims counts the allocations that released idle segments first, and num_handovers
    counts the idle segments that one stream took over from another.
    """
    import torch

    shim = _installed_shim()
    torch.cuda.init()
    index = _index_of(device)
    reclaims, handovers = ctypes.c_int64(), ctypes.c_int64()
    shim.call("counters", ctypes.c_int(index), ctypes.byref(reclaims), ctypes.byref(handovers))
    return {**torch.cuda.memory_stats(index), "num_reclaims": reclaims.value, "num_handovers": handovers.value}


def record_history(max_entries: int = 1_000_000) -> None:
    """Keep each device's latest events, without stacks, and discard those kept so far. Zero keeps none."""
    if not 0 <= operator.index(max_entries) <= sys.maxsize:
        raise ValueError(f"max_entries is {max_entries}; it must be from 0 to sys.maxsize")
    _installed_shim().call("record_history", ctypes.c_size_t(max_entries))


def dump(path: str | os.PathLike[str]) -> None:
    """Write a snapshot of every device in use: a pickle, or JSON if path ends in .json. A further .gz gzips it."""
    import torch

    _installed_shim().call("dump", ctypes.c_int(torch.cuda.current_device()), _shim.text(path))


def snapshot() -> dict[str, Any]:
    """Return a snapshot, in the form of torch.cuda.memory._snapshot."""
    with tempfile.TemporaryFile() as file:  # It has no name, so a process that is killed leaves nothing behind.
        dump(f"/proc/self/fd/{file.fileno()}")
        taken: dict[str, Any] = pickle.load(file)
    return taken


def close_stream(stream: torch.cuda.Stream) -> None:
    """Wait for a torch.cuda.ExternalStream that is about to be destroyed, and give its cache to the other streams."""
    import torch

    if not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"stream must be a torch.cuda.Stream, not {type(stream).__name__}")
    _installed_shim().call("close_stream", ctypes.c_int(stream.device.index), ctypes.c_void_p(stream.cuda_stream))


def _installed_shim() -> _shim.Shim:
    if _current is None:
        raise RuntimeError("call segalloc_torch.install() first")
    return _current


def _index_of(device: torch.device | str | int | None) -> int:
    import torch

    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "cuda":
            raise ValueError(f"{device} is not a CUDA device")
        device = device.index
    index: int = torch.cuda.current_device() if device is None else operator.index(device)
    if not 0 <= index < torch.cuda.device_count():
        raise ValueError(f"there is no CUDA device {index}")
    return index
