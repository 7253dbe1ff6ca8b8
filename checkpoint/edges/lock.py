"""The lock that keeps a second job out of a run's folder, and that a job on a dead node can't hold on to.

The kernel drops an flock however its process ends, but a shared file system may keep one long after its node has died.
So the holder keeps writing a count into the file, and a lock whose count stands still is replaced. No clocks of
different machines are compared.
"""

import errno
import fcntl
import itertools
import logging
import os
import socket
import threading
import time
import weakref
from contextlib import suppress
from io import FileIO
from pathlib import Path

from isotrain.common.errors import UserError, reason

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
STALE_SECONDS = 45.0  # longer than a busy file system usually keeps a live job from writing


class FolderLock:
    """Is the file `.lock` in `folder`. Failing to write there raises an `OSError`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder.absolute() / ".lock"
        self._file: FileIO | None = None
        self._released = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def acquire(self, wait_seconds: float) -> None:
        """Takes the lock. It waits `wait_seconds` for a live job to end, and `STALE_SECONDS` for a silent one."""
        began = time.monotonic()
        first_beat = self._read()
        has_told = False
        while not self._try_lock():
            waited = time.monotonic() - began
            if waited >= wait_seconds:
                beat = self._read()
                if not beat or beat != first_beat:  # earlier releases write no count
                    raise self._refusal(beat)
                if waited >= STALE_SECONDS:
                    log.warning(f"Taking {self.folder} over from a job that has gone silent{_holder(beat)}.")
                    self.path.unlink(missing_ok=True)
                elif not has_told:
                    log.info(
                        f"{self.folder} is locked{_holder(beat)}. Waiting {STALE_SECONDS:.0f} s for a sign of life."
                    )
                    has_told = True
            time.sleep(0.05)

        assert self._file
        _write_beat(self._file, 0)
        # A weak reference lets the lock go with its run, for a script that doesn't close that.
        arguments = (weakref.ref(self._file), self._released)
        self._heartbeat = threading.Thread(target=_keep_beating, args=arguments, name="lock", daemon=True)
        self._heartbeat.start()

    def _refusal(self, beat: bytes) -> UserError:
        return UserError(
            f"Another job is running in {self.folder}{_holder(beat)}. "
            "Wait for it, or choose another train.checkpoint.output_dir."
        )

    def _read(self) -> bytes:
        """Opens the file anew each time, which makes NFS ask the server."""
        try:
            return self.path.read_bytes()
        except FileNotFoundError:
            return b""

    def _try_lock(self) -> bool:
        file = FileIO(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+")
        failure = None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        except OSError as error:
            failure = error
        beat = file.readall()
        if beat:  # its last holder was killed, or lives where this node's locks don't reach
            with file:
                if failure or f" on {socket.gethostname()}\n".encode() not in beat:
                    time.sleep(3 * HEARTBEAT_SECONDS)
                    if self._read() not in (beat, b""):
                        raise self._refusal(beat)
                self.path.unlink(missing_ok=True)  # if it does come back, a new file tells it to stop
            return self._try_lock()
        if failure:
            log.warning(f"Can't lock {self.folder} ({reason(failure)}): make sure that no other job uses it.")
        self._file = file
        return True

    def is_taken_over(self) -> bool:
        """Returns whether another job's lock has taken the place of this one."""
        if self._file is None:
            return False
        try:
            current = self.path.stat()
        except OSError:
            return False
        try:
            return not os.path.samestat(current, os.fstat(self._file.fileno()))
        except OSError as error:  # NFS forgets a file that another node has deleted
            return error.errno == errno.ESTALE

    def release(self) -> None:
        self._released.set()
        if self._heartbeat:
            self._heartbeat.join()
        file, self._file = self._file, None
        if file:
            with suppress(OSError), file:
                file.truncate(0)
                fcntl.flock(file, fcntl.LOCK_UN)  # closing isn't enough while a forked child has the file open


def _keep_beating(reference: "weakref.ref[FileIO]", released: threading.Event) -> None:
    for count in itertools.count(1):
        if released.wait(HEARTBEAT_SECONDS) or not _write_beat(reference(), count):
            return


def _write_beat(file: FileIO | None, count: int) -> bool:
    """Returns whether the lock is still there to write to."""
    if file is None:
        return False
    with suppress(OSError):  # a full disk is for the run's own writes to report
        os.pwrite(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n{count}\n".encode(), 0)
        os.fsync(file.fileno())
    return True


def _holder(beat: bytes) -> str:
    """Names the process that wrote a heartbeat, in brackets."""
    if not beat:
        return ""
    return f" ({beat.splitlines()[0][:200].decode(errors='replace')})"
