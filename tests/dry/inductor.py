"""Lets Inductor write its real CUDA code for the pretend H100. Triton's kernels are noted, and never launched."""

import re
import types

import torch
import triton
from torch._inductor import async_compile, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dry import ledger
from dry.costs import Cost, bytes_of

SM_90 = GPUTarget("cuda", 90, 32)
KERNELS = []


class TritonKernel:
    def __init__(self, name, source, device_str="cuda"):
        self.name, self.source = name, source
        self.parameters = re.search(rf"def {name}\((.*?)\)", source)[1].split(", ")
        KERNELS.append(self)

    def run(self, *args, **options):
        """Each tensor is taken to be read or written once, or both if Inductor names it so."""
        moved = 0
        for parameter, value in zip(self.parameters, args, strict=False):
            if isinstance(value, torch.Tensor):
                moved += bytes_of([value]) * (2 if parameter.startswith("in_out") else 1)
        ledger.note(ledger.OPERATION, self.name, Cost(moved))

    def assemble(self):
        """Compile the kernel's first configuration down to machine code, and give Triton's stages of it by name."""
        tuner = getattr(PyCodeCache.load(self.source), self.name)
        meta = tuner._create_compile_meta(tuner.configs[0])
        source = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
        return triton.compile(source, SM_90, tuner._create_compile_options(tuner.configs[0], meta)).asm


def install():
    """Call this after `device.install`."""
    _replace_triton_driver()
    _replace_wrapper_helpers()
    async_compile.AsyncCompile.triton = staticmethod(TritonKernel)
    config.compile_threads = 1
    config.joint_graph_constant_folding = False  # it needs values
    config.shape_padding = False  # it is decided by timing
    # Nothing made here may be stored, where a later run might find it.
    config.fx_graph_cache = config.autotune_local_cache = False
    torch._functorch.config.enable_autograd_cache = False


def _replace_triton_driver():
    driver = types.SimpleNamespace(get_current_target=lambda: SM_90, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    triton_helpers.set_driver_to_gpu = lambda: None
    has_triton.cache_clear()


def _replace_wrapper_helpers():
    """Inductor's generated Python calls these, which the CPU build lacks."""

    def empty_strided_cuda(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda:0")

    torch._C._dynamo.guards._empty_strided_cuda = empty_strided_cuda
    torch._C._cuda_getCurrentRawStream = lambda index: 0
