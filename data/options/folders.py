"""Finds the files that a folder, a glob or a URL means: data files only, of one subset and one split.

It refuses a folder whose files are not simply its data, such as one with shards that are missing, stale or doubled.
"""

import fnmatch
import glob
import itertools
import json
import logging
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import yaml
from fsspec.utils import glob_translate

from isotrain.common.errors import UserError, reason, suggestion
from isotrain.common.paths import locate
from isotrain.common.secrets import redact
from isotrain.configs.options.anchors import count_uses
from isotrain.configs.schema import DataConfig
from isotrain.data.files.storage import File

T = TypeVar("T")

log = logging.getLogger(__name__)

_Files = Mapping[str, File]  # by their path below the entry
_Splits = dict[str, list[File]]  # by name; files that belong to no split are under the empty name

_DATA_FILE = re.compile(r"\.(parquet|arrow|feather|ipc|(jsonl?|ndjson|csv|tsv|txt)(\.(gz|zstd?))?)$", re.IGNORECASE)
_UNREADABLE = re.compile(r"\.(bz2|xz|lz4|zip|tar|tgz|gz|zstd?|xlsx?|bin|npy|npz)$", re.IGNORECASE)
_UNFINISHED = re.compile(
    r"\.(parquet|arrow|jsonl?|csv|txt|gz|zst)\.(\w+\.)?(part|partial|tmp|crdownload|incomplete|aria2)$"
)
_NOT_DATA = re.compile(
    r"(^|/)(\.|_|~\$)|(^|/)((dataset_infos?|dataset_dict|state|config)\.json|(readme|license)(\.txt|\.md)?)$",
    re.IGNORECASE,
)
_SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "holdout", "heldout", "held_out", "held-out"], "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_ALIASES)})(?:set|data)?(?![a-z])")
_MAX_HEADER_BYTES = 4 << 20
_MAX_ALIAS_GROWTH = 100  # how many times longer a README's header may become, once its aliases are written out
_HUB_SHARD = re.compile(r"(?:^|/)(\w*(?:train|val|test)\w*)-\d{5}-of-\d{5}")
_NUMBERED = re.compile(r"(?P<prefix>.*?)(?<!\d)(?P<number>\d{1,6})[-_]of[-_](?P<total>\d{1,6})(?!\d)[^/]*")
_ENDING = re.compile(r"( ?\(\d+\)| copy| - copy)?\.\w+(\.gz|\.zstd?)?$", re.IGNORECASE)  # which copies differ in
_TABLE_LOGS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")


def find_files(key: str, entry: str, subset: str | None, split: str | None) -> list[File]:
    """Returns the data files of `entry`, which the config key `key` holds. A `split` of None means the held-out one."""
    files, is_single = list_files(locate(entry))
    if is_single:
        _warn_of_unused_subset(subset, entry, "is one file")
        return list(files.values())
    if not files:
        raise UserError(f"{key}: there are no files at {entry}. Check the path.{_hint_for_missing(entry)}")

    _check_not_a_table(entry, files)
    files = {path: _with_partition(path, file) for path, file in _without_runs(files).items()}
    chosen = _card_files(key, entry, files, subset, split)
    if chosen is None:
        in_subset = _subset_files(entry, files, subset)
        splits = _saved_splits(in_subset) or _named_splits(entry, in_subset)
        chosen = sorted(_choose_split(key, entry, splits, split), key=str)
        _check_shards(entry, chosen, [entry if glob.has_magic(posixpath.basename(entry)) else "*"])
    if not chosen:
        raise UserError(f"{key}: {entry} holds no Parquet, Arrow, JSON, CSV, TSV or .txt file. Check the path.")
    return chosen


def list_files(location: str) -> tuple[dict[str, File], bool]:
    """Returns the files at a path, folder, glob or URL, and whether it named a single file.

    The files are keyed and sorted by their path below the location.
    """
    if "://" in location:
        from isotrain.data.options.remote import list_url

        files, root = list_url(location)
    else:
        files, root = _list_local(location), location
    if list(files) == [root]:
        return {posixpath.basename(root): files[root]}, True
    if glob.has_magic(root) and not all(path.startswith(root) for path in files):
        before_wildcard = re.split(r"[*?\[]", root)[0]
        root = posixpath.dirname(before_wildcard)
    return {path.removeprefix(root).lstrip("/"): files[path] for path in sorted(files)}, False


def _list_local(location: str) -> dict[str, File]:
    """Returns the files that a local path or glob matches, and those inside the folders that it matches."""
    matches = [location]
    if not os.path.exists(location):
        matches = glob.glob(location, recursive=True)
    files = {}
    try:
        for match in matches:
            paths = [match]
            if os.path.isdir(match):
                paths = glob.glob(os.path.join(glob.escape(match), "**"), recursive=True)
            for path in paths:
                if not os.path.isdir(path):
                    files[path] = File(path, os.path.getsize(path))
    except OSError as error:
        raise UserError(f"Can't read {error.filename}: {reason(error)}. Mend or remove it.") from None
    return files


def check_splits(config: DataConfig, trained: list[File], evaluated: list[File]) -> None:
    """Refuses a split where each entry is one file, and none is of it. Beside a folder, a file is read whole."""

    def has_no_choice(entries: list[str], files: list[File], split: str) -> bool:
        names = {file.name for file in files}
        is_single = [posixpath.basename(entry) in names and not _names_split(entry, split) for entry in redact(entries)]
        return bool(entries) and all(is_single)

    def refusal(key: str, path_key: str, split: str, default: str) -> UserError:
        return UserError(
            f"{key} is {split}, but {path_key} names only single files, which have no splits and are read whole. "
            f"Name the folder that holds the splits, or set {key} to {default}."
        )

    if _SPLIT_ALIASES.get(config.split.lower()) != "train" and has_no_choice(config.train_path, trained, config.split):
        raise refusal("data.split", "data.train_path", config.split, "train")
    if config.eval_split and has_no_choice(config.eval_path, evaluated, config.eval_split):
        if config.eval_split.lower() not in _SPLIT_ALIASES:  # such a word may just say what the file is
            raise refusal("data.eval_split", "data.eval_path", config.eval_split, "null")
        log.warning("data.eval_split does nothing here, since data.eval_path names only single files.")


def _names_split(path: str, split: str) -> bool:
    """Says whether the name of a file or of its own folder has a split's name in it, or another word for that split."""
    names = "/".join(path.lower().split("/")[-2:])
    is_spelled_out = re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", names)
    return bool(is_spelled_out) or _split_in_path(names)[0] == _SPLIT_ALIASES.get(split.lower())


def _warn_of_unused_subset(subset: str | None, entry: str, cause: str) -> None:
    """It is no error, since a recipe that names a subset is often run on other data, or beside other entries."""
    if subset:
        log.warning(f"data.subset does nothing for {entry}, which {cause}.")


def _hint_for_missing(entry: str) -> str:
    """Returns a sentence on what the user may have meant by a path with no files, or nothing."""
    if re.fullmatch(r"[\w-]+/[\w-]+", entry):
        return f" For a data set on the Hugging Face hub, write hf://datasets/{entry}."
    folder, name = os.path.split(locate(entry))
    folder = folder or "."
    if os.access(f"{folder}/.", os.R_OK):
        return suggestion(name, os.listdir(folder))
    return ""


def _without_runs(files: _Files) -> _Files:
    """Leaves out the folders of runs. A glob may not have matched the files that mark one."""
    folders: set[str] = set()
    for path, file in files.items():
        folders.update(file.url.removesuffix(path) + path[: slash.end()] for slash in re.finditer("/", path))
    runs = tuple(
        folder for folder in folders if all(os.path.isfile(folder + name) for name in ("run.json", "config.yaml"))
    )
    return {path: file for path, file in files.items() if not file.url.startswith(runs)}


def _with_partition(path: str, file: File) -> File:
    """A folder such as `label=false` stands for a column, as Hive, Spark and pyarrow write them."""
    columns = []
    for name, equals, text in (unquote(folder).partition("=") for folder in _folders_of(path)):
        if equals and text != "__HIVE_DEFAULT_PARTITION__":
            columns.append((name, int(text) if re.fullmatch("0|-?[1-9][0-9]*", text) else text))
    return replace(file, partition=tuple(columns))


def _subset_files(entry: str, files: _Files, subset: str | None) -> _Files:
    """Returns the files in a folder named `subset`. An entry that has no folders is not divided into subsets."""
    if not subset:
        return files
    inside = {path: file for path, file in files.items() if subset in _folders_of(path)}
    if inside:
        return inside
    folders = sorted({path.split("/")[0] for path in files if "/" in path})
    if folders:
        raise UserError(f"data.subset: {entry} has no subset {subset}. Its folders are: {', '.join(folders)}.")
    if subset not in entry.split("/"):
        _warn_of_unused_subset(subset, entry, "has no subsets")
    return files


def _folders_of(path: str) -> list[str]:
    return path.split("/")[:-1]


def _choose_split(key: str, entry: str, splits: dict[str, list[T]], split: str | None) -> list[T]:
    """Returns the files or globs of the split that was asked for, or all if there is nothing to choose."""
    if key == "data.eval_path":
        split_key, default_split = "data.eval_split", None
    else:
        split_key, default_split = "data.split", "train"
    names = sorted(splits.keys() - {""})
    if split == default_split and (len(splits) <= 1 or (names == [split] and glob.has_magic(entry))):
        return list(itertools.chain(*splits.values()))
    if "" in splits and names:
        raise UserError(
            f"{key}: {entry} holds files of the split {' and '.join(names)}, and others of no split or named in "
            f"another way, such as {splits[''][0]}. List the files to use, or match them with a glob."
        )

    acceptable = ["validation", "test"]
    if split:
        acceptable = [split, _SPLIT_ALIASES.get(split, split)]
    for name in acceptable:
        if name in splits:
            if len(splits) > 1:
                log.info(f"{entry}: reading the split {name}, of {', '.join(names)} ({split_key} chooses).")
            return splits[name]
    raise UserError(
        f"{split_key}: {entry} has no split {split or 'validation or test'}. It has: {', '.join(names) or 'none'}."
    )


def _card_files(key: str, entry: str, files: _Files, subset: str | None, split: str | None) -> list[File] | None:
    """Returns the files that a hub data set declares in the YAML header of its README, if it declares any."""
    if "README.md" not in files:
        return None
    try:
        subsets = {str(each["config_name"]): each for each in _read_header(files["README.md"]).get("configs") or []}
        if not subsets:
            return None
        config = _choose_subset(entry, subsets, subset)
        declared: list[Any] = _as_list(config.get("data_files") or "**")  # globs, either bare or each with a split
        if isinstance(declared[0], str):
            declared = [{"split": "train", "path": declared}]
        globs = {str(item["split"]): _as_list(item["path"]) for item in declared}
        patterns = _choose_split(key, entry, globs, split) if config.get("data_files") else ["**"]
        matched: dict[str, File] = {}
        for pattern in patterns:
            full_pattern = posixpath.normpath(posixpath.join(config.get("data_dir") or "", pattern))
            regex = re.compile(glob_translate(full_pattern))
            found = {path: files[path] for path in filter(regex.match, files)}
            if not found:
                raise UserError(
                    f"The README of {entry} lists {pattern}, which is missing. Fetch it, or name the files."
                )
            matched |= found
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise UserError(f"Can't read the `configs` of {files['README.md']}. Name the data files instead.") from None

    if config.get("data_files"):
        chosen = sorted(_data_files(entry, matched).values(), key=str)
    else:
        chosen = sorted(_choose_split(key, entry, _named_splits(entry, matched), split), key=str)
    _check_shards(entry, chosen, patterns)
    return chosen


def _read_header(card: File) -> Any:
    """Returns the YAML at the start of a README, or an empty dict if there is none."""
    with card.open() as stream:
        readme = stream.read(_MAX_HEADER_BYTES).decode("utf-8-sig", "replace")
    header = re.match(r"\s*---\r?\n(.*?)(\n---|\Z)", readme, re.DOTALL)
    if header and not header[2] and card.size > _MAX_HEADER_BYTES:
        raise UserError(f"{card} has a header of over {_MAX_HEADER_BYTES >> 20} MiB. Name the data files instead.")
    if not header or not header[2]:
        return {}

    if root := yaml.compose(header[1], yaml.SafeLoader):
        allowance = min(_MAX_ALIAS_GROWTH * len(header[1]), 2 * _MAX_HEADER_BYTES)
        count_uses(root, allowance, card, remedy="Name the data files instead.")
    return yaml.safe_load(header[1]) or {}


def _choose_subset(entry: str, subsets: dict[str, dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    """Returns the README's only subset, or the one that was asked for, or its default."""
    if len(subsets) == 1:
        ((name, config),) = subsets.items()
        if name != wanted:
            _warn_of_unused_subset(wanted, entry, f"has only the subset {name}")
        return config
    for name, config in subsets.items():
        is_default = config.get("default") or name == "default"
        if name == wanted or (is_default and not wanted):
            return config
    raise UserError(f"{entry} has several subsets: set data.subset to one of {', '.join(subsets)}.")


def _as_list(value: T | list[T]) -> list[T]:
    if isinstance(value, list):
        return value
    return [value]


def _saved_splits(files: _Files) -> _Splits:
    """Returns the splits of a `save_to_disk` folder, by its own lists: `map` leaves cache files beside the shards."""
    splits = {}
    for path, file in files.items():
        folder = path.removesuffix("state.json")
        if file.name == "state.json" and folder + "dataset_info.json" in files:
            try:
                with file.open() as stream:
                    state = json.load(stream)
                shards = [files[folder + shard["filename"]] for shard in state["_data_files"]]
            except (ValueError, KeyError) as error:
                raise UserError(f"{file} is damaged, or lists a missing shard ({error}). Save it again.") from None
            folder_name = folder.rstrip("/").rpartition("/")[2]
            splits[folder_name] = shards
    return splits


def _named_splits(entry: str, files: _Files) -> _Splits:
    """Sorts data files into splits by the words in their paths.

    Where files name one split in several ways, `datasets` takes only one kind, so the others count as of no split.
    """
    found = {file: _split_in_path(path.lower()) for path, file in _data_files(entry, files).items()}
    surest = dict(sorted(found.values(), reverse=True))
    splits: _Splits = {}
    for file, (name, way) in found.items():
        splits.setdefault(name if way == surest[name] else "", []).append(file)
    return splits


def _split_in_path(path: str) -> tuple[str, int]:
    """Returns the split that a path names, or the empty name, and the number of the way in which it does.

    A partition named split decides, or else the name of a hub shard, or a folder that is named for a split. Failing
    those the last such word does, as in training_data_test.jsonl.
    """
    partition = re.findall("(?:^|/)split=([^/]+)/", path)
    path = re.sub("[^/]*=[^/]*/", "", path)
    split_folders = [folder for folder in _folders_of(path) if folder in _SPLIT_ALIASES]
    in_name, in_path = _SPLIT_WORD.findall(posixpath.basename(path)), _SPLIT_WORD.findall(path)
    for way, words in enumerate([partition, _HUB_SHARD.findall(path), split_folders, in_name, in_path]):
        if words:
            return _SPLIT_ALIASES.get(words[-1], words[-1]), way
    return "", 0


def _data_files(entry: str, files: _Files) -> _Files:
    """Returns the files that hold data. It refuses archives, and warns of others that the user may have meant."""
    data_files = {}
    others = []
    for path, file in files.items():
        if _NOT_DATA.search(path):
            if path.startswith("_") and "/" not in path and _DATA_FILE.search(path):
                others.append(path)
        elif _DATA_FILE.search(path):
            data_files[path] = file
        elif _UNFINISHED.search(path):
            raise UserError(f"{entry} holds {path}, which is still being written. Finish it, or remove it.")
        elif _UNREADABLE.search(path):
            raise UserError(
                f"{entry} holds {path}, an archive, a workbook or an array such as Megatron's, which isotrain can't "
                "read. Convert it to Parquet, JSON Lines or CSV (gzip and zstd are fine), or use a glob."
            )
        else:
            others.append(path)
    if others:
        names = ", ".join(others[:3])
        log.warning(f"{entry}: passing over {len(others)} file(s) whose names aren't those of data, such as {names}.")
    return data_files


def _check_not_a_table(entry: str, files: _Files) -> None:
    """Such a table keeps the files of rows that it has deleted. A local entry may also lie inside one."""
    first = next(iter(files.values()))
    has_log = any(re.search(r"(^|/)(_delta_log/|\.hoodie/|metadata/.*\.metadata\.json$)", path) for path in files)
    folders = Path(first.url).absolute().parents if first.is_local else []
    if has_log or any(glob.glob(name, root_dir=folder) for folder in folders for name in _TABLE_LOGS):
        raise UserError(
            f"{entry} is a Delta, Iceberg or Hudi table, whose files hold deleted rows too. Export it to Parquet in "
            "another folder, as with DeltaTable(path).to_pyarrow_dataset() or table.scan().to_arrow() and pyarrow."
        )


def _check_shards(entry: str, files: list[File], patterns: list[str]) -> None:
    """A numbered shard is missing only if one of the `patterns` that chose the files would have matched it."""
    by_name: dict[tuple[str, ...], File] = {}
    sets: dict[str, list[re.Match[str]]] = {}
    for file in files:
        identity: tuple[str, ...] = (_ENDING.sub("", str(file)),)
        if match := _NUMBERED.fullmatch(str(file)):
            identity = match.groups()
            sets.setdefault(match["prefix"], []).append(match)
        if by_name.setdefault(identity, file) != file:
            raise _mixed(entry, by_name[identity].name, file.name, "two copies of one file")

    for first, *others in sets.values():
        total, numbers = int(first["total"]), {int(match["number"]) for match in (first, *others)}
        for other in others:
            if int(other["total"]) != total:
                raise _mixed(entry, os.path.basename(first[0]), os.path.basename(other[0]), "from different writes")
        start = int(total in numbers)  # they may be numbered from 0 or from 1
        for number in sorted(set(range(start, start + total)) - numbers):
            name = os.path.basename(first["prefix"]) + f"{number:0{len(first['number'])}}{first[0][first.end(2) :]}"
            if any(fnmatch.fnmatchcase(name, posixpath.basename(pattern)) for pattern in patterns):
                raise UserError(
                    f"{entry} has {len(numbers)} of {total} shards, and {name} is missing. Fetch the "
                    "rest. To train on a part, list its files, or give a glob that matches only their numbers."
                )

    texts = [file for file in files if re.search(r"\.txt(\.\w+)?$", file.name, re.IGNORECASE)]
    if 0 < len(texts) < len(files):
        raise _mixed(entry, texts[0].name, next(file.name for file in files if file not in texts), "of unlike kinds")


def _mixed(entry: str, first: str, second: str, fault: str) -> UserError:
    return UserError(f"{entry} holds {first} and {second}, which are {fault}. Remove one, or list the files to use.")
