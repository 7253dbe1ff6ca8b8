"""What made a run: its libraries and commits, and fingerprints of its code, models and data."""

import importlib.metadata
import json
import os
import platform
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from isotrain.common.errors import UserError
from isotrain.common.hub_models import is_hub_name
from isotrain.common.paths import locate
from isotrain.common.user_code import fingerprint_imports, imported_code
from isotrain.configs.schema import Config, ModelConfig
from isotrain.data.edges.corpus import Corpus
from isotrain.modeling.edges.weights import fingerprint_model
from isotrain.parallel.world import World

# These are stored names of fingerprints, or their beginnings.
REFERENCE = "reference model"  # or teacher
BITWISE = "bitwise/"  # a bitwise run's conditions, in plain text
ORIGIN = "origin/"  # the checkpoint in `load_path`
CODE = "code/"
SCRIPT = CODE + "the script"
BUNDLED = "bundled script"  # its name, if the script is one of isotrain's own

_PACKAGES = ("isotrain", "transformers", "tokenizers", "safetensors", "numpy", "pyarrow", "peft", "bitsandbytes")
_GPU_PACKAGES = ("triton", "flash-attn-3")
_ROOT = Path(__file__).resolve().parents[2]


def take_fingerprints(
    config: Config, corpus: Corpus, reference: ModelConfig | None, earlier: dict[str, str], world: World
) -> dict[str, str]:
    """Identifies the models, data and code by their content, so that moving them is no change. All ranks call this."""

    def of_models() -> dict[str, str]:
        found = {"model": fingerprint_model(config.model), REFERENCE: fingerprint_model(reference) if reference else ""}
        for _, entry in named_models(config):
            with suppress(UserError):  # loading it will say what is wrong
                found[CODE + entry] = fingerprint_model(ModelConfig(model_path=entry))
        if config.train.checkpoint.load_path != "auto":
            from isotrain.checkpoint.options.load_path import fingerprint_origin

            found |= fingerprint_origin(config.train.checkpoint.load_path, earlier)
        return found

    fingerprints = world.on_main(of_models) | {"task": config.task} | corpus.fingerprints()
    if config.named_code():
        from isotrain.common.options.named_code import fingerprint_named

        with world.sync_errors():
            fingerprints |= {CODE + place: digest for place, digest in fingerprint_named(config.named_code()).items()}
    if config.train.bitwise:
        from isotrain.parallel.options.bitwise import conditions

        fingerprints |= {BITWISE + name: text for name, text in (versions() | conditions(config, world.device)).items()}
    world.check_same(fingerprints)
    return fingerprints | world.on_main(lambda: fingerprint_user_code(earlier))


def is_same(fingerprint: str, other: str) -> bool:
    """Compares the parts that both have. A later release, or a file that is now local, may add one."""
    return all(ours == theirs for ours, theirs in zip(fingerprint.split(":"), other.split(":"), strict=False))


def named_models(config: Config) -> list[tuple[str, str]]:
    """Returns the models that a task names among other things, as RL does among its rewards, each with its key."""

    def is_model(entry: str) -> bool:
        return os.path.isdir(locate(entry)) or ("/" in entry and not entry.endswith(".py") and is_hub_name(entry))

    return [(key, entry) for key, entries in config.named_models().items() for entry in filter(is_model, entries)]


def fingerprint_user_code(earlier: Iterable[str] = ()) -> dict[str, str]:
    """Returns the fingerprints of the script and of what it has imported, given the names of an earlier launch's."""
    module = CODE + "the module "
    digests = fingerprint_imports(name.removeprefix(module) for name in earlier if name.startswith(module))
    fingerprints = {}
    if "__main__" in digests:
        script = imported_code()["__main__"]
        bundled = _ROOT / "tasks" / script.name
        is_bundled = bundled.is_file() and bundled.read_bytes() == script.read_bytes()
        fingerprints = {SCRIPT: digests.pop("__main__"), BUNDLED: script.name if is_bundled else ""}
    return fingerprints | {module + name: digest for name, digest in digests.items()}


def versions() -> dict[str, str]:
    """Returns the versions of Python, and of those installed packages that can change a result."""
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    for package in _PACKAGES + (_GPU_PACKAGES if torch.version.cuda else ()):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def commits(corpus: Corpus) -> dict[str, str]:
    """Returns isotrain's own commit, if git or pip knows it, and that of each data set on the hub, by its name."""
    found = {}
    with suppress(OSError, KeyError, subprocess.SubprocessError, importlib.metadata.PackageNotFoundError):
        if (_ROOT / ".git").exists():
            words = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
            done = subprocess.run(words, cwd=_ROOT, capture_output=True, text=True, check=True, timeout=10)
            found["isotrain"] = done.stdout.strip()
        else:
            origin = json.loads(importlib.metadata.distribution("isotrain").read_text("direct_url.json") or "{}")
            found["isotrain"] = origin["vcs_info"]["commit_id"]
    for manifest in [*corpus.sources, *corpus.eval_sets.values()]:
        for container in manifest.containers:
            if container.file.url.startswith("hf://") and container.file.version:
                found["/".join(container.file.url.split("/")[:5])] = container.file.version
    return found
