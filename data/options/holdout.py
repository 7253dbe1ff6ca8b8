"""Evaluation sets that are held in memory: `data.eval_fraction` of the training rows, and `data.eval_max_tokens`.

A row is held out by a hash of its text alone, so its side is the same for any layout, seed, order or file format.
"""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from isotrain.common.errors import RowError, UserError
from isotrain.data.batch import IGNORED
from isotrain.data.edges.corpus import Corpus
from isotrain.data.files.container import Chunk, Container, Record
from isotrain.data.files.manifest import Manifest, Ranks, share_of
from isotrain.data.order import RECORD_OVERHEAD, Reader, SourceOrder, SourceState, permutation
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
                corpus.eval_sets[name] = _part_of(source, held, "the held-out part", f"{fraction}")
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


def limit_tokens(corpus: Corpus, name: str) -> Manifest:
    """Returns random rows of an evaluation set that make `data.eval_max_tokens`, whatever the batch or the seed is."""
    whole, most = corpus.eval_sets[name], corpus.config.eval_max_tokens or 0
    chosen: list[Record] = []
    tokens, size, digest = 0, 0, hashlib.sha256()
    records = _shuffled(whole)
    while group := list(itertools.islice(records, min(len(chosen) + 1, 256))):
        for record, samples in zip(group, corpus.encode(group, Counter(), for_training=False), strict=True):
            if tokens >= most:
                log.info(f"Evaluation data, {name}: {tokens:,} tokens in {len(chosen):,} rows (data.eval_max_tokens).")
                return _part_of(whole, chosen, "a part", digest.hexdigest())
            chosen.append(record.container.detach(record))
            size += record.size + RECORD_OVERHEAD
            for sample in samples:
                tokens += len(sample)
                digest.update(sample.ids.tobytes() + sample.labels.tobytes())
        if size > MOST_HELD_BYTES:
            limit = f"{MOST_HELD_BYTES >> 20} MiB of {name}"
            raise UserError(f"data.eval_max_tokens takes over {limit}, which each rank would hold. Lower or unset it.")
    return whole


def _shuffled(manifest: Manifest) -> Iterator[Record]:
    """Yields the rows of one window after another, as training would with a fixed seed and one lane."""
    order = SourceOrder(manifest, SourceState(manifest.fingerprint, seed=0), lanes=1)
    reader, place = Reader(order, 0, manifest.size), order.starts[0]
    while place.epoch == 0:
        window = reader.read(place)
        yield from filter(None, (window.records[index] for index in permutation(len(window.records), 0)))
        place = window.next


def _part_of(whole: Manifest, records: list[Record], name: str, fingerprint: str) -> Manifest:
    return Manifest(
        f"{name} of {whole.name}",
        containers=[_Records(whole, records)],
        first_chunks=np.array([0, 1]),
        starts=np.array([0]),
        sizes=np.array([len(records)]),
        fingerprint=f"{fingerprint} of {whole.fingerprint}",
    )


class _Records(Container):
    """Holds records of other containers in memory, as one chunk with a stored byte for each."""

    def __init__(self, source: Manifest, records: list[Record]) -> None:
        super().__init__(source.containers[0].file)
        self.records = records

    def read(self, chunk: Chunk) -> Iterator[Record]:
        for number, record in enumerate(self.records):
            yield record._replace(offset=number)
