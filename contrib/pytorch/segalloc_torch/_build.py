"""Compiles the shim for the PyTorch in use, whose C++ interface changes with each version."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PACKAGE = Path(__file__).parent
SOURCES = PACKAGE / "shim"
NATIVE = PACKAGE / "native"  # libsegalloc.so and its header, put there by setup.py
SYSTEM_TOOLKIT = "/usr/local/cuda"
LIBRARIES = ("c10", "c10_cuda", "torch_cpu", "torch_cuda", "dl")
FLAGS = ("-std=c++20", "-O2", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-pthread")


@dataclass(frozen=True)
class Target:
    """An installed PyTorch."""

    root: Path
    version: str
    cuda: str  # such as "13.0"
    cxx11_abi: bool


def library() -> Path:
    """Return the path of libsegalloc.so."""
    path = NATIVE / "libsegalloc.so"
    if not path.is_file():
        raise RuntimeError(f"{path} is missing: install this package with pip, which builds it")
    return path


@contextmanager
def shim_for(target: Target) -> Iterator[Path]:
    """Give the compiled shim, from the cache if it is there. Processes may do this side by side.

    If the cache cannot be written, the file lasts only until the context ends.
    """
    name = _name_for(target)
    try:
        shim = _cached(target, name)
    except OSError as error:
        warnings.warn(f"segalloc compiles its shim on every run: set XDG_CACHE_HOME to keep it ({error})", stacklevel=4)
    else:
        yield shim
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _compile(target, Path(folder, name))
        yield Path(folder, name)


def _name_for(target: Target) -> str:
    """Machines of different kinds may share a home."""
    digest = hashlib.sha256(repr((target, FLAGS, platform.machine(), platform.libc_ver())).encode())
    for source in [*sorted(SOURCES.rglob("*.*")), library().with_name("segalloc.h")]:
        digest.update(source.read_bytes())
    return f"torch-shim-{digest.hexdigest()[:20]}.so"


def _cached(target: Target, name: str) -> Path:
    try:
        shim = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "segalloc", name)
    except RuntimeError as error:  # a container's user may have no home
        raise OSError(error) from error
    if shim.is_file():
        return shim
    shim.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=shim.parent, ignore_cleanup_errors=True) as folder:
        draft = Path(folder, name)
        _compile(target, draft)
        try:  # the first stays: on NFS, to replace it would crash another machine's process that has loaded it
            os.link(draft, shim)
        except FileExistsError:
            pass
        except OSError:  # no links here
            draft.replace(shim)
    return shim


def _compile(target: Target, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not compiler or not shutil.which(compiler[0]):
        raise RuntimeError("segalloc needs a C++ compiler to build its shim once: install g++, or set CXX")
    libraries = target.root / "lib"
    headers = [torch_headers(target), *cuda_headers(target)]
    command = [
        *compiler,
        *FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(target.cxx11_abi)}",
        f"-I{NATIVE}",
        *(f"-isystem{folder}" for folder in headers if folder != Path("/usr/include")),  # which must stay last
        *(str(SOURCES / "shim.cpp"), "-o", str(output)),
        *(f"-L{libraries}", "-Xlinker", f"-rpath={libraries}", *(f"-l{name}" for name in LIBRARIES)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        raise RuntimeError(f"segalloc's shim does not build:\n{shlex.join(command)}\n{result.stderr[-4000:]}")


def torch_headers(target: Target) -> Path:
    """Return the folder of PyTorch's headers. conda's are outside the package, beside what its libraries link to."""
    for folder in (target.root / "include", (target.root / "lib" / "libc10.so").resolve().parents[1] / "include"):
        if (folder / "torch" / "csrc" / "cuda" / "CUDAPluggableAllocator.h").is_file():
            return folder
    raise RuntimeError(f"segalloc needs PyTorch's C++ headers to build its shim once, and {target.root} has none")


def cuda_headers(target: Target) -> list[Path]:
    """Return the folders of the CUDA runtime's headers, of the major version that PyTorch uses.

    They need a few from the compiler's crt folder, which pip keeps in another package.
    """
    major = int(target.cuda.partition(".")[0])
    folders = list(_header_folders(target, major))
    runtimes = [folder for folder in folders if _major_in(folder) == major]
    compilers = [folder for folder in folders if os.access(folder / "crt" / "host_defines.h", os.R_OK)]
    if not runtimes or not compilers:
        raise RuntimeError(f"segalloc needs the headers of CUDA {major} to build its shim once: set CUDA_HOME")
    return next(([folder] for folder in runtimes if folder in compilers), [runtimes[0], compilers[0]])


def _major_in(folder: Path) -> int | None:
    try:
        version = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", (folder / "cuda_runtime_api.h").read_bytes())
    except OSError:
        return None
    return int(version[1]) // 1000 if version else None


def _header_folders(target: Target, major: int) -> Iterator[Path]:
    nvcc = shutil.which("nvcc")
    of_nvcc = nvcc and str(Path(nvcc).resolve().parents[1])
    named = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")
    for toolkit in filter(None, (*named, of_nvcc, sys.prefix, sys.base_prefix, SYSTEM_TOOLKIT)):
        yield Path(toolkit, "include")
        yield from sorted(Path(toolkit).glob("targets/*/include"))
    for wheel in (f"nvidia/cu{major}", "nvidia/cuda_runtime", "nvidia/cuda_nvcc", "triton/backends/nvidia"):
        yield target.root.parent / wheel / "include"
