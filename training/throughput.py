"""Speed and memory figures. Only needed arithmetic counts: no padding, no recomputation, no head without a target."""

import itertools
import logging
import re
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from isotrain.configs.schema import ProfileConfig
from isotrain.data.batch import Batch
from isotrain.modeling.hf_config import layer_values
from isotrain.modeling.model import Model
from isotrain.parallel.world import World
from isotrain.training.feed import Fed, Feed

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
# An estimate of what the host takes to launch a compiled block, forward and backward, and of a busy GPU's MFU.
_HOST_SECONDS_PER_BLOCK, _BUSY_MFU = 1e-3, 0.5
_MOST_TOKENS_ADVISED = 2**17  # a model that needs more is a toy, which no batch would mend


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Gives None where the rate isn't known: no MFU is better than a wrong one."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    words = set(re.split(r"[\s-]+", torch.cuda.get_device_name(device)))
    for name, peak in _PEAKS.items():
        if words.issuperset(name.split()):
            return None if peak is None else peak * 1e12
    return None


def tokens_to_keep_busy(model: Model, peak: float) -> int:
    """Estimates how many tokens a forward pass needs for the GPU to take longer over it than the host does."""
    host_seconds = _HOST_SECONDS_PER_BLOCK * len(model.blocks)
    return round(host_seconds * _BUSY_MFU * peak / max(Flops(model).per_token, 1))


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


@contextmanager
def profiling(config: ProfileConfig, path: Path, world: World) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step."""
    if not config.enable or not world.is_main:
        yield lambda: None
        return
    warmup = min(1, config.start_step - 1)
    schedule = torch.profiler.schedule(
        wait=config.start_step - 1 - warmup, warmup=warmup, active=config.steps, repeat=1
    )
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda x: x.export_chrome_trace(str(path))
    ) as profiler:
        yield profiler.step
    if not path.exists():
        log.warning("The run ended before train.profile.start_step, so there is no trace.")


class Speedometer:
    """Wall time between the ends of steps, and what follows from it."""

    def __init__(self, model: Model, feed: Feed) -> None:
        self.feed, self.flops, self.peak = feed, Flops(model), peak_flops(model.device, model.dtype)
        self.clock = time.perf_counter()
        self.has_advised = False

    def lap(self, fed: Fed) -> dict[str, float]:
        world, seconds = self.feed.mesh.world, time.perf_counter() - self.clock
        self.clock += seconds
        figures = {
            "step_seconds": seconds,
            "data_seconds": fed.waited,
            "tokens_per_second": fed.totals["tokens"] / seconds,
        }
        if self.peak:
            done = self.feed.total({"flops": int(sum(map(self.flops.of, fed.batches)))})["flops"]
            figures["mfu"] = done / (seconds * self.peak * world.size)
            if not self.has_advised:
                self.has_advised = True
                self._advise(fed, self.peak)
        return figures | {"peak_memory_gib": world.max(peak_memory_gib(world.device))}

    def _advise(self, fed: Fed, peak: float) -> None:
        tokens = fed.totals["tokens"] // (self.feed.mesh.world.size * len(fed.batches))
        wanted = tokens_to_keep_busy(self.feed.model, peak)
        if tokens >= wanted or wanted > _MOST_TOKENS_ADVISED:
            return
        remedy = "Raise train.micro_batch_size, which doesn't change the result"
        if len(fed.batches) == 1:
            remedy = "It already holds all of a GPU's share of the step: use fewer GPUs, or a larger batch"
        log.info(
            f"A forward pass has about {tokens:,} tokens, and it takes about {wanted:,} to keep the GPU busy. {remedy}."
        )


class Flops:
    """A weight costs 2 operations a token forward, 2 backward, and 2 more if it trains."""

    def __init__(self, model: Model) -> None:
        config = model.lm.config.get_text_config()
        self.per_token = 0.0
        for parameter in (x for block in model.blocks for x in block.parameters() if x.ndim >= 2):
            active = (
                getattr(config, "num_experts_per_tok", len(parameter)) / len(parameter) if parameter.ndim == 3 else 1
            )
            self.per_token += parameter.numel() * active * (6 if parameter.requires_grad else 4)
        head = model.lm.get_output_embeddings()
        self.per_target = 0 if head is None else head.weight.numel() * (6 if head.weight.requires_grad else 4)
        # For a query and a key, by the window of the layers that score them.
        self.per_pair: Counter[int | None] = Counter()
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(model.blocks)
        names = ("num_attention_heads", "head_dim", "hidden_size", "sliding_window")
        shapes = zip(*(itertools.cycle(layer_values(config, name)) for name in names), strict=True)
        for kind, (heads, size, width, window) in zip(kinds, shapes, strict=False):
            if heads and kind in ("full_attention", "sliding_attention"):
                self.per_pair[window if kind == "sliding_attention" else None] += 12 * heads * (size or width // heads)

    def of(self, batch: Batch) -> float:
        keys = batch.positions[batch.rows >= 0] + 1  # that each real token sees
        scores = sum(x * int((keys.clamp(max=window) if window else keys).sum()) for window, x in self.per_pair.items())
        return float(self.per_token * len(keys) + self.per_target * len(batch.targets) + scores)
