"""What the pretend GPU was asked to do, and from where."""

import ast
import functools
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path

from dry.costs import Cost
from isotrain.training import loop

# The parts of a run.
MICRO_BATCH = "micro-batch"
STEP = "step"  # all else in the training loop: the update, evaluation, sampling and saving
OUTSIDE = "outside the loop"  # start-up and export

# The kinds of entry.
OPERATION = "operation"
COLLECTIVE = "collective"
HOST_WAIT = "host wait"
OFFLOAD = "offload copy"
PAGEABLE_UPLOAD = "pageable upload"
COMPILATION = "compilation"
GRAPH_CALL = "graph call"
NEXT_STEP = "next step"  # its name is how many collectives have run so far, on the device or the host

_PARTS_IN_COUNTING = {"run_micro_batch": MICRO_BATCH, "take_step": STEP}
_PRODUCT = str(Path(loop.__file__).parents[1])
_TESTS = str(Path(__file__).parents[1])


@dataclass
class Entry:
    kind: str
    name: str
    part: str
    site: str  # the innermost line of isotrain's own code, and of transformers' if it went on into that
    cost: Cost | None = None
    is_fsdps: bool = False  # for a collective

    def __str__(self):
        return f"{self.kind} in a {self.part} at {self.site}: {self.name}"


ENTRIES: list[Entry] = []


def note(kind, name, cost=None):
    """Add an entry for what is happening now."""
    is_fsdps = kind == COLLECTIVE and any("/distributed/fsdp/" in frame.f_code.co_filename for frame in frames())
    ENTRIES.append(Entry(kind, name, _current_part(), _current_site(), cost, is_fsdps))


def select(entries, kind, *parts):
    """The entries of one kind, in these parts of the run or in any."""
    return [entry for entry in entries if entry.kind == kind and (not parts or entry.part in parts)]


def frames():
    """The Python frames that led here, innermost first."""
    frame = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _current_part():
    for frame in frames():
        if frame.f_code is loop.run_loop.__code__:
            return MICRO_BATCH if frame.f_lineno in _micro_batch_lines() else STEP
        if frame.f_code.co_name in _PARTS_IN_COUNTING and frame.f_globals["__name__"] == "dry.counting":
            return _PARTS_IN_COUNTING[frame.f_code.co_name]
    return OUTSIDE


@functools.cache
def _micro_batch_lines():
    """The lines of the loop's innermost `for`, which holds the backward pass."""
    loops = [node for node in ast.walk(ast.parse(inspect.getsource(loop))) if isinstance(node, ast.For)]
    *_, innermost = [node for node in loops if ".backward()" in ast.unparse(node)]
    return range(innermost.lineno, innermost.end_lineno + 1)


def _current_site():
    within = ""
    for frame in frames():
        path = frame.f_code.co_filename
        if "/transformers/" in path and not within:
            within = f" in transformers/{path.rpartition('/transformers/')[2]}:{frame.f_lineno}"
        is_ours = path.startswith(_PRODUCT) and not path.startswith(_TESTS) and "site-packages" not in path
        if is_ours and frame.f_code.co_name != "upload":  # its caller says more
            return f"{path.removeprefix(_PRODUCT + '/')}:{frame.f_lineno}{within}"
    return "torch"
