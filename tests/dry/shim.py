"""Builds and loads shim.cpp, which lets a tensor change the device that it claims to be on."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from support import ROOT

SOURCE = Path(__file__).with_name("shim.cpp")


def why_unavailable():
    """The reason that the pretend GPU can't run here, or None if it can."""
    if torch.backends.cuda.is_built():
        return "the pretend GPU needs torch's CPU build, and this one has CUDA"
    if sys.platform != "linux":
        return "the pretend GPU needs Linux"
    if not shutil.which("g++"):
        return "the pretend GPU needs g++"
    return None


def build():
    """Compile the shim, once for each version of it and of torch, and give the library's path."""
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()
    library = ROOT / "build" / "dry" / f"shim-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")  # another process may be building it too
        torch_folder = Path(torch.__file__).parent
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include", f"-L{torch_folder}/lib"]
        subprocess.run(["g++", *options, SOURCE, "-lc10", "-ltorch_cpu", "-o", partial], check=True, timeout=300)
        partial.replace(library)
    return library


@functools.cache
def _library():
    return ctypes.PyDLL(str(build()))


def install():
    """Make torch's C++ side believe in a CUDA device. This can't be undone, so it needs a process of its own."""
    _library().install()


def label_tensor(tensor, kind):
    """Make a tensor and its storage claim to be on "cuda", "cpu" or "meta". No memory moves."""
    _library().label_tensor(ctypes.c_void_p(tensor._cdata), kind.encode())


def label_storage(storage, kind):
    """Do the same for a bare storage."""
    _library().label_storage(ctypes.c_void_p(storage._cdata), kind.encode())
