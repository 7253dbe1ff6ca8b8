"""Refuses a folder whose files are not simply its data: shards that are missing, stale or doubled, and tables."""

import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from isotrain.common.errors import UserError
from isotrain.data.files.storage import File

_NUMBERED = re.compile(r"(?P<prefix>.*?)(?<!\d)(?P<number>\d{1,6})[-_]of[-_](?P<total>\d{1,6})(?!\d)[^/]*")
_ENDING = re.compile(r"( ?\(\d+\)| copy| - copy)?\.\w+(\.gz|\.zstd?)?$", re.IGNORECASE)  # which copies differ in
_TABLE_LOGS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")


def check_not_a_table(entry: str, files: Mapping[str, File]) -> None:
    """Such a table keeps the files of rows that it has deleted. A local entry may also lie inside one."""
    first = next(iter(files.values()))
    has_log = any(re.search(r"(^|/)(_delta_log/|\.hoodie/|metadata/.*\.metadata\.json$)", path) for path in files)
    folders = Path(first.url).absolute().parents if first.is_local else []
    if has_log or any(glob.glob(name, root_dir=folder) for folder in folders for name in _TABLE_LOGS):
        raise UserError(
            f"{entry} is a Delta, Iceberg or Hudi table, whose files hold deleted rows too. Export it to Parquet in "
            "another folder, as with DeltaTable(path).to_pyarrow_dataset() or table.scan().to_arrow() and pyarrow."
        )


def check_shards(entry: str, files: list[File], patterns: list[str]) -> None:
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
