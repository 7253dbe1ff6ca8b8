"""`data.eval_fraction`: rows of the training files that are evaluated on, and never trained on.

A row's side follows from a hash of its text alone, so it is the same for any layout, seed, order or file format.
"""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from isotrain.common.errors import RowError, UserError
from isotrain.data.batch import IGNORED
from isotrain.data.edges.corpus import Corpus
from isotrain.data.files.container import Chunk, Container, Record
from isotrain.data.files.manifest import Manifest, Ranks, share_of
from isotrain.data.rows.formats import Chat, Document, Tokens

log = logging.getLogger(__name__)

# Start-up reads all of the data once, and every rank then holds the rows that it found. Both are in stored bytes.
MOST_SCANNED_BYTES = 32 << 30
MOST_HELD_BYTES = 128 << 20


class HoldOut:
    """Adds each source's held-out rows to the corpus's evaluation sets. The ranks share the reading."""

    def __init__(self, corpus: Corpus, ranks: Ranks) -> None:
        self.fraction = fraction = corpus.config.eval_fraction
        self.by_prompt = corpus.decisions.holds_out_prompts
        self.held_rows = self.rows = 0
        size = sum(source.size for source in corpus.sources)
        if size > MOST_SCANNED_BYTES or size * fraction > MOST_HELD_BYTES:
            raise UserError(
                f"data.eval_fraction {fraction:g} of {size >> 20:,} MiB is too much: start-up reads at most "
                f"{MOST_SCANNED_BYTES >> 30} GiB, and keeps at most {MOST_HELD_BYTES >> 20} MiB in every rank's "
                "memory. Lower it, or move a file or two to data.eval_path."
            )
        log.info("Reading the data once, for the rows to hold out.")
        for source, source_name in zip(corpus.sources, corpus.source_names, strict=False):
            held, rows = self._scan(corpus, source, ranks)
            self.held_rows += len(held)
            self.rows += rows
            if rows and len(held) == rows:
                raise UserError(f"data.eval_fraction {fraction:g} holds out every row of {source.name}.")
            name = "held_out" if len(corpus.sources) == 1 else f"held_out_{source_name}"
            while name in corpus.eval_sets:
                name += "_"
            if held:
                corpus.eval_sets[name] = Manifest(
                    f"the held-out part of {source.name}",
                    containers=[_Records(source, held)],
                    first_chunks=np.array([0, 1]),
                    starts=np.array([0]),
                    sizes=np.array([len(held)]),
                    fingerprint=f"{fraction} of {source.fingerprint}",
                )
            elif len(corpus.sources) > 1:
                log.warning(f"data.eval_fraction holds out none of the {rows:,} rows of {source_name}.")
        if not self.held_rows:
            raise UserError(f"data.eval_fraction {fraction:g} holds out none of the data's {self.rows:,} rows.")

    def __str__(self) -> str:
        return f"{self.held_rows:,} of {self.rows:,} rows held out"

    def holds(self, texts: Sequence[Document | Chat], extra: Any) -> bool:
        """Says on which side a parsed row lies. Checkpoints depend on the answer, so it must never change.

        Only the words count, and `by_prompt` only the prompt's, if the row has one. White space, a pair's order and a
        column such as an id make no difference.
        """
        words = sorted({_words(text, only_prompt=True) for text in texts}) if self.by_prompt else []
        if not any(words):
            words = sorted(_words(text, only_prompt=False) for text in texts)
        digest = hashlib.sha256("".join(words).encode())
        if isinstance(extra, Tokens):
            ids = extra.ids
            if self.by_prompt and (extra.labels[:2] == IGNORED).all():
                ids = ids[: np.argmax(np.append(extra.labels != IGNORED, True))]
            digest.update(ids.astype("<i8").tobytes())
        return int.from_bytes(digest.digest()[:8]) < self.fraction * 2**64

    def _scan(self, corpus: Corpus, source: Manifest, ranks: Ranks) -> tuple[list[Record], int]:
        """Returns the held-out records, and the number of all that are readable."""
        held = []
        rows = 0
        with ranks.sync_errors():
            for record in source.records(share_of(range(len(source.sizes)), ranks)):
                with suppress(RowError):  # training reports a broken row when it meets it
                    _, texts, extra = corpus.encoder.parse_record(record)
                    if self.holds(texts, extra):
                        held.append(record.container.detach(record))
                    rows += 1
        shares, row_counts = zip(*ranks.gather((held, rows)), strict=True)
        return list(itertools.chain(*shares)), sum(row_counts)


def _words(text: Document | Chat, only_prompt: bool) -> str:
    if isinstance(text, Document):
        parts = [text.prompt or "", "" if only_prompt else text.text]
    else:
        parts = [each["content"] for each in text.messages if not only_prompt or each["role"] in ("system", "user")]
    return " ".join(" ".join(parts).split())


class _Records(Container):
    """Holds records of other containers in memory, as one chunk with a stored byte for each."""

    def __init__(self, source: Manifest, records: list[Record]) -> None:
        super().__init__(source.containers[0].file)
        self.records = records

    def read(self, chunk: Chunk) -> Iterator[Record]:
        for number, record in enumerate(self.records):
            yield record._replace(offset=number)
