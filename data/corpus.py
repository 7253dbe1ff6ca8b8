"""Opens and checks a recipe's data: its sources, and the encoder that turns their rows into samples."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from isotrain.configs.errors import RowError, UserError
from isotrain.configs.schema import Config
from isotrain.data.batch import Sample
from isotrain.data.files.container import Chunk, Record, check_value
from isotrain.data.files.discovery import find_files
from isotrain.data.files.manifest import Manifest, build_manifest
from isotrain.data.files.storage import File
from isotrain.data.reader import WINDOW_BYTES
from isotrain.data.rows.encoder import Encoder
from isotrain.data.rows.formats import Document, Tokens
from isotrain.data.rows.messages import Chat
from isotrain.data.rows.template import RenderedText
from isotrain.data.rows.tokenizer import TextTokenizer, load_tokenizer

log = logging.getLogger(__name__)

_Example = Document | Chat | Tokens


class _RenderedRow(NamedTuple):
    """A row that is ready to be tokenised."""

    texts: list[RenderedText]
    extra: Any  # what `Encoder.parse` passes on to `Encoder.finish`


class Corpus:
    """A corpus holds the training sources, the evaluation sets, and the tokenizer and encoder for their rows.

    Making one reads only the first rows of some files, to learn whether they need a chat template.
    """

    def __init__(
        self, config: Config, encoder: Callable[[TextTokenizer, int], Encoder], vocab_size: int = 0, ranks: Any = None
    ) -> None:
        """`vocab_size` is the model's, which may be larger than the tokenizer's."""
        self.config = config.data
        self.tokenizer = load_tokenizer(config.model)
        self.text_tokenizer = TextTokenizer(self.tokenizer, self.config)
        self.encoder = encoder(self.text_tokenizer, max(vocab_size, len(self.tokenizer)))
        self.sources = self._open_sources()
        self.eval_sets = self._open_eval_sets()

        kinds: set[type] = set()
        endings: list[int] = []
        for source in self.sources:
            examples = self._first_examples(source)
            kinds.update(map(type, examples))
            endings += self._tokenized_ending(examples)

        # Tokenised rows that end on a token other than EOS were chats, so the export needs the recipe's template.
        has_turn_endings = any(token != self.tokenizer.eos_token_id for token in endings)
        self.trains_on_chats = Chat in kinds or (bool(self.config.chat_template) and has_turn_endings)
        if self.trains_on_chats or self._evaluates_on_chats():
            self.text_tokenizer.enable_chats()
        template = self.text_tokenizer.template
        self.adds_tokens = bool(self.trains_on_chats and template and template.added_tokens)

        # These are the tokens that training teaches the model to end on.
        self.stop_ids: list[int] = endings
        if Document in kinds:
            self.stop_ids.append(self.text_tokenizer.eos)
        if template and Chat in kinds:
            self.stop_ids += self.tokenizer.convert_tokens_to_ids(template.stops)
        self._warn_about_files()

    @property
    def codec(self) -> TextTokenizer:  # the released name
        return self.text_tokenizer

    def encode(self, records: Sequence[Record], counts: Counter[str]) -> list[list[Sample]]:
        """Returns each record's samples: none if it is dropped, and several if it is split."""
        rows = [self._render(record, counts) for record in records]

        texts: list[RenderedText] = []
        for row in rows:
            if row is not None:
                texts += row.texts
        tokenized = iter(self.text_tokenizer.tokenize(texts))  # in one call, which the tokenizer runs in parallel

        samples: list[list[Sample]] = []
        for row in rows:
            if row is None:
                samples.append([])
            else:
                encoded = list(itertools.islice(tokenized, len(row.texts)))
                samples.append(self.encoder.finish(encoded, row.extra, counts))
        return samples

    def columns(self) -> list[str]:
        """Returns the column names in the first rows of every source and evaluation set."""
        columns: dict[str, Any] = {}
        for manifest in [*self.sources, *self.eval_sets.values()]:
            for record in manifest.peek():
                with suppress(RowError):
                    columns |= record.decode()
        return list(columns)

    def fingerprints(self) -> dict[str, str]:
        """Returns hashes of what decides the training data, by which a resumed run notices a change."""
        files = " ".join(source.fingerprint for source in self.sources)
        return {"files of data.train_path": files} | self.text_tokenizer.fingerprints(self.trains_on_chats)

    def _open_sources(self) -> list[Manifest]:
        """With `data.weights` each entry of `train_path` is a source. Without, they make one source together."""
        config = self.config
        files_by_entry: dict[str, list[File]] = {}
        for entry in config.train_path:
            files_by_entry[entry] = find_files("data.train_path", entry, config.subset, config.split)

        groups = [config.train_path]
        if config.weights:
            groups = [[entry] for entry in config.train_path]
        sources = []
        for entries in groups:
            files: list[File] = []
            for entry in entries:
                files += files_by_entry[entry]
            sources.append(build_manifest(", ".join(entries), files, config, self.encoder.select))
        return sources

    def _open_eval_sets(self) -> dict[str, Manifest]:
        config = self.config
        eval_sets = {}
        for name, entry in zip(_short_names(config.eval_path), config.eval_path, strict=True):
            files = find_files("data.eval_path", entry, config.subset, config.eval_split)
            eval_sets[name] = build_manifest(entry, files, config, self.encoder.select)
        return eval_sets

    def _first_examples(self, manifest: Manifest) -> list[_Example]:
        """Returns what the first rows hold. Broken rows are reported later, when the stream reaches them."""
        examples: list[_Example] = []
        for record in manifest.peek():
            with suppress(RowError):
                texts, extra = self._parse(record)
                if isinstance(extra, Tokens):
                    examples.append(extra)
                else:
                    examples += texts
        return examples

    def _evaluates_on_chats(self) -> bool:
        return any(Chat in map(type, self._first_examples(manifest)) for manifest in self.eval_sets.values())

    def _tokenized_ending(self, examples: list[_Example]) -> list[int]:
        """Returns the special token that most tokenised rows end their targets on, as a list of one or none."""
        tokenized = [example for example in examples if isinstance(example, Tokens)]
        last_targets: Counter[int] = Counter()
        for example in tokenized:
            last_targets.update(example.targets[-1:].tolist())

        added_tokens = self.tokenizer.added_tokens_decoder
        for token, count in last_targets.items():
            if 2 * count > len(tokenized) and token in added_tokens and added_tokens[token].special:
                return [token]
        return []

    def _training_chunks(self) -> Iterator[Chunk]:
        for source in self.sources:
            yield from source.chunks

    def _warn_about_files(self) -> None:
        trained_urls = {chunk.container.file.url for chunk in self._training_chunks()}
        for manifest in self.eval_sets.values():
            for chunk in manifest.chunks:
                file = chunk.container.file
                if file.url in trained_urls:
                    log.warning(f"{file} is both trained and evaluated on, so that evaluation is not held out.")
                    break

        largest = max(self._training_chunks(), key=lambda chunk: chunk.size)
        if self.config.shuffle and largest.size > WINDOW_BYTES // 2:
            log.warning(
                f"{largest.container.file} has {largest.size >> 20} MiB that can only be read in order. Its rows are "
                f"shuffled within windows of up to {WINDOW_BYTES >> 20} MiB, and resuming skips through it. "
                "Parquet with small row groups, or uncompressed JSON Lines, has neither limit."
            )

    def _parse(self, record: Record) -> tuple[list[Document | Chat], Any]:
        row = record.decode()
        check_value(row)
        return self.encoder.parse(row)

    def _render(self, record: Record, counts: Counter[str]) -> _RenderedRow | None:
        """Returns None for a broken row that the recipe allows to be skipped."""
        try:
            texts, extra = self._parse(record)
            return _RenderedRow([self.encoder.mark(text, counts) for text in texts], extra)
        except RowError as error:
            if not self.config.skip_bad_rows:
                raise UserError(f"{record}: {error}. To skip such rows, set data.skip_bad_rows.") from None
            counts["broken"] += 1
            return None


def _short_names(entries: list[str]) -> list[str]:
    """Returns a name for each evaluation set in the metrics. Names that would be alike are numbered."""
    stems = [_stem(entry) for entry in entries]
    names = []
    for number, stem in enumerate(stems, 1):
        if stems.count(stem) == 1:
            names.append(stem)
        else:
            names.append(f"{stem}_{number}")
    return names


def _stem(entry: str) -> str:
    """Returns the last part of a path or URL that has a name, without wildcards and extensions."""
    without_query = entry.partition("?")[0]
    parts = re.sub(r"[^\w/.-]", "", without_query).split("/")
    for part in reversed(parts):
        stem = part.partition(".")[0]
        if stem:
            return stem
    return "eval"
