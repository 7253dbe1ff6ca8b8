"""Compares pairs of formulas for `MathAnswer`, a line of JSON at a time. It runs as a script, without torch."""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress

_MAX_BYTES = 4 * 2**30
_MAX_SECONDS = 60  # so that it ends by itself if training is killed in the middle of a comparison


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # nothing that a library prints may pass for a reply
    from math_verify import LatexExtractionConfig, parse, verify

    def read(formula: str) -> list[object]:
        # Only the LaTeX grammar is used: Math-Verify's reader of plain expressions passes them to `eval`.
        boxed = f"$\\boxed{{{formula.strip().strip('$')}}}$"
        grammar = LatexExtractionConfig(boxed_match_priority=0)
        forms: list[object] = parse(boxed, [grammar], extraction_mode="first_match", parsing_timeout=0)
        return forms

    logging.disable()
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    verify(read("x + 1"), read("1 + x"), timeout_seconds=0)  # the first comparison takes longest
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        expected, given = json.loads(line)
        signal.alarm(_MAX_SECONDS)
        print(verify(read(expected), read(given), timeout_seconds=0), file=replies, flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main()
