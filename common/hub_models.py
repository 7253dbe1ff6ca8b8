"""Finds a model's files, and names those that loaders read. A name on the hub is fetched at one commit.

transformers calls the hub's API several times to load by name, on every rank. It loads from a folder with no request.
"""

import logging
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import filelock
from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from isotrain.common.errors import UserError, reason
from isotrain.common.options.retries import wait_out_rate_limit
from isotrain.common.options.web import raising_rate_limits
from isotrain.common.paths import locate
from isotrain.configs.schema import AtRevision

log = logging.getLogger(__name__)

T = TypeVar("T")

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(vocab|merges)\.txt|bpe\.codes|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
    r"|(tokenizer|spiece|sentencepiece|tiktoken)[^/]*\.model(\.v\d+)?|[^/]+\.(tiktoken|spm)"
)
_SETTINGS = re.compile(r"(adapter_|generation_|(video_)?(pre)?processor_)?config\.json")
_LICENCE = re.compile(r"(\w+[_-])?(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)([_-][\w-]+)?(\.(md|txt|pdf))?")


class HubModel(AtRevision):
    """A model's name that knows its commit. To all else it is the name as typed, so that is what recipes store."""

    commit: str
    files: list[str]


def is_hub_name(path: str) -> bool:
    return isinstance(path, HubModel) or (bool(_NAME.fullmatch(path)) and not os.path.exists(locate(path)))


def revision_of(name: str) -> str:
    return name.revision if isinstance(name, AtRevision) else "main"


def resolve_model(name: str, key: str) -> HubModel:
    """Finds the commit of a model's revision, and downloads its small files. Without the hub, a cached one serves."""
    if isinstance(name, HubModel):
        return name
    model = HubModel(name)
    model.revision = revision_of(name)
    is_commit = re.fullmatch(r"[0-9a-f]{40}", model.revision)
    branch = _cache_of(name) / "refs" / model.revision
    try:
        info = _request(name, lambda: HfApi().model_info(str(name), revision=model.revision, timeout=60))
        model.commit = str(info.sha)
        model.files = [sibling.rfilename for sibling in info.siblings or []]
        _download_small_files(model)
    except Exception as error:  # the hub's client raises a dozen kinds
        with suppress(OSError):
            model.commit = model.revision if is_commit else branch.read_text().strip()
            snapshot = _snapshot_of(model)
            model.files = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
            if model.files:
                if not constants.HF_HUB_OFFLINE:
                    log.warning(f"Can't get {name} from the hub ({reason(error)}), so its cached files are used.")
                return model
        raise _load_error(key, name, error) from None

    # The cache's note of the branch is what lets it serve offline. Only a download by branch would write it.
    with suppress(OSError):  # the cache may be read-only
        if not is_commit and (not branch.exists() or branch.read_text() != model.commit):
            branch.parent.mkdir(parents=True, exist_ok=True)
            branch.write_text(model.commit)
    return model


def model_folder(path: str, key: str = "model") -> str:
    """Returns a local path as it is, and for a hub model a folder with its small files. Errors name `key`."""
    if not is_hub_name(path):
        if isinstance(path, AtRevision):
            raise UserError(f"model.revision is for a model on the hub, and {path} is a local path. Leave it out.")
        return locate(path)
    model = resolve_model(path, key)
    try:
        _download_small_files(model)
    except Exception as error:
        raise _load_error(key, model, error) from None
    return str(_snapshot_of(model))


def model_file(path: str, name: str) -> str | None:
    """Returns a file of a local folder or a hub model, or None if there is no such file."""
    if not is_hub_name(path):
        file = os.path.join(locate(path), name)
        return file if os.path.isfile(file) else None
    model = resolve_model(path, "model")
    if name not in model.files:
        return None
    try:
        return _download(model, name)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Can't download {name} of {path}: {reason(error)}. Check the connection and the disk."
        ) from None


def list_model_files(path: str) -> list[str]:
    """Returns the names of the files in a local folder or a hub model, without downloading any."""
    if is_hub_name(path):
        return resolve_model(path, "model").files
    root = Path(locate(path))
    files = [*root.glob("*"), *root.glob("additional_chat_templates/*")]
    return [str(file.relative_to(root)) for file in files if file.is_file()]


def _download_small_files(model: HubModel) -> None:
    """These are configs, tokenizers, chat templates and code. Weights are downloaded only when they are needed."""
    for name in model.files:
        if is_settings_file(name) or is_tokenizer_file(name) or re.fullmatch(r"[^/]+\.(py|txt|model)", name):
            _download(model, name)


def _download(model: HubModel, name: str) -> str:
    """Of the ranks that share a cache, one asks the hub, and the others then find the file there."""
    cached = _snapshot_of(model) / name
    if cached.is_file():
        return str(cached)
    lock_path = Path(constants.HF_HUB_CACHE, ".locks", _cache_of(model).name, "isotrain.lock")
    lock = filelock.FileLock(lock_path, fallback_to_soft=False)  # a killed job would leave a soft lock behind
    with suppress(OSError):  # the cache is read-only, or its file system can't lock
        lock.acquire()
    try:
        return _request(model, lambda: hf_hub_download(str(model), name, revision=model.commit))
    finally:
        lock.release()


def _request(name: str, request: Callable[[], T]) -> T:
    with raising_rate_limits():
        return wait_out_rate_limit(name, request)


def _cache_of(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))


def _snapshot_of(model: HubModel) -> Path:
    return _cache_of(model) / "snapshots" / model.commit


def _load_error(key: str, name: str, error: Exception) -> UserError:
    if isinstance(error, UserError):
        return error
    problem = reason(error)
    if isinstance(error, GatedRepoError):
        problem = "it is gated, so accept its terms on the hub and run `hf auth login`"
    elif isinstance(error, RepositoryNotFoundError):
        problem = "there is no such folder, and the hub shows no such model"
    elif isinstance(error, RevisionNotFoundError):
        problem = "the hub shows no such branch, tag or commit"
    if revision_of(name) != "main":
        name = f"{name} at model.revision {revision_of(name)}"
    return UserError(f"{key}: can't load {name}: {problem}. Check the name, and your access to it.")


def is_tokenizer_file(name: str) -> bool:
    return bool(_TOKENIZER.fullmatch(name))


def is_settings_file(name: str) -> bool:
    """Says whether a file is the model's config, its generation config, a processor's or an adapter's."""
    return bool(_SETTINGS.fullmatch(name))


def is_licence(name: str) -> bool:
    stem, dot, suffix = name.partition(".")
    return bool(_LICENCE.fullmatch(name) or _LICENCE.fullmatch(stem.upper() + dot + suffix))


def files_that_may_leave(names: Collection[str], read: Callable[[str], bytes]) -> dict[str, bytes]:
    """Reads the settings, the tokenizer and the licences, with the code that a config names and all that it imports."""
    files = {
        name: read(name) for name in names if is_settings_file(name) or is_tokenizer_file(name) or is_licence(name)
    }
    waiting = [content for name, content in files.items() if name.endswith("config.json")]
    while waiting:
        for in_auto_map, imported in re.findall(rb'["-](\w+)\.[A-Z]\w*"|from \.(?: import )?(\w+)', waiting.pop()):
            name = (in_auto_map or imported).decode() + ".py"
            if name in names and name not in files:
                files[name] = read(name)
                waiting.append(files[name])
    return files
