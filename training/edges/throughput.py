"""Speed and memory figures. Only needed arithmetic counts: no padding, no recomputation, no head without a target."""

import itertools
import logging
import re
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from isotrain.configs.schema import ProfileConfig
from isotrain.data.batch import Batch
from isotrain.modeling.edges.hf_config import layer_values
from isotrain.modeling.edges.meta_model import unquantized_shapes
from isotrain.modeling.model import Model
from isotrain.training.loader import StepBatch
from isotrain.training.metrics import Metric

log = logging.getLogger(__name__)

# Dense bf16 TFLOP/s, from the makers' data sheets. The first entry whose words are all in a device's name applies.
_PEAKS = {
    "MIG": None,  # a slice has a part of the rate, which its name doesn't tell
    "Laptop": None,
    "RTX 4090 D": None,
    "H100 PCIe": 756,
    "H800 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "H800": 989,
    "GB200": 2500,
    "GB300": 2500,
    "B200": 2250,
    "B300": 2250,
    "A800 Active": None,  # a workstation card
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "MI300X": 1307,
}
_TOP_K_FIELDS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Returns the device's matmul peak, or None where it isn't known: no MFU is better than a wrong one."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    words = set(re.split(r"[\s-]+", torch.cuda.get_device_name(device)))
    for name, peak in _PEAKS.items():
        if words.issuperset(name.split()):
            return None if peak is None else peak * 1e12
    return None


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    bytes_per_count = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_count / 2**30


class Speedometer:
    """Measures the wall time between the ends of steps, and what follows from it. With `profile` it writes a trace."""

    def __init__(self, model: Model, profile: ProfileConfig, folder: Path, resources: ExitStack) -> None:
        self.model = model
        self.flops = Flops(model)
        self.peak = peak_flops(model.device, model.dtype)
        self.profiler: torch.profiler.profile | None = None
        if profile.enable and model.world.is_main:
            self.profiler = resources.enter_context(_profiling(profile, folder / "trace.json"))
        self.last_lap = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the block's time out of the next step's."""
        began = time.perf_counter()
        yield
        self.last_lap += time.perf_counter() - began

    def measure(self, micro_batches: Sequence[Batch]) -> dict[str, Metric]:
        """Returns this rank's part of the figures that `lap` needs from all ranks."""
        figures = {"_peak_memory_gib": Metric.max(peak_memory_gib(self.model.device))}
        if self.peak and self.model.mesh.is_first_in_sequence_group:
            figures["_flops"] = Metric.sum(sum(map(self.flops.of, micro_batches)))
        return figures

    def lap(self, step: StepBatch, updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """Returns the speed of a step that has just ended, given the reduced metrics of its updates."""
        seconds = time.perf_counter() - self.last_lap
        self.last_lap += seconds
        if self.profiler:
            self.profiler.step()
        figures = {
            "step_seconds": seconds,
            "data_seconds": step.waited_seconds,
            "tokens_per_second": step.totals["tokens"] / seconds,
        }
        if self.peak:
            figures["mfu"] = sum(update["_flops"] for update in updates) / (seconds * self.peak * self.model.world.size)
        figures["peak_memory_gib"] = updates[-1]["_peak_memory_gib"]
        return figures


@contextmanager
def _profiling(config: ProfileConfig, path: Path) -> Iterator[torch.profiler.profile]:
    warmup = min(1, config.start_step - 1)
    steps = torch.profiler.schedule(wait=config.start_step - 1 - warmup, warmup=warmup, active=config.steps, repeat=1)
    with torch.profiler.profile(schedule=steps, on_trace_ready=lambda x: x.export_chrome_trace(str(path))) as profiler:
        yield profiler
    if not path.exists():
        log.warning("The run ended before train.profile.start_step, so there is no trace.")


class Flops:
    """Counts the operations that a batch needs, in the matmuls of the blocks and the head, and in attention."""

    def __init__(self, model: Model) -> None:
        config = model.lm.config.get_text_config()
        top_k = max(np.mean(getattr(config, name, None) or 0) for name in _TOP_K_FIELDS)  # some list it by layer
        self.per_token = 0.0
        blocks = nn.ModuleList(model.blocks)
        parameters: dict[str, Tensor] = dict(blocks.named_parameters())
        for name, shape in unquantized_shapes(blocks, parameters).items():
            flops = _matmul_flops(shape, parameters[name].requires_grad)
            if len(shape) == 3 and top_k and "conv" not in name:  # a stack of experts, of which a token uses a few
                self.per_token += flops * top_k / shape[0]
            elif len(shape) >= 2 and not name.endswith("bias"):
                self.per_token += flops
        head = model.lm.get_output_embeddings()
        self.per_target = 0 if head is None else _matmul_flops(head.weight.shape, head.weight.requires_grad)

        # The cost of one query with one key, by the window of the layers that score them.
        self.per_pair: Counter[int | None] = Counter()
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(model.blocks)
        names = ("num_attention_heads", "head_dim", "qk_head_dim", "v_head_dim", "hidden_size", "sliding_window")
        shapes = zip(*(itertools.cycle(layer_values(config, name)) for name in names), strict=True)
        for kind, (heads, head_dim, key_dim, value_dim, hidden_size, window) in zip(kinds, shapes, strict=False):
            if not heads or kind not in ("full_attention", "sliding_attention"):
                continue
            if kind == "full_attention":
                window = None
            head_dim = head_dim or hidden_size // heads  # latent attention has other sizes for keys and values
            self.per_pair[window] += 6 * heads * ((key_dim or head_dim) + (value_dim or head_dim))

    def of(self, batch: Batch) -> float:
        keys_seen = batch.positions[batch.rows >= 0] + 1  # by each real token
        total = self.per_token * len(keys_seen) + self.per_target * len(batch.targets)
        for window, per_pair in self.per_pair.items():
            pairs = keys_seen.clamp(max=window) if window else keys_seen
            total += per_pair * int(pairs.sum())
        return float(total)


def _matmul_flops(shape: torch.Size, trains: bool) -> int:
    """A weight costs 2 operations a token forward, 2 backward, and 2 more if it trains."""
    return shape.numel() * (6 if trains else 4)
