"""Refuses a URL where only a path on a file system will do."""

import re
from pathlib import Path

from isotrain.configs.errors import UserError

_SCHEME = re.compile(r"\s*([A-Za-z][\w+.:-]+):/")  # one slash, since `Path` drops the second
_SYNC_COMMANDS = {"s3": "aws s3 sync", "gs": "gcloud storage rsync -r", "gcs": "gcloud storage rsync -r"}


def refuse_url(path: str | Path, name: str, is_output: bool) -> None:
    """Raises if `path` is a URL, which would pass for a folder named `s3:`. `name` is the key or the argument."""
    match = _SCHEME.match(str(path))
    if not match:
        return
    scheme = match[1]
    sync = _SYNC_COMMANDS.get(scheme.lower(), "rclone sync")
    advice = f"Sync it to a folder first, as with `{sync} REMOTE FOLDER`, and name that"
    if is_output:
        advice = f"Write to a local or mounted folder, and sync that, as with `{sync} FOLDER REMOTE`"
    if scheme.lower() == "file":
        advice = "Leave the file:// out"
    raise UserError(f"{name} must be a path on a file system, not a URL ({scheme}://...). {advice}.")
