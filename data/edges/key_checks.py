"""Checks the keys of `data` whose effect depends on what the files turn out to be."""

import logging
import posixpath
from typing import TYPE_CHECKING

from isotrain.common.errors import Mistakes, UserError
from isotrain.common.secrets import redact
from isotrain.data.options.folders import names_split, usual_split
from isotrain.data.files.manifest import Manifest
from isotrain.data.files.textual import Passages

if TYPE_CHECKING:
    from isotrain.data.edges.corpus import Corpus

log = logging.getLogger(__name__)


def check_data_keys(corpus: "Corpus") -> None:
    """Refuses a key whose neglect would change what is learned, and warns of one that has nothing to apply to.

    A recipe is often run on other data than it was written for, so the latter is no mistake. Every rank agrees.
    """
    config = corpus.config
    eval_sets = list(corpus.eval_sets.values())
    has_chats = corpus.text_tokenizer.template is not None
    with Mistakes() as mistakes:
        is_for_training = usual_split(config.split) == "train"
        if not is_for_training and _has_nothing_to_choose(config.train_path, corpus.sources, config.split):
            mistakes.add(_no_splits("data.split", "data.train_path", config.split, "train"))
        if config.eval_split and _has_nothing_to_choose(config.eval_path, eval_sets, config.eval_split):
            if usual_split(config.eval_split):  # it says what the file is; `datasets` calls any single file train
                log.warning("data.eval_split does nothing here, since data.eval_path names only single files.")
            else:
                mistakes.add(_no_splits("data.eval_split", "data.eval_path", config.eval_split, "null"))
        has_own_labels = {"input_ids", "labels"} <= set(corpus.columns()) and config.data_type in ("auto", "tokenized")
        mistakes.require(
            config.train_on == "assistant" or has_chats or config.text_keys or not has_own_labels,
            f"data.train_on {config.train_on} can't apply to tokenised rows, whose labels say what is learned. "
            "Change the labels, or leave it out.",
        )

    containers = (container for manifest in [*corpus.sources, *eval_sets] for container in manifest.containers)
    if config.text_unit != "line" and not any(isinstance(container, Passages) for container in containers):
        log.warning("data.text_unit does nothing here, since the data has no .txt file of plain text.")
    if not has_chats:
        for name, is_set in [
            ("chat_template", config.chat_template),
            ("chat_template_kwargs", config.chat_template_kwargs),
            ("train_on", config.train_on == "last_turn"),
        ]:
            if is_set:
                log.warning(f"data.{name} does nothing here, since the data's first rows hold no chats.")


def _has_nothing_to_choose(entries: list[str], manifests: list[Manifest], split: str) -> bool:
    """Says whether each entry is one file, and none is of `split`. Beside a folder, a file is rightly read whole."""
    names = {container.file.name for manifest in manifests for container in manifest.containers}
    for entry in redact(entries):
        if posixpath.basename(entry) not in names or names_split(entry, split):
            return False
    return bool(entries)


def _no_splits(key: str, path_key: str, split: str, default: str) -> UserError:
    return UserError(
        f"{key} is {split}, but {path_key} names only single files, which have no splits and are read whole. "
        f"Name the folder that holds the splits, or set {key} to {default}."
    )
