"""Opens a recipe's data: its sources and evaluation sets, and the encoder that turns their rows into samples."""

import functools
import hashlib
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from isotrain.common.paths import locate
from isotrain.common.secrets import redact
from isotrain.common.seeds import derive_seed
from isotrain.configs.schema import Config
from isotrain.data.batch import Sample
from isotrain.data.edges import survey
from isotrain.data.edges.decisions import Decisions, SourceState
from isotrain.data.edges.ranks import OneRank, Ranks, share_of
from isotrain.data.encoder import Encoder
from isotrain.data.files.container import Record, Selection
from isotrain.data.files.manifest import Manifest, build_manifest
from isotrain.data.files.storage import File, checksums, stride_for
from isotrain.data.order import WINDOW_BYTES, choose_readers, most_merged_bytes
from isotrain.data.rows.formats import Document
from isotrain.data.rows.tokenizer import TextTokenizer, load_tokenizer

if TYPE_CHECKING:
    from isotrain.data.options.holdout import HoldOut

log = logging.getLogger(__name__)

TRAIN_FILES, EVAL_FILES = "files of data.train_path", "files of data.eval_path"  # the names of their fingerprints


class Corpus:
    """A corpus holds the training sources, the evaluation sets, and the tokenizer and encoder for their rows.

    Making one reads only footers, and the first rows of some files, to learn whether they need a chat template.
    """

    def __init__(
        self,
        config: Config,
        encoder: Callable[[TextTokenizer, int], Encoder],
        vocab_size: int = 0,
        ranks: Ranks | None = None,
        recall: Callable[["Corpus"], Decisions] = lambda corpus: Decisions(),
    ) -> None:
        """`vocab_size` is the model's, which may be larger than the tokenizer's.

        Given the job's `ranks`, all of which then make it at the same time, the files are examined once for them all.
        Once its sources are open, `recall` gives what an earlier launch has decided about them.
        """
        self._ranks = ranks = ranks or OneRank()
        self.config = config.data
        self.tokenizer = load_tokenizer(config.model)
        self.text_tokenizer = TextTokenizer(self.tokenizer, self.config)
        self.text_tokenizer.add_special_tokens(config.model.add_special_tokens)
        self.encoder = encoder(self.text_tokenizer, max(vocab_size, len(self.tokenizer)))
        self._transform = None
        if self.config.transform:
            from isotrain.data.options.transform import Transform

            with ranks.sync_errors():
                self._transform = Transform(self.config.transform)

        # With `data.weights` each entry of `train_path` is a source. Without, they make one source together.
        paths, lanes = self.config.train_path, config.train.global_batch_size
        groups = [[entry] for entry in paths] if self.config.weights else [paths]
        self.sources = [self._open("data.train_path", entries, self.config.split, lanes) for entries in groups]
        self.source_names = _short_names(paths, "source")  # in the metrics of a mix
        self.decisions = recall(self)
        self.encoder.zero_label = self.decisions.zero_label
        self._decide_order(lanes, config.train.seed)
        self.eval_sets = {
            name: self._open("data.eval_path", [entry], self.config.eval_split)
            for name, entry in zip(_short_names(self.config.eval_path, "eval"), self.config.eval_path, strict=True)
        }
        self._eval_files = set(_files_of(self.eval_sets.values()))
        self.encoder.eval_files = self._eval_files
        self._check_files()

        self.survey = ranks.on_main(lambda: survey.take(self))
        self.trains_on_documents = Document in self.survey.kinds
        self.trains_on_chats, self.stop_ids = survey.set_up_chats(self, ranks)  # training teaches it to end on those
        if unused := self.unused():
            log.info(f"In the data's first rows, {'; '.join(unused)}.")
        self.hold_out: HoldOut | None = None
        if self.config.eval_fraction:
            from isotrain.data.options import holdout

            self.hold_out = self.encoder.hold_out = holdout.HoldOut(self, ranks)
            self.eval_sets |= self.hold_out.eval_sets
        self.barren_sources: set[int] = set()  # those of a mix whose first rows give nothing to learn
        if len(self.sources) > 1:
            from isotrain.data.options.mix import find_barren_sources

            self.barren_sources = ranks.on_main(lambda: find_barren_sources(self))

    def encode(self, records: Sequence[Record], counts: Counter[str], for_training: bool = True) -> list[list[Sample]]:
        """Returns each record's samples: none if it is dropped or held out, and several if it is split."""
        return self.encoder.encode_rows(records, [counts] * len(records), for_training)

    def first_rows(self, manifest: Manifest) -> Iterator[Record]:
        """Yields the rows that start-up looks at."""
        return self._transform.first_kept(manifest) if self._transform else manifest.peek()

    def columns(self) -> list[str]:
        """Returns the column names in the first rows of every source and evaluation set."""
        return list(self.survey.columns)

    def unused(self) -> list[str]:
        """Returns phrases that name the columns and the message keys in those rows that training makes no use of."""
        return self.survey.describe_unused(self.encoder)

    def fingerprints(self) -> dict[str, str]:
        """Returns hashes of what decides the data, by which a resumed run notices a change. Every rank calls this."""
        trained = _files_of(self.sources)
        fingerprints = {
            TRAIN_FILES: " ".join(source.fingerprint for source in self.sources) + self._hash_content(trained),
            EVAL_FILES: self._hash_content(_files_of(self.eval_sets.values())),
        }
        if not all(file.is_local for file in trained):
            from isotrain.data.options.remote import fingerprint_remote

            fingerprints |= fingerprint_remote(trained)
        return fingerprints | self.text_tokenizer.fingerprints(self.trains_on_chats)

    def local_files(self) -> list[str]:
        return sorted(file.url for file in {*_files_of(self.sources), *self._eval_files} if file.is_local)

    def merged(self, source: Manifest, merged_bytes: int) -> Manifest:
        """Returns a source with its small row groups joined up to that size. Every rank calls this."""
        if source.merged_bytes == merged_bytes:
            return source
        return self._build_manifest(source.name, source.files, merged_bytes)

    def _open(self, key: str, entries: list[str], split: str | None, lanes: int = 1) -> Manifest:
        files: list[File] = []
        for entry in entries:
            files += self._ranks.on_main(functools.partial(_find_files, key, entry, self.config.subset, split))
        merged_bytes = most_merged_bytes(sum(file.size for file in files), lanes) if self.config.shuffle else 0
        return self._build_manifest(", ".join(redact(entries)), files, merged_bytes)

    def _build_manifest(self, name: str, files: Sequence[File], merged_bytes: int) -> Manifest:
        def select(names: Sequence[str]) -> Selection:
            main, side = self.encoder.select(names), self.encoder.side_columns(names)
            return Selection(main, [column for column in names if column in side and column not in main])

        manifest = build_manifest(name, files, self.config, select, self._ranks, merged_bytes)
        for container in manifest.containers:
            container.transform = self._transform
        return manifest

    def _decide_order(self, lanes: int, seed: int) -> None:
        """A source that the run has met keeps its order, wherever the recipe lists it."""
        earlier = self.decisions.sources
        states = []
        for number, source in enumerate(self.sources):
            state = next((state for state in earlier if state.fingerprint == source.fingerprint), None)
            if state:
                earlier.remove(state)
                self.sources[number] = self.merged(source, state.merged_bytes)
            elif self.config.shuffle:
                readers = self._ranks.on_main(functools.partial(choose_readers, source, lanes))
                own_seed = derive_seed(seed, "source", number)
                state = SourceState(source.fingerprint, own_seed, readers, source.merged_bytes, smooths=readers > 1)
            else:
                state = SourceState(source.fingerprint, seed=None)
            state.eval_fraction = self.config.eval_fraction
            states.append(state)
        self.decisions.sources = states + earlier

    def _check_files(self) -> None:
        config, trained = self.config, _files_of(self.sources)
        if config.split != "train" or config.eval_split:
            from isotrain.data.options.folders import check_splits

            check_splits(config, trained, _files_of(self.eval_sets.values()))
        if shared := next((file for file in trained if file in self._eval_files), None):
            log.warning(f"{shared} is both trained and evaluated on, so that evaluation is not held out.")
        if config.text_unit != "line" and not any(".txt" in f.name.lower() for f in [*trained, *self._eval_files]):
            log.warning("data.text_unit does nothing here, since the data has no .txt file.")
        for source in self.sources:
            largest = source.chunk(int(source.sizes.argmax()))
            if config.shuffle and largest.size > WINDOW_BYTES // 2:
                log.warning(
                    f"{largest.container.file} has {largest.size >> 20} MiB that can only be read in order, so its "
                    f"rows are shuffled only within windows of up to {WINDOW_BYTES >> 20} MiB."
                )

    def _hash_content(self, files: list[File]) -> str:
        """Returns a further part for the fingerprint of local files, which reads them, each rank a share."""
        if not all(file.is_local for file in files):
            return ""
        spans = [(file.url, 0, file.size) for file in share_of(files, self._ranks)]
        with self._ranks.sync_errors():
            own = checksums(spans, stride_for(sum(file.size for file in files)))
        return ":" + hashlib.sha256(repr(list(itertools.chain(*self._ranks.gather(own)))).encode()).hexdigest()


def _find_files(key: str, entry: str, subset: str | None, split: str | None) -> list[File]:
    path = locate(entry)
    if os.path.isfile(path) and not subset:
        return [File(path, os.path.getsize(path))]
    from isotrain.data.options.folders import find_files

    return find_files(key, entry, subset, split)


def _files_of(manifests: Iterable[Manifest]) -> list[File]:
    return [container.file for manifest in manifests for container in manifest.containers]


def _short_names(entries: list[str], default: str) -> list[str]:
    """Names evaluation sets or sources by the last part of their paths that has a name. Like ones are numbered."""
    stems = []
    for entry in entries:
        parts = re.sub(r"[^\w/.-]", "", redact(entry).partition("?")[0]).split("/")
        stems.append(next(filter(None, (part.partition(".")[0] for part in reversed(parts))), default))
    return [stem if stems.count(stem) == 1 else f"{stem}_{number}" for number, stem in enumerate(stems, 1)]
