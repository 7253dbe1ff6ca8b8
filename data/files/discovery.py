"""Which files an entry of `train_path` or `eval_path` means: data files only, of one subset and one split."""

import fnmatch
import json
import logging
import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import yaml

from isotrain.configs.errors import UserError, suggestion
from isotrain.configs.loader import locate
from isotrain.data.files.storage import File, list_files

T = TypeVar("T")

log = logging.getLogger(__name__)

_DATA_FILE = re.compile(r"\.(parquet|arrow|feather|ipc|(jsonl?|ndjson|csv|tsv|txt)(\.(gz|zstd?))?)$", re.IGNORECASE)
_UNREADABLE = re.compile(r"\.(bz2|xz|zip|tar|tgz|gz|zstd?|xlsx?)$", re.IGNORECASE)
_NOT_DATA = re.compile(
    r"(^|/)(\.|_|~\$)|(^|/)(dataset_infos?\.json|dataset_dict\.json|state\.json|(readme|license)\.txt)$", re.IGNORECASE
)
_SPLIT_ALIASES = {
    alias: split
    for split, aliases in {
        "train": "train training",
        "validation": "validation valid val dev",
        "test": "test testing eval evaluation holdout heldout held_out held-out",
    }.items()
    for alias in aliases.split()
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_ALIASES)})(?:set|data)?(?![a-z])")
_HUB_SHARD = re.compile(r"(?:^|/)(\w*(?:train|val|test)\w*)-\d{5}-of-\d{5}")


def find_files(key: str, entry: str, subset: str | None, split: str | None) -> list[File]:
    """`key` is the config key that holds `entry`. A `split` of None asks for the held-out one."""
    files, is_single = list_files(locate(entry))
    if is_single:
        return list(files.values())
    if not files:
        is_name = re.fullmatch(r"[\w-]+/[\w-]+", entry)
        hub = f" For a data set on the Hugging Face hub, write hf://datasets/{entry}." if is_name else ""
        folder, name = os.path.split(locate(entry))
        near = suggestion(name, os.listdir(folder or ".")) if os.access(f"{folder or '.'}/.", os.R_OK) else ""
        raise UserError(f"{key}: there are no files at {entry}. Check the path.{hub or near}")
    splits = _card_splits(entry, files, subset)
    if splits is None:
        inside = {path: file for path, file in files.items() if subset and subset in path.split("/")[:-1]}
        if subset and not inside and any("/" in path for path in files):
            folders = sorted({path.split("/")[0] for path in files if "/" in path})
            raise UserError(f"data.subset: {entry} has no subset {subset}. Its folders are: {', '.join(folders)}.")
        splits = _saved_splits(inside or files) or _named_splits(entry, inside or files)
    chosen = _choose_split(key, entry, splits, split)
    if not chosen:
        raise UserError(f"{key}: {entry} holds no Parquet, Arrow, JSON, CSV, TSV or .txt file. Check the path.")
    return chosen


def _choose_split(key: str, entry: str, splits: dict[str, list[File]], split: str | None) -> list[File]:
    """`splits` has the files that belong to no split under the empty name."""
    names = sorted(filter(None, splits))
    split_key = "data.eval_split" if key == "data.eval_path" else "data.split"
    is_default = split == (None if key == "data.eval_path" else "train")
    if is_default and (len(splits) <= 1 or names == [split]):
        return sorted((file for files in splits.values() for file in files), key=str)
    if "" in splits and names:
        raise UserError(
            f"{key}: {entry} holds files of the split {' and '.join(names)}, and others of no split, such as "
            f"{splits[''][0].name}. List the files to use, or match them with a glob."
        )
    for name in [split, _SPLIT_ALIASES.get(split)] if split else ["validation", "test"]:
        if name in splits:
            if len(splits) > 1:
                log.info(f"{entry}: reading the split {name}, of {', '.join(names)} ({split_key} chooses).")
            return splits[name]
    raise UserError(
        f"{split_key}: {entry} has no split {split or 'validation or test'}. It has: {', '.join(names) or 'none'}."
    )


def _card_splits(entry: str, files: Mapping[str, File], subset: str | None) -> dict[str, list[File]] | None:
    """The splits that a hub data set declares in the header of its README."""
    if "README.md" not in files:
        return None
    with files["README.md"].open() as stream:
        header = re.match(r"\s*---\r?\n(.*?)\n---", stream.read().decode("utf-8-sig", "replace"), re.DOTALL)
    try:
        card = yaml.safe_load(header[1]) if header else {}
        configs = {str(config["config_name"]): config for config in card.get("configs") or []}
        if not configs:
            return None
        defaults = [name for name, config in configs.items() if config.get("default") or name == "default"]
        name = subset if subset and len(configs) > 1 else next(iter(defaults or configs))
        if name not in configs or (len(configs) > 1 and not subset and not defaults):
            raise UserError(f"{entry} has several subsets: set data.subset to one of {', '.join(configs)}.")
        return _declared_splits(entry, files, configs[name])
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"Can't read the `configs` of {files['README.md']}. Name the data files instead.") from None


def _declared_splits(entry: str, files: Mapping[str, File], config: dict[str, Any]) -> dict[str, list[File]]:
    folder = f"{config['data_dir'].rstrip('/')}/" if config.get("data_dir") else ""

    def matching(patterns: str | list[str]) -> dict[str, File]:
        globs = [folder + pattern.replace("**/", "*") for pattern in _listed(patterns)]
        return {path: file for path, file in files.items() if any(fnmatch.fnmatchcase(path, glob) for glob in globs)}

    declared: list[Any] = _listed(config.get("data_files") or "*")
    if isinstance(declared[0], str):
        return _named_splits(entry, matching(declared))
    return {str(item["split"]): list(_data_files(entry, matching(item["path"])).values()) for item in declared}


def _listed(value: T | list[T]) -> list[T]:
    return value if isinstance(value, list) else [value]


def _saved_splits(files: Mapping[str, File]) -> dict[str, list[File]]:
    """The splits of a `save_to_disk` folder. Its own list counts, since `map` leaves cache files beside the shards."""
    splits = {}
    for path, file in files.items():
        folder = path.removesuffix("state.json")
        if file.name == "state.json" and folder + "dataset_info.json" in files:
            try:
                with file.open() as stream:
                    shards = [files[folder + shard["filename"]] for shard in json.load(stream)["_data_files"]]
            except (ValueError, KeyError) as error:
                raise UserError(f"{file} is damaged, or lists a missing shard ({error}). Save it again.") from None
            splits[folder.rstrip("/").rpartition("/")[2]] = shards
    return splits


def _named_splits(entry: str, files: Mapping[str, File]) -> dict[str, list[File]]:
    splits: dict[str, list[File]] = {}
    for path, file in _data_files(entry, files).items():
        # A folder that is named just so decides. Otherwise the last word does, as in training_data_test.jsonl.
        folders = [part for part in path.lower().split("/")[:-1] if part in _SPLIT_ALIASES]
        word = (_HUB_SHARD.findall(path.lower()) or folders or _SPLIT_WORD.findall(path.lower()) or [""])[-1]
        splits.setdefault(_SPLIT_ALIASES.get(word, word), []).append(file)
    return splits


def _data_files(entry: str, files: Mapping[str, File]) -> dict[str, File]:
    visible = {path: file for path, file in files.items() if not _NOT_DATA.search(path)}
    others = [path for path in visible if not _DATA_FILE.search(path) and not path.lower().endswith(".md")]
    if packed := [path for path in others if _UNREADABLE.search(path)]:
        raise UserError(
            f"{entry} holds {packed[0]}, which isotrain can't read. Convert it to Parquet, JSON Lines or CSV "
            "(gzip and zstd are fine), or match the other files with a glob."
        )
    if hidden := [path for path in files if path.startswith("_") and "/" not in path and _DATA_FILE.search(path)]:
        log.warning(f"{entry}: passing over {hidden[0]}, since its name begins with an underscore.")
    if others:
        log.warning(f"{entry}: passing over {len(others)} file(s) of no known data type, such as {others[0]}.")
    return {path: file for path, file in visible.items() if _DATA_FILE.search(path)}
