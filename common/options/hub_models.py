"""Models on the hub. Each is fetched at one commit, which during a run is the one that its first rank chose.

transformers calls the hub's API several times to load by name, on every rank. It loads from a folder with no request.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import filelock
from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from isotrain.common.errors import UserError, reason
from isotrain.common.hub_models import is_hub_name, is_settings_file, is_tokenizer_file, pinned, revision_of
from isotrain.common.options.retries import raising_rate_limits, wait_out_rate_limit

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROBLEMS = {
    GatedRepoError: "it is gated, so accept its terms on the hub and run `hf auth login`",
    RepositoryNotFoundError: "there is no such folder, and the hub shows no such model",
    RevisionNotFoundError: "the hub shows no such branch, tag or commit",
}


class HubModel(str):
    """A model's name that knows its commit and its files. It can be passed wherever a name can."""

    revision: str
    commit: str
    files: list[str]

    @property
    def cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE, "--".join(["models", *self.split("/")]))

    @property
    def snapshot(self) -> Path:
        return self.cache / "snapshots" / self.commit

    def download_small_files(self, key: str) -> str:
        """Returns a folder with its configs, tokenizer, templates and code. Weights come when they are needed."""
        for name in self.files:
            if is_settings_file(name) or is_tokenizer_file(name) or re.fullmatch(r"[^/]+\.(py|txt|model)", name):
                self.download(name, key)
        return str(self.snapshot)

    def download(self, name: str, key: str = "model") -> str:
        """Returns a file's path. Of the ranks that share a cache, one asks the hub, and the others find it there."""
        if (self.snapshot / name).is_file():
            return str(self.snapshot / name)
        lock_path = Path(constants.HF_HUB_CACHE, ".locks", self.cache.name, "isotrain.lock")
        lock = filelock.FileLock(lock_path, fallback_to_soft=False)  # a killed job would leave a soft lock behind
        with suppress(OSError):  # the cache is read-only, or its file system can't lock
            lock.acquire()
        try:
            return self.request(key, lambda: hf_hub_download(str(self), name, revision=self.commit))
        finally:
            lock.release()

    def request(self, key: str, request: Callable[[], T]) -> T:
        try:
            with raising_rate_limits():
                return wait_out_rate_limit(self, request)
        except UserError:
            raise
        except Exception as error:  # the hub's client raises a dozen kinds
            problem = next((text for kind, text in _PROBLEMS.items() if isinstance(error, kind)), reason(error))
            revision = "" if self.revision == "main" else f" at model.revision {self.revision}"
            raise UserError(f"{key}: can't load {self}{revision}: {problem}.") from None


def resolve_models(entries: Iterable[tuple[str, str]]) -> list[HubModel]:
    """Resolves each hub name among the entries once. An entry is a config key and a path."""
    models = {}
    for key, path in entries:
        if is_hub_name(path) and (path, revision_of(path)) not in models:
            model = models[path, revision_of(path)] = resolve_model(path, key)
            log.info(f"{path} is at commit {model.commit}.")
    return list(models.values())


@contextmanager
def pinning(models: list[HubModel]) -> Iterator[None]:
    """Makes these models' names stand for their commits, with no further request, whoever loads by them."""
    pinned.update({(model, model.revision): model for model in models})
    try:
        yield
    finally:
        pinned.clear()


def resolve_model(name: str, key: str = "model") -> HubModel:
    """Finds the commit of a model's revision, and downloads its small files. Without the hub, a cached one serves."""
    name = name if isinstance(name, HubModel) else pinned.get((name, revision_of(name)), name)
    if isinstance(name, HubModel):
        return name
    model = HubModel(name)
    model.revision = revision_of(name)
    is_commit = re.fullmatch(r"[0-9a-f]{40}", model.revision)
    branch = model.cache / "refs" / model.revision
    try:
        info = model.request(key, lambda: HfApi().model_info(str(name), revision=model.revision, timeout=60))
        model.commit, model.files = str(info.sha), [sibling.rfilename for sibling in info.siblings or []]
        model.download_small_files(key)
    except UserError as error:
        with suppress(OSError):
            model.commit = model.revision if is_commit else branch.read_text().strip()
            model.files = [str(x.relative_to(model.snapshot)) for x in model.snapshot.rglob("*") if x.is_file()]
            if model.files:
                if not constants.HF_HUB_OFFLINE:
                    log.warning(f"{error} Its cached files are used.")
                return model
        raise

    # The cache's note of the branch is what lets it serve offline. Only a download by branch would write it.
    with suppress(OSError):  # the cache may be read-only
        if not is_commit and (not branch.exists() or branch.read_text() != model.commit):
            branch.parent.mkdir(parents=True, exist_ok=True)
            branch.write_text(model.commit)
    return model
