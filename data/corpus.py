"""A recipe's data, opened and checked: its sources, and the encoder that turns their rows into samples."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from isotrain.configs.errors import RowError, UserError
from isotrain.configs.schema import Config
from isotrain.data.batch import IGNORED, Sample
from isotrain.data.files.container import Record, check_value
from isotrain.data.files.discovery import find_files
from isotrain.data.files.manifest import Manifest, build_manifest
from isotrain.data.reader import WINDOW_BYTES
from isotrain.data.rows.encoder import Encoder
from isotrain.data.rows.formats import Document, Tokens
from isotrain.data.rows.messages import Chat
from isotrain.data.rows.tokenizer import TextTokenizer, load_tokenizer

log = logging.getLogger(__name__)


class Corpus:
    def __init__(self, config: Config, encoder: Callable[[TextTokenizer, int], Encoder], vocab_size: int = 0) -> None:
        """`vocab_size` is the model's, which may be larger than the tokenizer's."""
        self.config = data = config.data
        self.tokenizer = load_tokenizer(config.model)
        self.text_tokenizer = TextTokenizer(self.tokenizer, data)
        self.encoder = encoder(self.text_tokenizer, max(vocab_size, len(self.tokenizer)))

        entries = {entry: find_files("data.train_path", entry, data.subset, data.split) for entry in data.train_path}
        groups = [[entry] for entry in data.train_path] if data.weights else [data.train_path]
        self.sources = [
            build_manifest(
                ", ".join(group), [file for entry in group for file in entries[entry]], data, self.encoder.select
            )
            for group in groups
        ]
        self.eval_sets = {
            name: build_manifest(
                entry, find_files("data.eval_path", entry, data.subset, data.eval_split), data, self.encoder.select
            )
            for name, entry in zip(_short_names(data.eval_path), data.eval_path, strict=True)
        }

        peeked = [self._peek(source) for source in self.sources]
        kinds = {type(x) for rows in peeked for x in rows}
        endings = [token for rows in peeked for token in self._tokenized_ending(rows)]
        # Tokenised rows that end on a token of their own were chats, so the export needs the recipe's template.
        self.trains_on_chats = Chat in kinds or bool(
            data.chat_template and set(endings) - {self.tokenizer.eos_token_id}
        )
        if self.trains_on_chats or any(isinstance(x, Chat) for y in self.eval_sets.values() for x in self._peek(y)):
            self.text_tokenizer.enable_chats()
        self.adds_tokens = bool(
            self.trains_on_chats and self.text_tokenizer.template and self.text_tokenizer.template.added_tokens
        )
        # The tokens that training teaches the model to end on.
        self.stop_ids: list[int] = endings + ([self.text_tokenizer.eos] if Document in kinds else [])
        if self.text_tokenizer.template and Chat in kinds:
            self.stop_ids += self.tokenizer.convert_tokens_to_ids(self.text_tokenizer.template.stops)
        self._warn_about_files()

    @property
    def codec(self) -> TextTokenizer:  # the released name
        return self.text_tokenizer

    def _warn_about_files(self) -> None:
        trained = {unit.container.file.url for source in self.sources for unit in source.units}
        for manifest in self.eval_sets.values():
            if both := [unit.container.file for unit in manifest.units if unit.container.file.url in trained]:
                log.warning(f"{both[0]} is both trained and evaluated on, so that evaluation is not held out.")
        largest = max((unit for source in self.sources for unit in source.units), key=lambda unit: unit.size)
        if self.config.shuffle and largest.size > WINDOW_BYTES // 2:
            log.warning(
                f"{largest.container.file} has {largest.size >> 20} MiB that can only be read in order. Its rows are "
                f"shuffled within windows of up to {WINDOW_BYTES >> 20} MiB, and resuming skips through it. "
                "Parquet with small row groups, or uncompressed JSON Lines, has neither limit."
            )

    def _peek(self, source: Manifest) -> list[Document | Chat | Tokens]:
        """What the first rows hold. Broken rows are reported when the stream reaches them."""
        found: list[Document | Chat | Tokens] = []
        for record in source.peek():
            with suppress(RowError):
                texts, extra = self._parse(record)
                found += [extra] if isinstance(extra, Tokens) else texts
        return found

    def _tokenized_ending(self, rows: list[Document | Chat | Tokens]) -> list[int]:
        """The special token that most tokenised rows end their targets on, if there is one."""
        targets = [x.ids if x.labels is None else x.labels[x.labels != IGNORED] for x in rows if isinstance(x, Tokens)]
        special = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        counts = Counter(int(x[-1]) for x in targets if len(x))
        return [token for token, count in counts.items() if token in special and 2 * count > len(targets)]

    def columns(self) -> list[str]:
        """Those of the first rows of every source."""
        names: dict[str, Any] = {}
        for record in itertools.chain.from_iterable(x.peek() for x in [*self.sources, *self.eval_sets.values()]):
            with suppress(RowError):
                names |= record.decode()
        return list(names)

    def _parse(self, record: Record) -> tuple[list[Document | Chat], Any]:
        row = record.decode()
        check_value(row)
        return self.encoder.parse(row)

    def encode(self, records: Sequence[Record], counts: Counter[str]) -> list[list[Sample]]:
        """Each record's samples: none if it is dropped, and several if it is split."""
        prepared: list[Any] = []
        for record in records:
            try:
                texts, extra = self._parse(record)
                prepared.append(([self.encoder.mark(text, counts) for text in texts], extra))
            except RowError as error:
                if not self.config.skip_bad_rows:
                    raise UserError(f"{record}: {error}. To skip such rows, set data.skip_bad_rows.") from None
                counts["broken"] += 1
                prepared.append(None)
        encoded = iter(self.text_tokenizer.tokenize([marked for item in prepared if item for marked in item[0]]))
        return [
            self.encoder.finish([next(encoded) for _ in item[0]], item[1], counts) if item else [] for item in prepared
        ]

    def fingerprints(self) -> dict[str, str]:
        files = " ".join(source.fingerprint for source in self.sources)
        return {"files of data.train_path": files} | self.text_tokenizer.fingerprints(self.trains_on_chats)


def _short_names(entries: list[str]) -> list[str]:
    """Each entry's last part without extensions, numbered where two are alike."""
    names = [re.sub(r"[^\w/.-]", "", entry.partition("?")[0]).split("/") for entry in entries]
    stems = [next((part.split(".")[0] for part in reversed(parts) if part.split(".")[0]), "eval") for parts in names]
    return [stem if stems.count(stem) == 1 else f"{stem}_{number}" for number, stem in enumerate(stems, 1)]
