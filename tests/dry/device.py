"""Installs the pretend H100 in this process, and answers the questions that `torch.cuda` is asked about it."""

import contextlib
import types

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.variables.torch import constant_fold_functions

from dry import cuda_only, kernels, rules, shim
from isotrain.common.errors import UserError
from isotrain.modeling.options.lora import import_bitsandbytes

H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=85_029_158_912,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    multi_processor_count=cuda_only.PROCESSORS,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    gcnArchName="",
)


class Event:
    """Work is done as soon as it is asked for, so events and streams have nothing to order."""

    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    synchronize = rules.note_synchronize


class Stream(torch.Stream):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, device="cuda:0")

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or Event()

    synchronize = rules.note_synchronize


class _NoSwitch(contextlib.nullcontext):
    """Stands in for the contexts that switch the device or the stream."""


def install(computes_values=True):
    """This can't be undone, so it needs a process of its own."""
    with contextlib.suppress(UserError):  # it takes its CPU kernels only if it finds no GPU, and peft imports it too
        import_bitsandbytes()
    shim.install()
    _replace_torch_cuda()
    kernels.install("cpu" if computes_values else "meta")
    torch.autograd.set_multithreading_enabled(False)  # so that the stack shows what a backward pass belongs to


def _always(value):
    return lambda *args, **kwargs: value


def _device_properties():
    """Dynamo takes only torch's own class for a constant. Only the CPU build lets one be made in this way."""
    properties = object.__new__(torch.cuda._CudaDeviceProperties)
    vars(properties).update(vars(H100))
    return properties


def _replace_torch_cuda():
    properties = _device_properties()
    answers = {
        "is_available": True,
        "is_initialized": True,
        "_lazy_init": None,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_properties": properties,
        "get_device_name": H100.name,
        "get_device_capability": (H100.major, H100.minor),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "current_stream": Stream(),
        "default_stream": Stream(),
        "set_stream": None,
        "empty_cache": None,
        "reset_peak_memory_stats": None,
        "memory_allocated": 0,
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        "mem_get_info": (H100.total_memory, H100.total_memory),
        # Random numbers come from the CPU's generator, which torch seeds, saves and restores as well.
        "manual_seed_all": None,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": None,
    }
    for name, answer in answers.items():
        stand_in = _always(answer)
        if getattr(torch.cuda, name) in constant_fold_functions:  # so that Dynamo treats it as it does the real one
            constant_fold_functions[stand_in] = None
        setattr(torch.cuda, name, stand_in)
    torch.cuda.Event, torch.cuda.Stream = Event, Stream
    torch.cuda.stream = torch.cuda.device = torch.cuda._DeviceGuard = _NoSwitch
    # Dynamo tells torch's functions apart by identity, so no two may be the same object.
    torch.cuda.synchronize = lambda device=None: rules.note_synchronize()
    torch.accelerator.synchronize = lambda device=None: rules.note_synchronize()

    # Dynamo took its own references to these when it was imported.
    for name in ("current_device", "set_device", "device_count", "current_stream", "is_bf16_supported"):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    CudaInterface.get_device_properties = staticmethod(_always(properties))
    CudaInterface.Worker.get_device_properties = staticmethod(_always(properties))
    CudaInterface.device = _NoSwitch
