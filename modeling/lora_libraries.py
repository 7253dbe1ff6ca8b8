"""Imports peft and bitsandbytes, the extras behind LoRA and QLoRA."""

import importlib
import logging
import sys
from contextlib import suppress
from types import ModuleType

from isotrain.configs.errors import import_extra


def import_peft(needed_by: str = "model.lora.enable") -> ModuleType:
    with suppress(ImportError):  # peft would import it too, if it is installed
        _import_bitsandbytes_offline()
    return import_extra("peft", needed_by, "peft")


def import_bitsandbytes() -> ModuleType:
    with suppress(ImportError):  # which the next line reports
        _import_bitsandbytes_offline()
    return import_extra("bitsandbytes.functional", "model.lora.quantize", "bitsandbytes")


def _import_bitsandbytes_offline() -> None:
    """Hides the package `kernels` during the import.

    On a CPU with AVX-512's bf16, as on many GPU hosts, bitsandbytes asks the hub through it for an inference kernel
    that training never uses. Every rank would make that call.
    """
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns that the kernel is missing
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
