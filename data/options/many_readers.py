"""Spreads a source over many readers, as a large batch needs, and so do files that can only be read from the top."""

import itertools
import math
from collections.abc import Iterable, Iterator

from isotrain.data import order
from isotrain.data.files.container import Container, Record
from isotrain.data.files.manifest import Manifest
from isotrain.data.order import MAX_READERS, RECORD_OVERHEAD, permutation, share_out

_MIN_FILES_AT_ONCE = 64  # a small batch has several readers for each lane, so that it still mixes this many files
_MAX_READERS_PER_LANE = 8
_COST_OF_HALVING = 0.05  # half the readers is as bad as this share of the data coming too early or too late
_SAMPLED_FILES = 4
_SAMPLED_BYTES = 256 << 10  # stored bytes of each
_CHUNK_OVER_FOOTER = 16  # reading a chunk may take reading its footer again, which should add little
_MAX_SMOOTHED_BYTES = 4 << 20


def merge_chunks(container: Container, sizes: dict[int, int], chunk_bytes: int, most_bytes: int) -> dict[int, int]:
    """Joins each chunk with the following ones until it is worth reading, or has `most_bytes`."""
    least_bytes = min(max(chunk_bytes, _CHUNK_OVER_FOOTER * container.footer_bytes), most_bytes)
    merged: dict[int, int] = {}
    last_start = 0
    for start, size in sizes.items():
        if merged and merged[last_start] < least_bytes:
            merged[last_start] += size
        else:
            merged[start] = size
            last_start = start
    return merged


def may_fit_window(manifest: Manifest) -> bool:
    """Scales up from the beginning of the sampled file that expands least, so it errs towards yes."""
    expansions = []
    for chunks in manifest.spread_files(_SAMPLED_FILES):
        content, stored = 0, int(manifest.sizes[chunks[0]])
        for record in manifest.records(chunks[:1]):
            if record.offset > _SAMPLED_BYTES or (record.offset and content > order.WINDOW_BYTES):
                stored = record.offset
                break
            content += record.size + RECORD_OVERHEAD
        if content:
            expansions.append(content / stored)
    return min(expansions, default=1) * manifest.size < 1.1 * order.WINDOW_BYTES


def count_even_readers(manifest: Manifest, lanes: int) -> int:
    """Returns as many readers as can have about equal shares of the bytes.

    All readers go at one pace, so one with a small share would repeat its rows before others had seen theirs.
    """
    wanted = max(lanes, min(_MIN_FILES_AT_ONCE, _MAX_READERS_PER_LANE * lanes))
    most = min(wanted, MAX_READERS, len(manifest.sizes), 3 * manifest.size // (2 * int(manifest.sizes.max())))
    sizes = manifest.sizes[permutation(len(manifest.sizes), 0, "trial")]
    best_count, best_cost = 1, _COST_OF_HALVING * math.log2(most)
    count = most
    while _COST_OF_HALVING * math.log2(most / count) < best_cost:
        _, loads = share_out(sizes, count)
        misplaced = sum(abs(load * count - manifest.size) for load in loads) / (2 * count * manifest.size)
        cost = misplaced + _COST_OF_HALVING * math.log2(most / count)
        if cost < best_cost:
            best_count, best_cost = count, cost
        count -= max(1, count // 64)
    return best_count


def smooth_offsets(records: Iterable[Record]) -> Iterator[Record]:
    """Spreads rows over the stored bytes that they came from.

    A text file is read in blocks, and its rows only know where their block ended. With many readers a window is no
    larger than a block, so the epoch progress, and with it the schedule, would run far ahead of the data.
    """
    start = 0
    for stop, block in itertools.groupby(records, key=lambda record: record.offset):
        held = []
        size = 0
        for record in block:
            held.append(record)
            size += record.size + RECORD_OVERHEAD
            if size > _MAX_SMOOTHED_BYTES:
                break
        for index, record in enumerate(held):
            yield record._replace(offset=start + (stop - start) * index // len(held))
        yield from block  # noqa: B031  # the rest of a block that was too large to hold
        start = stop
