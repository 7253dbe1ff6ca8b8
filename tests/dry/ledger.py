"""What the pretend GPU was asked to do, and from where."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch.profiler import record_function

from dry.costs import Cost
from isotrain import training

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
SLOW_KERNEL = "slow kernel"
COMPILATION = "compilation"
GRAPH_CALL = "graph call"
NEXT_STEP = "next step"  # its name is how many collectives have run so far, on the device or the host

_parts = [OUTSIDE]  # those that the run is in, innermost last
_PRODUCT = str(Path(training.__file__).parents[1])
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
    ENTRIES.append(Entry(kind, name, _parts[-1], _current_site(), cost, is_fsdps))


def select(entries, kind, *parts):
    """The entries of one kind, in these parts of the run or in any."""
    return [entry for entry in entries if entry.kind == kind and (not parts or entry.part in parts)]


def frames():
    """The Python frames that led here, innermost first."""
    frame = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


@contextmanager
def within(part):
    """Marks what happens in the block as of this part of the run."""
    _parts.append(part)
    try:
        yield
    finally:
        _parts.pop()


def follow_profile_marks():
    """Takes what the loop calls a micro-batch in a profile for one."""
    enter, leave = record_function.__enter__, record_function.__exit__

    def entering(mark):
        if mark.name == MICRO_BATCH:
            _parts.append(MICRO_BATCH)
        return enter(mark)

    def leaving(mark, *error):
        if mark.name == MICRO_BATCH:
            _parts.pop()
        return leave(mark, *error)

    record_function.__enter__, record_function.__exit__ = entering, leaving


def _current_site():
    inner = ""
    for frame in frames():
        path = frame.f_code.co_filename
        if "/transformers/" in path and not inner:
            inner = f" in transformers/{path.rpartition('/transformers/')[2]}:{frame.f_lineno}"
        is_ours = path.startswith(_PRODUCT) and not path.startswith(_TESTS) and "site-packages" not in path
        if is_ours and frame.f_code.co_name != "upload":  # its caller says more
            return f"{path.removeprefix(_PRODUCT + '/')}:{frame.f_lineno}{inner}"
    return "torch"
