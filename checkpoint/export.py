"""Hugging Face folders: the merged model, and with LoRA the adapter. One output shard is in memory at a time."""

import copy
import itertools
import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, core_model_loading
from transformers.dynamic_module_utils import custom_object_save

from isotrain.checkpoint.files import is_finite, publish, remove, staging
from isotrain.configs.aliases import renamed_argument
from isotrain.configs.errors import UserError, writing
from isotrain.configs.loader import locate
from isotrain.configs.schema import ModelConfig
from isotrain.modeling.hf_config import HFConfig
from isotrain.modeling.lora import ADAPTER, base_name, is_adapter, merger, peft_name
from isotrain.modeling.meta_model import HFModel, build_meta_model, stored_tensors, units_of
from isotrain.modeling.weights import source_dtype

log = logging.getLogger(__name__)

SHARD_BYTES = 2 << 30
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

Assets = dict[str, bytes]  # all of an export but its weights, by file name
Reader = Callable[[str], Tensor]  # a whole tensor, by its name in the model


def build_assets(lm: HFModel, hf_config: HFConfig, config: ModelConfig, tokenizer: Any, stop_ids: list[int]) -> Assets:
    """The config, the generation settings, the tokenizer with its template, and the adapter's settings."""
    saved = copy.deepcopy(lm.config)
    saved.architectures, saved.dtype = [type(lm).__name__], source_dtype(config, hf_config)
    with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        if lm.can_generate():
            settings = _generation_settings(
                config, saved, stop_ids, not lm.get_output_embeddings().weight.requires_grad
            )
            settings.to_json_file(Path(folder, "generation_config.json"))  # save_pretrained rejects some stock ones
        saved.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if type(lm).__module__.startswith("transformers_modules"):  # the model came with its own code
            custom_object_save(lm, folder)
        if config.lora.enable:
            adapter = copy.deepcopy(lm.peft_config[ADAPTER])
            adapter.base_model_name_or_path, adapter.inference_mode = config.model_path, True
            adapter.modules_to_save = ["score"] if hasattr(lm, "score") else None
            adapter.save_pretrained(folder)
        return {str(x.relative_to(folder)): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


@renamed_argument("architecture", "hf_config")
def stop_ids_of(config: ModelConfig, hf_config: HFConfig, taught: list[int]) -> set[int]:
    """Every token that ends an answer: those of the source model, and those that the data ends on."""
    return {*_stored_settings(config, hf_config)[1], *taught}


def _stored_settings(config: ModelConfig, hf_config: HFConfig) -> tuple[Any, list[int]]:
    try:
        settings: Any = GenerationConfig.from_pretrained(locate(config.source))
    except (OSError, ValueError):
        settings = GenerationConfig.from_model_config(hf_config)
    stops = settings.eos_token_id
    return settings, [stops] if isinstance(stops, int) else list(stops or [])


def _generation_settings(config: ModelConfig, hf_config: HFConfig, taught: list[int], is_head_frozen: bool) -> Any:
    settings, known = _stored_settings(config, hf_config)
    if new := [token for token in dict.fromkeys(taught) if token not in known]:
        settings.eos_token_id = known + new
        settings._from_model_config = False  # or loading would derive it from the config again
        if is_head_frozen:
            log.warning(
                "This model has not learned to stop at the chat template's end-of-turn token, and LoRA leaves its "
                "output layer frozen. If answers don't end, start from an instruct model or train in full."
            )
    return settings


def export_model(folder: Path | None, lm: HFModel, read: Reader, assets: Assets, dtype_name: str, trust: bool) -> None:
    """Ranks that only help to gather pass no `folder`."""
    config = json.loads(assets["config.json"]) if folder else {"dtype": "float32"}
    dtype = DTYPES.get(dtype_name) or getattr(torch, config["dtype"])
    for section in [config, *(x for x in config.values() if isinstance(x, dict) and x.get("dtype"))]:
        section["dtype"] = str(dtype).removeprefix("torch.")
    files = {name: content for name, content in assets.items() if name != "adapter_config.json"}
    files["config.json"] = (json.dumps(config, indent=2) + "\n").encode()
    plain = build_meta_model(lm.config, trust, scores=hasattr(lm, "score"))
    parameters, read_merged = dict(lm.named_parameters()), merger(lm, read, computes=folder is not None)

    def blocks() -> Iterator[dict[str, Tensor]]:
        """Block by block, since transformers may fuse several tensors of one on disk."""
        units = units_of(lm, [name for name in stored_tensors(lm) if not is_adapter(name)])
        for _, names in itertools.groupby(sorted(units, key=units.__getitem__), units.get):
            tensors = {}
            for name in names:
                tensor = read_merged(name)
                if folder:
                    tensors[base_name(name)] = tensor.to("cpu", dtype if name in parameters else tensor.dtype)
            yield _as_stored(plain, tensors) if tensors else {}

    _write(folder, "model", blocks(), files, SHARD_BYTES)


def export_adapter(folder: Path | None, lm: HFModel, read: Reader, assets: Assets) -> None:
    """What was trained, in fp32, under peft's names."""
    names = [
        name
        for name, parameter in lm.named_parameters(remove_duplicate=False)
        if (f".{ADAPTER}." in name if is_adapter(name) else parameter.requires_grad)
    ]
    first = {id(parameter): name for name, parameter in lm.named_parameters()}
    tensors = ({peft_name(name): read(first[id(lm.get_parameter(name))]).to("cpu", copy=True)} for name in names)
    files = {name: content for name, content in assets.items() if name not in ("config.json", "generation_config.json")}
    _write(folder, "adapter_model", tensors, files, limit=None)


def _as_stored(plain: HFModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo transformers' renaming and fusing, which gives the hub's keys. This is its private API."""
    stored = core_model_loading.revert_weight_conversion(plain, tensors)
    return {
        key: x if x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes() else _own(x)
        for key, x in stored.items()
    }


def _own(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _write(
    folder: Path | None, stem: str, groups: Iterable[dict[str, Tensor]], files: Assets, limit: int | None
) -> None:
    """The folder appears whole, in the place of any earlier one."""
    groups = iter(groups)
    try:
        if folder:
            with writing(folder):
                partial = staging(folder)
                try:
                    _write_shards(partial, stem, groups, limit)
                    for name, content in files.items():
                        (partial / name).parent.mkdir(exist_ok=True)
                        (partial / name).write_bytes(content)
                    publish(partial, folder)
                finally:
                    remove(partial)
    finally:
        for _ in groups:  # the other ranks gather on, whatever happened here
            pass


def _write_shards(folder: Path, stem: str, groups: Iterator[dict[str, Tensor]], limit: int | None) -> None:
    shard: dict[str, Tensor] = {}
    shards: list[list[str]] = []
    total = held = 0

    def flush() -> None:
        try:
            save_file(shard, folder / str(len(shards)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        shards.append(list(shard))
        shard.clear()

    for group in groups:
        for key, tensor in group.items():
            if not is_finite(tensor):
                raise UserError(
                    f"{key} is not finite as {tensor.dtype}, so it was not exported. Try export_dtype fp32."
                )
            if shard and limit and held + tensor.nbytes > limit:
                flush()
                held = 0
            shard[key], total, held = tensor, total + tensor.nbytes, held + tensor.nbytes
    flush()
    names = [f"{stem}-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for number, name in enumerate(names if len(shards) > 1 else [f"{stem}.safetensors"]):
        (folder / str(number)).rename(folder / name).chmod(folder.stat().st_mode & 0o666)
    if len(shards) > 1:
        weight_map = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))
