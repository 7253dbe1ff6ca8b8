"""Tells apart the files in a model's folder by their names, so that only those which an export keeps are fetched."""

import re
from collections.abc import Iterable

_TOKENIZER = re.compile(
    r"(tokeniz(er|ation)|special_tokens_map|added_tokens|vocab|merges|tekken|chat_template)[^/]*"
    r"|[^/]+\.(model(\.v\d+)?|tiktoken|spm|codes)|additional_chat_templates/[^/]+"
)
_SETTINGS = re.compile(r"(generation_|(video_)?(pre)?processor_)?config\.json")
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|h5|keras|msgpack|ot|pb|onnx|onnx_data|gguf|ggml|llamafile|tflite|task"
    r"|litertlm|pte|mlmodel|engine|nemo|npy|npz|pkl|pickle|tar|gz|zip)([._-](index\.json|data.*|part.*|\d+))?"
)
# A run leaves these beside its model: its state, its logs and its data, and an adapter that would apply twice.
_OF_A_RUN = re.compile(
    r"trainer_state\.json|(all|train|eval|predict)_results\.json|run\.json|adapter_config\.json|zero_to_fp32\.py|latest"
    r"|training_(eval_)?loss\.png|events\.out\.tfevents.*|.*\.(log|wandb|jsonl|parquet|arrow|csv|pyc)"
)
_OF_OLD_WEIGHTS = re.compile(r".*\.(sig|md5|sha256|chk)|(MD5|SHA256)SUMS")  # signatures and checksums
_STALE_FOLDERS = re.compile(r"original|onnx|openvino|coreml|runs|logs|wandb|checkpoints?(-\d+)?|\..*")


def is_tokenizer_file(name: str) -> bool:
    return bool(_TOKENIZER.fullmatch(name))


def is_settings_file(name: str) -> bool:
    """Says whether a file is the model's config, its generation config, or a processor's."""
    return bool(_SETTINGS.fullmatch(name))


def is_stale_folder(name: str) -> bool:
    return bool(_STALE_FOLDERS.fullmatch(name))


def lasting_files(names: Iterable[str]) -> list[str]:
    """Returns the files that still hold once the weights have changed. A folder with any other is left out whole."""
    names = sorted(names)
    stale = {name for name in names if _is_stale(name)}
    if any(name.startswith("consolidated") for name in stale):
        stale.add("params.json")  # it has Mistral's loader look for those weights
    stale_folders = tuple({name.partition("/")[0] + "/" for name in stale if "/" in name})
    return [name for name in names if name not in stale and not name.startswith(stale_folders) and not _is_hidden(name)]


def _is_stale(name: str) -> bool:
    *folders, last = name.split("/")
    is_stale_file = any(pattern.fullmatch(last) for pattern in (_WEIGHTS, _OF_A_RUN, _OF_OLD_WEIGHTS))
    return is_stale_file or any(map(is_stale_folder, folders))


def _is_hidden(name: str) -> bool:
    last = name.rpartition("/")[2]
    return last.startswith(".") and last != ".gitattributes"
