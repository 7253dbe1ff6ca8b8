"""What made a run: its code, libraries and downloads, and which differences from the earlier run may stand."""

import importlib.metadata
import json
import logging
import platform
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from isotrain.checkpoint.edges.folder import FRESH_START
from isotrain.common.errors import UserError
from isotrain.common.secrets import redact
from isotrain.common.user_code import fingerprint_imports, imported_code
from isotrain.configs.keys import Change, keys_of, show, values_of
from isotrain.configs.schema import Config, parse_lr_scales
from isotrain.data.edges.corpus import EVAL_FILES, Corpus

log = logging.getLogger(__name__)

REFERENCE = "reference model"  # the stored name of the fingerprint, for a teacher too
BITWISE = "bitwise/"  # it starts the names of the fingerprints that hold a bitwise run's conditions
CODE = "code/"  # it starts those of the user's code
SCRIPT = CODE + "the script"
BUNDLED = "bundled script"  # its name, if the script is one of isotrain's own
ORIGIN = "origin/"  # it starts that of the checkpoint in `load_path`
# These keys ask something of one launch, so their changes aren't worth a line in the log.
_RESET_KEYS = ("train.checkpoint.reset_data", "train.checkpoint.reset_schedule")
_LAUNCH_KEYS = ("train.checkpoint.load_path", "train.checkpoint.overwrite", *_RESET_KEYS)

_PACKAGES = ("isotrain", "transformers", "tokenizers", "safetensors", "numpy", "pyarrow", "peft", "bitsandbytes")
_GPU_PACKAGES = ("triton", "flash-attn-3")
_ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Difference:
    """One way in which a run differs from the earlier one, and what it takes for that to stand."""

    name: str  # of the key or the fingerprint
    text: str
    change: Change


def differences(
    config: Config, fingerprints: dict[str, str], earlier_recipe: dict[str, Any], earlier_fingerprints: dict[str, str]
) -> list[Difference]:
    """Returns every way in which this run differs from the earlier one."""
    return _changed_keys(config, earlier_recipe) + _changed_content(config, fingerprints, earlier_fingerprints)


def is_same(fingerprint: str, other: str) -> bool:
    """Compares the parts that both have. A later release, or a file that is now local, may add one."""
    return all(ours == theirs for ours, theirs in zip(fingerprint.split(":"), other.split(":"), strict=False))


def check_resume(found: list[Difference], checkpoint: Path, is_explicit: bool, resets_data: bool) -> None:
    """Refuses to resume a checkpoint with changes that the user hasn't asked for, and logs the rest."""
    fixed = _list(found, "fixed")
    if fixed:
        raise UserError(
            f"{checkpoint} can't be resumed with these changes: {fixed}. To build on it, run `isotrain export` on it "
            f"and name the result in model.model_path. To start afresh, {FRESH_START}."
        )
    changed = _list(found, "explicit", "stream")
    changed_stream = _list(found, "stream")
    if changed and not is_explicit:
        flags = f"--train.checkpoint.load_path {checkpoint}"
        if changed_stream:
            flags += " --train.checkpoint.reset_data"
        raise UserError(
            f"{checkpoint} is from a run with another recipe. Changed: {changed}. To go on from it with these changes, "
            f"add {flags}. To start afresh, {FRESH_START}."
        )
    if changed_stream and not resets_data:
        raise UserError(
            f"The batches that {checkpoint} was to have no longer apply. Changed: {changed_stream}. Set "
            "train.checkpoint.reset_data to count epochs from zero, and go on with the rows that it hasn't learned."
        )
    for difference in found:
        if not difference.text.startswith(_LAUNCH_KEYS):
            log.info(f"Changed since the checkpoint: {difference.text}")


def check_same_bits(fingerprints: dict[str, str], earlier: dict[str, str], checkpoint: Path, is_explicit: bool) -> None:
    """Refuses to resume a bitwise run under other conditions, unless the user has named the checkpoint."""
    changed = []
    for name, value in fingerprints.items():
        if name.startswith(BITWISE) and earlier.get(name, value) != value:
            changed.append(f"{name.removeprefix(BITWISE)}: {earlier[name]} -> {value}")
    if not changed:
        return
    message = (
        f"{checkpoint} is from a train.bitwise run, and these changes may give other bits than it would have had "
        f"without a stop: {'; '.join(changed)}."
    )
    if not is_explicit:
        raise UserError(f"{message} Undo them, or to go on anyway, add --train.checkpoint.load_path {checkpoint}")
    log.warning(message)


def _changed_keys(config: Config, earlier: dict[str, Any]) -> list[Difference]:
    """Compares the recipes, apart from the keys that name something with a fingerprint."""
    values = redact(values_of(config))
    earlier = redact(earlier)  # the first release stored URLs in full
    # A checkpoint holds no frozen weights, and random ones are drawn from the seed again.
    draws_its_base = config.model.lora.enable and not config.model.model_path
    frozen = _frozen_texts(config.train.optimizer.lr_scales)
    found = []
    # A script that adds keys has its own objective too, so another script must not go on from it unasked.
    for name in earlier:
        if name not in values and name != "data.order":  # which `upgrade` reads
            found.append(Difference(name, f"{name}, which this script doesn't have", "explicit"))
    for name, key in keys_of(type(config)).items():
        before = earlier.get(name, key.default)  # a key that is newer than the recipe had what is now its default
        if before == values[name] or key.change == "content":
            continue
        change = key.change
        if name == "train.seed" and (draws_its_base or frozen):
            change = "fixed"
        if name == "train.optimizer.lr_scales" and _frozen_texts(before) != frozen:
            change = "fixed"
        if name in _RESET_KEYS and values[name]:  # a run that goes on from its own checkpoints would pass over it
            change = "explicit"
        found.append(Difference(name, f"{name}: {show(before)} -> {show(values[name])}", change))
    return found


def _frozen_texts(lr_scales: list[str]) -> set[str]:
    return {scale.text for scale in parse_lr_scales(lr_scales) if scale.factor == 0}


def _changed_content(config: Config, fingerprints: dict[str, str], earlier: dict[str, str]) -> list[Difference]:
    """Compares the fingerprints that both runs have."""
    has_frozen_weights = config.model.lora.enable or bool(_frozen_texts(config.train.optimizer.lr_scales))
    found = []
    for name, fingerprint in fingerprints.items():
        if is_same(earlier.get(name, fingerprint), fingerprint) or name.startswith((BITWISE, BUNDLED)):
            continue
        if name == SCRIPT and fingerprints[BUNDLED] and fingerprints[BUNDLED] == earlier[BUNDLED]:  # an upgrade
            continue
        found.append(Difference(name, *_describe_content(name, has_frozen_weights)))
    return found


def _describe_content(name: str, has_frozen_weights: bool) -> tuple[str, Change]:
    if name == "task":
        return "the task", "fixed"
    if name == "model":  # what was trained beside frozen weights is of no use with others
        return "the model", "fixed" if has_frozen_weights else "explicit"
    if name == REFERENCE:
        return "the reference model or teacher", "explicit"
    if name.startswith(CODE):
        return f"the contents of {name.removeprefix(CODE)}", "explicit"
    if name.startswith(ORIGIN):
        return f"the checkpoint that it began from, {name.removeprefix(ORIGIN)}", "explicit"
    if name.startswith("remote/"):
        return "the remote files of data.train_path", "explicit"
    return f"the {name}", "free" if name == EVAL_FILES else "stream"


def _list(found: list[Difference], *changes: Change) -> str:
    return "; ".join(difference.text for difference in found if difference.change in changes)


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


def commits(corpus: Corpus) -> dict[str, str]:
    """Returns isotrain's own commit, if it is known, and that of each model and data set on the hub, by its name."""
    found = {}
    own = _own_commit()
    if own:
        found["isotrain"] = own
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
