"""The `math_answer` reward, which asks Math-Verify whether two formulas are equal."""

import functools
import json
import logging
import select
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

from isotrain.configs.errors import UserError, import_extra
from isotrain.training.rl.built_in import (
    Completion,
    answer_rows,
    answered_text,
    expected_formula,
    final_number,
    marked_answer,
    stated_number,
)

log = logging.getLogger(__name__)

SECONDS = 5.0  # for one comparison
_STARTING_SECONDS = 300.0
_WORKER = Path(__file__).with_name("math_worker.py")


class MathAnswer:
    """Scores 1 if the final answer equals the row's as mathematics, and 0 if not, or if that takes too long to tell.

    A formula such as 9^{9^{9^9}} would never end, so the comparing is left to a process that can be killed.
    """

    def __init__(self) -> None:
        import_extra("math_verify", "The math_answer reward", "math-verify")
        self._start()

    def __call__(self, completions: list[Completion], **columns: Any) -> list[float]:
        are_equal = functools.cache(self._are_equal)  # a group often gives one answer many times
        scores = []
        for completion, row in zip(completions, answer_rows(columns), strict=True):
            expected, text = expected_formula(row), answered_text(completion)
            marked = marked_answer(text)
            number = final_number(text)
            if number is not None and number == stated_number(expected):
                scores.append(1.0)
            elif marked:
                scores.append(float(are_equal(_final_part(expected), marked.text)))
            else:
                scores.append(0.0)
        return scores

    def _are_equal(self, expected: str, given: str) -> bool:
        assert self.worker.stdin
        self.worker.stdin.write(json.dumps([expected, given]) + "\n")
        self.worker.stdin.flush()
        reply = self._read_line(SECONDS)
        if not reply:
            log.warning(f"math_answer gave up on an answer, after at most {SECONDS:g} seconds, and scored it 0.")
            self.stop()
            self._start()
        return reply == "True"

    def _start(self) -> None:
        # With -P, the files beside the worker can't hide Python's own modules.
        command = [sys.executable, "-P", str(_WORKER)]
        self.worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        self.stop = weakref.finalize(self, _kill, self.worker)
        if self._read_line(_STARTING_SECONDS) != "ready":
            raise UserError("The math_answer reward failed to start Math-Verify: run `pip install -U math-verify`.")

    def _read_line(self, seconds: float) -> str:
        """Returns "" if the worker is late, or has died."""
        assert self.worker.stdout
        is_ready, _, _ = select.select([self.worker.stdout], [], [], seconds)
        return self.worker.stdout.readline().strip() if is_ready else ""


def _final_part(answer: str) -> str:
    marked = marked_answer(answer)
    return marked.text if marked else answer


def _kill(worker: "subprocess.Popen[str]") -> None:
    with worker:  # which closes its pipes, and waits for it
        worker.kill()
