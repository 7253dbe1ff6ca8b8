"""Checks that all nodes are in the same job. One rank of each node looks, and compares with the first node."""

import os
from contextlib import suppress
from pathlib import Path

from isotrain.checkpoint.edges.resume import versions
from isotrain.common.hub_models import is_tokenizer_file
from isotrain.common.secrets import redact
from isotrain.common.user_code import imported_code, locate
from isotrain.configs.keys import keys_of, values_of
from isotrain.configs.schema import Config
from isotrain.data.files.storage import checksums, stride_for
from isotrain.parallel.edges.process import compute_dtype, leads_node
from isotrain.parallel.world import World

_MOST_BYTES = 1 << 30  # that a node reads of the models, and again of the data
_MOST_BYTES_IF_SHARED = 1 << 24  # of files that all nodes seem to share, since one server would deliver them to each
_MOST_FILES = 4096
_LOADED = (".safetensors", ".py", "config.json", "index.json", "checksums.json")  # of a model or a checkpoint


def check_same_job(config: Config, world: World) -> None:
    """Compares the libraries, the code, the recipe and the models that it names, wherever a node keeps those."""
    recipe = {key: redact(value) for key, value in values_of(config).items() if not key.startswith("train.wandb.")}
    del recipe["train.checkpoint.output_dir"]  # which `check_shared_folder` compares
    files: dict[str, str] = {}
    for key, entry in _model_entries(config).items():
        path, names = Path(locate(entry)), []
        if path.is_dir():
            names = sorted(name for name in os.listdir(path) if name.endswith(_LOADED) or is_tokenizer_file(name))
        recipe[key] = names or entry
        files |= {f"{name} in {key}": str(path / name) for name in names}
    libraries = {f"{name}'s version": version for name, version in versions().items()}
    precision = {"the precision": str(compute_dtype(config.train.precision, world.device))}
    world.check_same(libraries | recipe | precision if leads_node() else {})
    code = {
        "the script" if name == "__main__" else f"the module {name} ({path.name})": str(path)
        for name, path in imported_code().items()
    }
    world.check_same(_checksums(code, _MOST_BYTES) if leads_node() else {})
    check_same_files(files, world)


def _model_entries(config: Config) -> dict[str, str]:
    """Returns what may be the folder of a model, a tokenizer, an adapter or a checkpoint, by its key or a label."""
    values = values_of(config)
    entries = {f"{entry} of {key}": entry for key, named in config.named_models().items() for entry in named}
    entries["the checkpoint to load"] = config.train.checkpoint.load_path
    for name, key in keys_of(type(config)).items():
        if key.change == "content" and name.endswith("_path") and not key.is_list and values[name]:
            entries[name] = values[name]
    return entries


def check_same_files(files: dict[str, str], world: World) -> None:
    """Compares local files, given by what a message calls them: in full, or past a limit by samples from all over."""
    files = dict(list(files.items())[:: len(files) // _MOST_FILES + 1]) if leads_node() else {}
    stats = {name: os.stat(path) for name, path in files.items() if os.access(path, os.R_OK)}
    world.check_same({name: f"{stats[name].st_size:,} bytes" if name in stats else "no such file" for name in files})
    stamps = [(stat.st_ino, stat.st_ctime_ns) for stat in stats.values()]
    are_copies = world.max(stamps != world.broadcast(stamps) and leads_node())
    most_bytes = _MOST_BYTES if are_copies else _MOST_BYTES_IF_SHARED
    world.check_same(_checksums({name: files[name] for name in stats}, most_bytes))


def _checksums(files: dict[str, str], most_bytes: int) -> dict[str, str]:
    spans = [(path, 0, os.path.getsize(path)) for path in files.values()]
    found = checksums(spans, stride_for(sum(size for _, _, size in spans), most_bytes, most_bytes))
    return {name: f"checksum {crc:08x}" for name, crc in zip(files, found, strict=True)}


def check_shared_folder(folder: Path, world: World) -> None:
    """Has every node read the lock that the first rank has just taken."""
    holder = {}
    if leads_node():
        lock = folder.absolute() / ".lock"
        for parent in reversed(lock.parents):
            with suppress(OSError):  # opening a folder makes NFS forget what it didn't find there a moment ago
                os.close(os.open(parent, os.O_RDONLY))
        first_line = lock.read_text(errors="replace").partition("\n")[0] if lock.exists() else "no lock"
        holder = {"the lock in train.checkpoint.output_dir, which must be on a file system that they share": first_line}
    world.check_same(holder)
