"""Remote data, from real servers on the loopback address."""

import http.client
import http.server
import threading
from contextlib import contextmanager

import pytest

from isotrain.common.errors import UserError
from isotrain.common.options import retries
from isotrain.data.options import remote
from isotrain.data.options.folders import list_files
from support.data import texts_of, write

TEXTS = [f"row {number} " * 20 for number in range(50)]
ROWS = [{"text": text} for text in TEXTS]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0, 0, 0))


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
        assert len(sent) == 1 + 3 * 20 and "secret" not in str(error.value)
        with pytest.raises(UserError, match=r"other\.jsonl: not found"):
            texts_of(f"{url}/other.jsonl")
        assert len(sent) == 2 + 3 * 20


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
        with serve(relay, drops=lambda count: count in (2, 4)) as (url, sent):
            monkeypatch.setenv("AWS_ENDPOINT_URL", url)
            assert texts_of("s3://bucket/set") == texts_of("s3://bucket/set/train-*.parquet") == TEXTS
            with pytest.raises(UserError, match="not found"):
                texts_of("s3://bucket/other")
            assert sum(sent) == 2
            (file,) = list_files("s3://bucket/set/train-0.parquet")[0].values()
            for content in (b"x" * file.size, b"x"):
                client.put_object(Bucket="bucket", Key="set/train-0.parquet", Body=content)
                with pytest.raises(UserError, match="cut or replaced"):
                    file.download(100, 200)
    finally:
        moto.stop()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("content", "etag"), [(b"a" * 150, ""), (b"a" * 50, ""), (b"a" * 999, ""), (b"b" * 300, "2")])
def test_a_file_that_is_cut_or_replaced_after_the_listing(content, etag, ranges, tmp_path):
    path = tmp_path / "rows.txt"
    path.write_bytes(b"a" * 300)
    tags = ['"1"']

    def respond(request):
        status, headers, body = file_response(request, path, ranges)
        if status == 206 and not body:
            return 416, {}, b""
        return status, headers | {"ETag": tags[-1]}, body

    with serve(respond) as (url, sent):
        (file,) = list_files(f"{url}/rows.txt")[0].values()
        path.write_bytes(content)
        tags.append(etag or 'W/"1"')
        with pytest.raises(UserError, match=r"rows\.txt.* was cut or replaced"):
            file.download(100, 200)
    assert len(sent) == 1


def test_only_the_latest_whole_files_are_kept_from_a_server_that_ignores_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "MAX_COPIED_BYTES", 250)
    for name in "abc":
        (tmp_path / name).write_text(name * 100)
    with serve(lambda request: file_response(request, tmp_path / request.path[1:], ranges=False)) as (url, sent):
        files = {name: list_files(f"{url}/{name}")[0][name] for name in "abc"}
        downloads = []
        for name in "abacab":
            assert files[name].download(10, 12) == name.encode() * 2
            downloads.append(len(sent))
    assert downloads == [1, 2, 2, 3, 3, 4]
