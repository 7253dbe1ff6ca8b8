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
from isotrain.data.edges.ranks import Ranks, share_of
from isotrain.data.files.container import Chunk, Container, Record
from isotrain.data.files.manifest import Manifest, read_chunk
from isotrain.data.rows.formats import Document, Tokens
from isotrain.data.rows.messages import Chat

log = logging.getLogger(__name__)

# Start-up reads all of the data once, and every rank then holds the rows that it found. Both are in stored bytes.
MOST_SCANNED_BYTES = 32 << 30
MOST_HELD_BYTES = 128 << 20


class HoldOut:
    """Finds each source's held-out rows. The ranks share the reading, and all get the result."""

    def __init__(self, corpus: Corpus, ranks: Ranks) -> None:
        self.fraction = fraction = corpus.config.eval_fraction
        self.by_prompt = corpus.decisions.holds_out_prompts
        self.eval_sets: dict[str, Manifest] = {}
        self.held_rows = self.rows = 0
        _check_size(sum(source.size for source in corpus.sources), fraction)
        log.info("Reading the data once, for the rows to hold out.")
        for source, source_name in zip(corpus.sources, corpus.source_names, strict=False):
            held, rows = self._scan(corpus, source, ranks)
            self.held_rows += len(held)
            self.rows += rows
            if rows and len(held) == rows:
                raise UserError(f"data.eval_fraction {fraction:g} holds out every row of {source.name}. Lower it.")
            name = "held_out" if len(corpus.sources) == 1 else f"held_out_{source_name}"
            while name in corpus.eval_sets | self.eval_sets:
                name += "_"
            if held:
                self.eval_sets[name] = self._manifest(source, held)
            elif len(corpus.sources) > 1:
                log.warning(f"data.eval_fraction holds out none of the {rows:,} rows of {source_name}.")
        if not self.held_rows:
            raise UserError(
                f"data.eval_fraction {fraction:g} holds out none of the data's {self.rows:,} readable rows. "
                "Raise it, or set it to 0 and name a file in data.eval_path."
            )

    def __str__(self) -> str:
        return f"{self.held_rows:,} of {self.rows:,} rows held out"

    def holds(self, texts: Sequence[Document | Chat], extra: Any) -> bool:
        return _is_held_out(texts, extra, self.fraction, self.by_prompt)

    def _scan(self, corpus: Corpus, source: Manifest, ranks: Ranks) -> tuple[list[Record], int]:
        """Returns the held-out records, and the number of all that are readable."""
        held = []
        rows = 0
        with ranks.sync_errors():
            for number in share_of(range(len(source.sizes)), ranks):
                for record in read_chunk(source.chunk(number)):
                    with suppress(RowError):  # training reports a broken row when it meets it
                        _, texts, extra = corpus.encoder.parse_record(record)
                        if self.holds(texts, extra):
                            held.append(record.container.detach(record))
                        rows += 1
        shares, row_counts = zip(*ranks.gather((held, rows)), strict=True)
        return list(itertools.chain(*shares)), sum(row_counts)

    def _manifest(self, source: Manifest, records: list[Record]) -> Manifest:
        return Manifest(
            f"the held-out part of {source.name}",
            containers=[_Records(source, records)],
            first_chunks=np.array([0, 1]),
            starts=np.array([0]),
            sizes=np.array([len(records)]),
            fingerprint=f"{self.fraction} of {source.fingerprint}",
        )


def _is_held_out(texts: Sequence[Document | Chat], extra: Any, fraction: float, by_prompt: bool) -> bool:
    """Says on which side a parsed row lies. Checkpoints depend on the answer, so it must never change.

    Only the words count, and `by_prompt` only the prompt's, if the row has one. White space, a pair's order and a
    column such as an id make no difference.
    """
    words = sorted({_words(text, only_prompt=True) for text in texts}) if by_prompt else []
    if not any(words):
        words = sorted(_words(text, only_prompt=False) for text in texts)
    digest = hashlib.sha256("".join(words).encode())
    if isinstance(extra, Tokens):
        ids = extra.ids
        if by_prompt and extra.labels is not None and (extra.labels[:2] == IGNORED).all():
            ids = ids[: np.argmax(np.append(extra.labels != IGNORED, True))]
        digest.update(ids.astype("<i8").tobytes())
    return int.from_bytes(digest.digest()[:8]) < fraction * 2**64


def _words(text: Document | Chat, only_prompt: bool) -> str:
    if isinstance(text, Document):
        parts = [text.prompt or "", "" if only_prompt else text.text]
    else:
        parts = [each["content"] for each in text.messages if not only_prompt or each["role"] in ("system", "user")]
    return " ".join(" ".join(parts).split())


def _check_size(size: int, fraction: float) -> None:
    if size > MOST_SCANNED_BYTES:
        raise UserError(
            f"data.eval_fraction reads all of the data at start-up, and takes at most {MOST_SCANNED_BYTES >> 30} GiB. "
            f"This is {size >> 30:,} GiB: move a file or two from data.train_path to data.eval_path instead."
        )
    if size * fraction > MOST_HELD_BYTES:
        raise UserError(
            f"data.eval_fraction {fraction:g} would hold about {int(size * fraction) >> 20:,} MiB in every rank's "
            f"memory, and the limit is {MOST_HELD_BYTES >> 20}. Try {MOST_HELD_BYTES / size / 2:.1g}."
        )


class _Records(Container):
    """Holds records of other containers in memory, as one chunk with a stored byte for each."""

    def __init__(self, source: Manifest, records: list[Record]) -> None:
        super().__init__(source.containers[0].file)
        self.records = records

    def read(self, chunk: Chunk) -> Iterator[Record]:
        for number, record in enumerate(self.records):
            yield record._replace(offset=number)
