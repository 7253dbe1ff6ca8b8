"""What run.json records of the code and the downloads that a launch used."""

import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from isotrain.checkpoint.changes import BUNDLED, CODE, SCRIPT
from isotrain.configs.keys import values_of
from isotrain.configs.schema import Config
from isotrain.configs.user_code import fingerprint_imports, imported_code
from isotrain.data.corpus import Corpus
from isotrain.data.files.hub_models import HubModel

_PACKAGES = ("isotrain", "transformers", "tokenizers", "safetensors", "numpy", "pyarrow", "peft", "bitsandbytes")
_GPU_PACKAGES = ("triton", "flash-attn-3")
_ROOT = Path(__file__).resolve().parents[1]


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
    packages: tuple[str, ...] = _PACKAGES
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
        packages += _GPU_PACKAGES
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def commits(config: Config, corpus: Corpus) -> dict[str, str]:
    """Returns isotrain's own commit, if it is known, and that of each model and data set on the hub, by its name."""
    found = {}
    own = _own_commit()
    if own:
        found["isotrain"] = own
    for value in values_of(config).values():
        for name in value if isinstance(value, list) else [value]:
            if isinstance(name, HubModel):
                label = str(name) if name.revision == "main" else f"{name}@{name.revision}"
                found[label] = name.commit
    for manifest in [*corpus.sources, *corpus.eval_sets.values()]:
        for container in manifest.containers:
            if container.file.url.startswith("hf://") and container.file.version:
                repository = "/".join(container.file.url.split("/")[:5])
                found[repository] = container.file.version
    return found


def _own_commit() -> str | None:
    """Asks git in a checkout, where `-dirty` marks uncommitted changes. pip notes the commit that it installs from."""
    with suppress(OSError, subprocess.SubprocessError, importlib.metadata.PackageNotFoundError):
        if (_ROOT / ".git").exists():
            words = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
            done = subprocess.run(words, cwd=_ROOT, capture_output=True, text=True, check=True, timeout=10)
            return done.stdout.strip()
        origin = json.loads(importlib.metadata.distribution("isotrain").read_text("direct_url.json") or "{}")
        commit: str | None = origin.get("vcs_info", {}).get("commit_id")
        return commit
    return None
