"""Compares pairs of formulas for `MathAnswer`, a line of JSON at a time. It runs as a script, without torch."""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress

_MAX_BYTES = 4 * 2**30


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # nothing that a library prints may pass for a reply
    from math_verify import LatexExtractionConfig, parse, verify

    def read(formula: str) -> object:
        # Only the LaTeX grammar is used: Math-Verify's reader of plain expressions passes them to `eval`.
        boxed = f"$\\boxed{{{formula.strip().strip('$')}}}$"
        grammar = LatexExtractionConfig(boxed_match_priority=0)
        return parse(boxed, [grammar], extraction_mode="first_match", parsing_timeout=0)

    logging.disable()
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    verify(read("x + 1"), read("1 + x"), timeout_seconds=0)  # the first comparison takes longest
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # so the alarm ends this process, even inside compiled code
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        expected, given, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        are_equal = verify(read(expected), read(given), timeout_seconds=0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(are_equal, file=replies, flush=True)


if __name__ == "__main__":
    main()
