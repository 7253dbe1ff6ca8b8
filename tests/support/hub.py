"""A Hugging Face hub on the loopback address, which counts what it is asked. It needs neither pytest nor torch.

with MockHub(cache_folder) as hub:
    hub.push("datasets/owner/set", folder)  # or "owner/model"
    ...  # this process now uses it, and so does a new one that is given `hub.environment`
    print(hub.api_calls, hub.file_requests, hub.bytes_served)
"""

import hashlib
import http.server
import json
import os
import re
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote

_API = re.compile(r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def use_hub(url, cache):
    """Returns a patch that points this process at a hub. The client reads its environment only when it is imported."""
    return mock.patch.multiple(
        "huggingface_hub.constants",
        ENDPOINT=url,
        HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
        HF_HUB_CACHE=str(cache),
        HF_ASSETS_CACHE=f"{cache}-assets",
        HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        HF_HUB_DISABLE_TELEMETRY=True,  # or each process calls the API once more, unless the machine did so today
        HF_HUB_OFFLINE=False,
    )


class MockHub:
    """Serves folders as repositories. `cache` is the folder for the clients' downloads."""

    def __init__(self, cache):
        self.cache = cache
        self.commits = {}  # the folder of each repository and commit
        self.branches = {}  # the commit of each repository and branch
        self.requests = []  # the method and the path of each
        self.bytes_served = 0  # of files
        self.limits = lambda path: False  # picks the requests that get a 429
        self.limit_headers = {"RateLimit": '"api";r=0;t=0'}
        self.drops = lambda path: False  # picks the files whose body is cut off half-way
        self._lock = threading.Lock()

    def __enter__(self):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.socket.listen(128)
        server.hub = self
        self.url = f"http://127.0.0.1:{server.server_port}"
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(self.cache),
            "HF_ASSETS_CACHE": f"{self.cache}-assets",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        self._exits = ExitStack()
        self._exits.callback(server.server_close)
        self._exits.callback(server.shutdown)
        self._exits.enter_context(use_hub(self.url, self.cache))
        return self

    def __exit__(self, *error):
        self._exits.close()

    def push(self, repository, folder, branch="main"):
        """Makes a folder the branch's newest commit, and returns that. The folder isn't copied."""
        commit = hashlib.sha1(f"{folder} {len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit] = Path(folder)
        self.branches[repository, branch] = commit
        return commit

    @property
    def api_calls(self):
        return sum(path.startswith("/api/") for _, path in self.requests)

    @property
    def file_requests(self):
        return sum("/resolve/" in path for _, path in self.requests)

    def reset_counts(self):
        self.requests = []
        self.bytes_served = 0

    def answer(self, method, target, byte_range):
        """Returns a status, headers and a body."""
        path, _, query = target.partition("?")
        with self._lock:
            self.requests.append((method, path))
            if self.limits(path):
                return 429, self.limit_headers, b""
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        if api:
            repository, route, revision, inside = api.groups()
        elif file:
            repository, revision, inside = file.groups()
        else:
            return 404, {}, b""

        revision = unquote(revision or "main")
        commit = self.branches.get((repository, revision), revision)
        if (repository, commit) not in self.commits:
            is_known = any(name == repository for name, _ in self.commits)
            return 404, {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"}, b""
        root = self.commits[repository, commit]
        place = root / unquote(inside or "")
        if not (place.is_dir() if api else place.is_file()):
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if file:
            return self._file(method, place, commit, byte_range)
        if route == "tree":
            is_recursive = parse_qs(query.lower()).get("recursive") == ["true"]
            body = [_entry(root, child) for child in sorted(place.glob("**/*" if is_recursive else "*"))]
        else:
            names = [{"rfilename": str(child.relative_to(root))} for child in root.rglob("*") if child.is_file()]
            body = {"id": repository.removeprefix("datasets/"), "sha": commit, "siblings": names}
        return 200, {"Content-Type": "application/json"}, json.dumps(body).encode()

    def _file(self, method, path, commit, byte_range):
        size = path.stat().st_size
        status, start, stop = 200, 0, size
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(path.read_bytes()).hexdigest()}"'}
        if byte_range:
            first, last = byte_range.removeprefix("bytes=").split("-")
            status, start, stop = 206, int(first), min(int(last or size) + 1, size)
            if start >= size:
                return 416, {}, b""
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        headers["Content-Length"] = stop - start
        if method == "HEAD":
            return status, headers, b""
        with open(path, "rb") as stream:
            body = os.pread(stream.fileno(), stop - start, start)
        with self._lock:
            if self.drops(str(path)):
                body = body[: len(body) // 2]
            self.bytes_served += len(body)
        return status, headers, body


def _entry(root, path):
    kind = "file" if path.is_file() else "directory"
    blob_id = hashlib.sha1(path.read_bytes() if path.is_file() else b"").hexdigest()
    return {"type": kind, "path": str(path.relative_to(root)), "size": path.stat().st_size, "oid": blob_id}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.hub.answer(self.command, self.path, self.headers.get("Range"))
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass
