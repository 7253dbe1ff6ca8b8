"""Remote data, from real servers on the loopback address."""

import functools
import http.client
import http.server
import json
import threading
from contextlib import contextmanager

import fsspec
import pytest

from isotrain.configs.errors import UserError
from isotrain.data.files import storage
from isotrain.tasks.cli import main
from support import SAMPLE
from support.data import texts_of, write
from support.ranks import command

TEXTS = [f"row {number} " * 20 for number in range(50)]
ROWS = [{"text": text} for text in TEXTS]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS", (0, 0, 0))


@contextmanager
def serve(respond, drops=lambda count: False):
    """`respond(request)` gives a status, headers and a body. The bodies that `drops` picks are cut off half-way."""
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self)
            is_dropped = status < 300 and drops(len(sent))
            if self.command == "GET":
                sent.append(is_dropped)  # before answering, or the client could look at the list first
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if is_dropped else body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}", sent
    finally:
        server.shutdown()


def file_response(request, path, ranges=True):
    if not path.is_file():
        return 404, {}, b""
    body = path.read_bytes()
    if ranges and "Range" in request.headers:
        start, stop = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        return 206, {"Content-Range": f"bytes {start}-{stop}/{len(body)}"}, body[start : stop + 1]
    return 200, {}, body


@pytest.mark.parametrize("container", ["jsonl", "parquet", "json.gz", "stream.arrow", "file.arrow"])
@pytest.mark.parametrize("ranges", [True, False])
def test_http_with_dropped_connections(container, ranges, tmp_path):
    path = write(tmp_path, container, ROWS)
    with serve(lambda request: file_response(request, path, ranges), drops=lambda count: count % 2 == 0) as (url, sent):
        assert texts_of(f"{url}/{path.name}?signature=secret") == TEXTS
    assert any(sent)


def test_retries_are_bounded_and_a_missing_file_gets_none(tmp_path):
    write(tmp_path, "jsonl", ROWS)
    with serve(
        lambda request: file_response(request, tmp_path / request.path[1:].partition("?")[0]), lambda _: True
    ) as (url, sent):
        with pytest.raises(UserError, match="retries didn't help") as error:
            texts_of(f"{url}/rows.jsonl?signature=secret")
        assert len(sent) == 4 and "secret" not in str(error.value)
        with pytest.raises(UserError, match=r"other\.jsonl: not found"):
            texts_of(f"{url}/other.jsonl")
        assert len(sent) == 5


def test_a_remote_folder_glob_or_missing_path(tmp_path):
    """fsspec's file:// takes the path of any other URL, with no server to start."""
    for name, rows in [("train-0", ROWS[:20]), ("train-1", ROWS[20:]), ("test-0", ROWS[:1])]:
        write(tmp_path, "parquet", rows, name)
    assert texts_of(f"file://{tmp_path}") == texts_of(f"file://{tmp_path}/train-*.parquet") == TEXTS
    with pytest.raises(UserError, match="not found"):
        texts_of(f"file://{tmp_path}/other")


@pytest.mark.e2e
def test_s3_with_dropped_connections(tmp_path, monkeypatch):
    import boto3  # these two take seconds to import
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    port = moto.get_host_and_port()[1]

    def relay(request):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        connection.request(request.command, request.path, headers=dict(request.headers))
        response = connection.getresponse()
        return response.status, dict(response.getheaders()), response.read()

    credentials = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in (credentials | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
    client.create_bucket(Bucket="bucket")
    for name, rows in [("train-0", ROWS[:20]), ("train-1", ROWS[20:]), ("test-0", ROWS[:1])]:
        client.upload_file(str(write(tmp_path, "parquet", rows)), "bucket", f"set/{name}.parquet")
    try:
        with serve(relay, drops=lambda count: count in (2, 9)) as (url, sent):
            monkeypatch.setenv("AWS_ENDPOINT_URL", url)
            assert texts_of("s3://bucket/set") == texts_of("s3://bucket/set/train-*.parquet") == TEXTS
            with pytest.raises(UserError, match="not found"):
                texts_of("s3://bucket/other")
        assert sum(sent) == 2
    finally:
        moto.stop()


@pytest.mark.parametrize("launch", [False, pytest.param(True, marks=pytest.mark.e2e)])
def test_a_hub_data_set(launch, tmp_path, monkeypatch, capsys):
    """The real hub client, against a server with the few routes that it uses."""
    write(tmp_path / "data", "parquet", ROWS, "train-00000-of-00001")
    write(tmp_path / "data", "parquet", ROWS[:1], "test-00000-of-00001")
    files = "".join(f"  - split: {split}\n    path: data/{split}-*\n" for split in ("train", "test"))
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")

    def hub(request):
        route, _, query = request.path.partition("?")
        if "/resolve/main/" in route:
            return file_response(request, tmp_path / route.partition("/resolve/main/")[2])
        answer = {"id": "owner/set", "sha": "0" * 40}
        if "/tree/main" in route:
            folder = tmp_path / route.partition("/tree/main")[2].strip("/")
            answer = [
                {
                    "type": "file" if x.is_file() else "directory",
                    "path": str(x.relative_to(tmp_path)),
                    "size": x.stat().st_size,
                    "oid": "0",
                }
                for x in folder.glob("**/*" if "recursive=true" in query.lower() else "*")
            ]
        return 200, {"Content-Type": "application/json"}, json.dumps(answer).encode()

    with serve(hub, drops=lambda count: count == 5) as (url, sent):
        arguments = ["--model.config_path", SAMPLE, "--data.train_path", "hf://datasets/owner/set", "--json"]
        if launch:
            outcome = command(["isotrain", "inspect", *arguments], HF_ENDPOINT=url, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
            status, output = outcome.status, outcome.output
        else:  # the hub client reads HF_ENDPOINT only when it is imported
            url_to_fs = functools.partial(fsspec.core.url_to_fs, endpoint=url, token=False)
            monkeypatch.setattr(storage, "_filesystem", url_to_fs)
            status = main(["inspect", *map(str, arguments)])
            output = capsys.readouterr().out
    assert status == 0 and output.count('"input_ids"') == len(ROWS), output
    assert any(sent)
