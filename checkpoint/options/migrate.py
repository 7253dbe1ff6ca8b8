"""Brings the state and the tensors that an earlier release stored up to the current format."""

import json
import logging
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from isotrain.checkpoint.edges.assets import Source
from isotrain.checkpoint.edges.files import METADATA, Files, read_header
from isotrain.checkpoint.edges.state import ASSETS, Checkpoint, RunState
from isotrain.checkpoint.store import Index, Tensors
from isotrain.common.errors import UserError
from isotrain.common.metrics_file import iter_metrics
from isotrain.common.seeds import derive_seed
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.edges.corpus import TRAIN_FILES, Corpus
from isotrain.data.files.manifest import Manifest
from isotrain.data.order import Decisions, LaneState, SourceState, choose_readers, count_few_readers, most_merged_bytes
from isotrain.modeling.edges.hf_config import load_hf_config
from isotrain.modeling.edges.meta_model import HFModel, bypassed_layers, is_within
from isotrain.modeling.options.experts import is_router_bias
from isotrain.modeling.options.multimodal import other_parts, with_towers
from isotrain.parallel.world import World

log = logging.getLogger(__name__)

# What a stored state may lack. `upgrade` works the decisions out, once the data is open.
OLD_DEFAULTS = {"decisions": {}, "schedule_start": {}, "best": None, "health": {"has_learned": True}}


def upgrade(state: RunState, checkpoint: Checkpoint, config: Config, corpus: Corpus, world: World) -> None:
    """Gives the state of a checkpoint of format 1 or 2 what format 3 stores. Every rank calls this.

    Those formats had a version of the data's order in the place of decisions, which follow from it and the files.
    """
    recipe = checkpoint.recipe
    if config.model.model_config == recipe["model.model_config"]:
        _warn_of_other_rope(config.model, checkpoint)
    if not state.total_tokens:
        state.total_tokens = checkpoint.state.total_tokens = world.on_main(lambda: _count_tokens(checkpoint))

    sources = []
    opened = {source.fingerprint: source for source in corpus.sources}
    for number, fingerprint in enumerate(checkpoint.fingerprints[TRAIN_FILES].partition(":")[0].split()):
        source = SourceState(fingerprint, seed=None, eval_fraction=recipe.get("data.eval_fraction", 0.0))
        if fingerprint not in opened:  # its readers can't be known, so it must never be taken up again
            source.fingerprint = ""
        elif recipe["data.shuffle"]:
            source.seed = derive_seed(recipe["train.seed"], "source", number)
            _decide_readers(source, opened[fingerprint], recipe, corpus, world)
        sources.append(source)
    state.decisions = Decisions(
        sources,
        holds_out_prompts=not recipe.get("data.eval_fraction"),
        zero_label="class" if recipe.get("data.order", 1) == 1 else "bad",
        added_tokens=world.on_main(lambda: _added_tokens(checkpoint)),
    )
    state.lanes, state.counts["read"] = world.on_main(lambda: _upgrade_lanes(state.lanes or [], sources))


def _decide_readers(
    source: SourceState, manifest: Manifest, recipe: dict[str, Any], corpus: Corpus, world: World
) -> None:
    lanes = recipe["train.global_batch_size"]
    unmerged = corpus.merged(manifest, 0)
    if recipe.get("data.order", 1) == 1:
        source.readers = count_few_readers(unmerged, lanes)
        return
    source.merged_bytes = most_merged_bytes(sum(file.size for file in manifest.files), lanes)
    merged = corpus.merged(manifest, source.merged_bytes)
    source.readers = world.on_main(lambda: choose_readers(merged, lanes))
    source.smooths = source.readers != count_few_readers(merged, lanes) or len(merged.sizes) < len(unmerged.sizes)


def _upgrade_lanes(lanes: Sequence[LaneState], sources: list[SourceState]) -> tuple[list[LaneState], int]:
    """Also returns how many rows they have drawn. In a mix by tokens, a lane had a part for each source."""
    upgraded = []
    draws = 0
    for lane in lanes:
        cursors: list[list[int]] = []
        pending = []
        for part in lane.get("parts", [lane]):
            last_pieces = {tuple(cursor): piece for *cursor, piece in sorted(part["pending"])}
            for feed, *position, piece in part["pending"]:
                pending.append([len(cursors) + feed, *position, piece, last_pieces[feed, *position] + 1, 0])
            cursors += [[len(cursors) + feed, *position] for feed, *position in part["cursors"]]
            draws += part["draws"]
        zeros = [0] * len(sources)
        amounts = [tokens or 0 for tokens in lane.get("tokens", zeros)]
        upgraded.append({"cursors": cursors, "pending": pending, "begun": zeros, "amounts": amounts, "misses": zeros})
        upgraded[-1]["stretch"] = 1 / (1 - sources[0].eval_fraction)  # trained rows stood in for the held-out ones
        if "checksum" in lane:
            upgraded[-1]["checksum"] = lane["checksum"]
    return upgraded, draws


def _added_tokens(checkpoint: Checkpoint) -> list[str]:
    """Earlier releases added tokens for the model's own template, and for chats that only evaluation had."""
    tokenizer = json.loads((checkpoint.folder / ASSETS / "tokenizer.json").read_bytes())
    return [token["content"] for token in tokenizer["added_tokens"]]


def _count_tokens(checkpoint: Checkpoint) -> int:
    """Format 1 has no count of tokens, so this adds up its run's metrics, and estimates the steps that they lack."""
    steps = checkpoint.state.step
    counts: list[int] = []
    with suppress(UserError):
        for line in iter_metrics(checkpoint.folder.absolute().parent.parent):
            if line["step"] <= steps and isinstance(line.get("tokens"), int):
                counts.append(line["tokens"])
    if len(counts) == steps:
        return sum(counts)

    full_step = checkpoint.recipe["train.global_batch_size"] * checkpoint.recipe["data.max_seq_len"]
    estimate = round(steps * statistics.fmean(counts or [full_step]))
    log.warning(
        f"{checkpoint.folder} has no count of its tokens, and its run's metrics.jsonl has {len(counts)} of its {steps} "
        f"steps. So total_tokens and train.max_tokens count on from an estimate, {estimate:,}."
    )
    return estimate


def _warn_of_other_rope(config: ModelConfig, checkpoint: Checkpoint) -> None:
    """Earlier releases lost a model's theta when its scaling was overridden, so the same recipe gave another rope."""
    if not any("rope" in name for name in config.model_config) or config.trust_remote_code:
        return
    configs = (AutoConfig.from_pretrained(checkpoint.folder / ASSETS), load_hf_config(config))
    trained, current = (getattr(each.get_text_config(), "rope_parameters", None) for each in configs)
    if trained != current:
        log.warning(
            f"The checkpoint was trained with the rope {trained}, and this run goes on with {current}. To keep the "
            "first, set its fields in model.model_config.rope_parameters, and name the checkpoint in "
            "train.checkpoint.load_path."
        )


def index_from_headers(folder: Path) -> Index:
    """Format 1 has no index, so this lists each tensor's shards from the headers of all files."""
    index: Index = {}
    for path in folder.glob("*.safetensors"):
        header, _ = read_header(path)
        for name, sharding in json.loads(header[METADATA]["DCP_SHARDING_INFO"]).items():
            shape = header[name]["shape"]
            entry = index.setdefault(name, {"shape": list(shape), "dtype": header[name]["dtype"], "shards": []})
            start, rows = (sharding["saved_offsets"][0], shape[0]) if shape else (0, 1)
            entry["shards"].append((path.name, start, start + rows))
            if shape:
                entry["shape"][0] = max(entry["shape"][0], start + rows)
    return index


def match_tensors(stored: Tensors, tensors: dict[str, Tensor], lm: HFModel) -> None:
    """Makes what an earlier release has `stored` and a run's `tensors` agree, where only the releases differ."""
    # They kept optimizer state for a model's other parts and for `dt_proj`, which never trained.
    with with_towers(lm):
        paths = [f"optimizer.{path}" for path in other_parts(lm)]
    paths += [f"optimizer.{path}.lora_{factor}" for path in bypassed_layers(lm) for factor in "AB"]
    stored.shapes = {name: shape for name, shape in stored.shapes.items() if not is_within(name, paths)}
    for name, tensor in list(tensors.items()):
        if name not in stored.shapes and is_router_bias(name):  # they left it out if it is a parameter
            del tensors[name]
        elif stored.shapes.get(name) == () and tensor.shape == (1,):  # the first one gave scalars no dimension
            stored.shapes[name] = torch.Size([1])


def upgrade_assets(assets: Files, recipe: dict[str, Any]) -> Files:
    """Earlier releases didn't note the type that a run computed in."""
    if recipe["train.precision"] != "fp32":
        return {}
    return replace(Source.from_assets(assets), compute_dtype="float32").to_assets()
