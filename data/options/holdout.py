"""`data.eval_fraction`: rows of the training files that are evaluated on, and never trained on.

A row's side follows from a hash of its text alone, so it is the same for any layout, seed, order or file format.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from isotrain.common.errors import RowError, UserError
from isotrain.data.batch import IGNORED
from isotrain.data.edges.ranks import Ranks
from isotrain.data.files.container import Chunk, Container, Record
from isotrain.data.files.manifest import Manifest, read_chunk
from isotrain.data.rows.formats import Document, Tokens
from isotrain.data.rows.messages import Chat

# Start-up reads all of the data once, and every rank then holds the rows that it found. Both are in stored bytes.
MOST_SCANNED_BYTES = 32 << 30
MOST_HELD_BYTES = 128 << 20


class HoldOut(NamedTuple):
    """The held-out rows of one source."""

    manifest: Manifest
    rows: int
    source_rows: int


def is_held_out(texts: Sequence[Document | Chat], extra: Any, fraction: float, by_prompt: bool) -> bool:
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


def hold_out(
    sources: list[Manifest], fraction: float, belongs: Callable[[Record], bool], ranks: Ranks
) -> list[HoldOut]:
    """Finds the records of each source that `belongs` picks. The ranks share the reading, and all get the result."""
    _check_size(sum(source.size for source in sources), fraction)
    hold_outs = [_scan(source, fraction, belongs, ranks) for source in sources]
    for source, found in zip(sources, hold_outs, strict=True):
        if found.source_rows and found.rows == found.source_rows:
            raise UserError(f"data.eval_fraction {fraction:g} holds out every row of {source.name}. Lower it.")
    rows = sum(found.source_rows for found in hold_outs)
    if not any(found.rows for found in hold_outs):
        raise UserError(
            f"data.eval_fraction {fraction:g} holds out none of the data's {rows:,} readable rows. "
            "Raise it, or set it to 0 and name a file in data.eval_path."
        )
    return hold_outs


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


def _scan(source: Manifest, fraction: float, belongs: Callable[[Record], bool], ranks: Ranks) -> HoldOut:
    chunks = len(source.sizes)
    found = []
    readable_rows = 0
    with ranks.sync_errors():
        for number in range(chunks * ranks.rank // ranks.size, chunks * (ranks.rank + 1) // ranks.size):
            for record in read_chunk(source.chunk(number)):
                with suppress(RowError):  # training reports a broken row when it meets it
                    if belongs(record):
                        found.append(record.container.detach(record))
                    readable_rows += 1
    shares, row_counts = zip(*ranks.gather((found, readable_rows)), strict=True)
    records = list(itertools.chain(*shares))

    manifest = Manifest(
        f"the held-out part of {source.name}",
        containers=[_Records(source, records)],
        first_chunks=np.array([0, 1]),
        starts=np.array([0]),
        sizes=np.array([len(records)]),
        fingerprint=f"{fraction} of {source.fingerprint}",
    )
    return HoldOut(manifest, len(records), sum(row_counts))


class _Records(Container):
    """Holds records of other containers in memory, as one chunk with a stored byte for each."""

    def __init__(self, source: Manifest, records: list[Record]) -> None:
        super().__init__(source.containers[0].file)
        self.records = records

    def read(self, chunk: Chunk) -> Iterator[Record]:
        for number, record in enumerate(self.records):
            yield record._replace(offset=number)
