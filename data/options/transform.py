"""`data.transform`: the user's function, which every row goes through as soon as it is decoded."""

import itertools
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from isotrain.common.errors import RowError, UserError, brief
from isotrain.common.options.named_code import describe, load_function
from isotrain.data.files.container import Dropped, Record, Row
from isotrain.data.files.manifest import Manifest, first_few

_SEARCHED_ROWS = 1 << 20  # in each of start-up's three searches for rows that are kept
_ROWS_OF_EACH_CHUNK = 1 << 12  # in the second


class Transform:
    """Its faults always stop the run, since `data.skip_bad_rows` would hide a mistake in the code."""

    def __init__(self, entry: str) -> None:
        self.entry = entry
        self.function = load_function("data.transform", entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transform, (self.entry,)  # another rank loads the function for itself

    def __call__(self, row: Row, record: Record) -> Row:
        columns = list(row)
        try:
            result = self.function(row)
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{record}: data.transform raised {describe(error)}. The row has the columns {brief(columns, 300)}."
            ) from None
        if result is None:
            raise Dropped("data.transform drops the row")
        if not isinstance(result, dict) or not all(isinstance(name, str) for name in result):
            raise UserError(
                f"{record}: data.transform returned {brief(result)}. It must return a dict of named columns, or None."
            )
        return result

    def first_kept(self, manifest: Manifest) -> Iterator[Record]:
        """Is `Manifest.peek` for the rows that the transform keeps, however few they are. None is an error."""
        for records in _searches(manifest):
            if found := next(records, None):
                return itertools.chain([found], records)
        first = next(manifest.records())
        try:
            with suppress(Dropped):
                first.decode()
        except RowError as error:  # all may be broken, and none have reached the function
            raise UserError(f"{first}: {error}.") from None
        raise UserError(f"data.transform keeps no row of {manifest.name}, of up to a million from all over it.")


def _searches(manifest: Manifest) -> Iterator[Iterator[Record]]:
    """Looks in the files that `peek` does, then in the first rows of any chunks, and then in whole chunks."""
    files = manifest.spread_files()
    yield itertools.chain(*(first_few(_kept(manifest.records(file), _SEARCHED_ROWS // len(files))) for file in files))
    chunks = random.Random(0).sample(range(len(manifest.sizes)), len(manifest.sizes))
    for rows_of_each in (_ROWS_OF_EACH_CHUNK, None):
        yield first_few(_kept(manifest.records(chunks, rows_of_each), _SEARCHED_ROWS))


def _kept(records: Iterator[Record], searched_rows: int) -> Iterator[Record]:
    for record in itertools.islice(records, searched_rows):
        with suppress(RowError):  # the stream reports a broken row
            record.decode()
            yield record
