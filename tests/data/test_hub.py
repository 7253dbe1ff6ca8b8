"""Data on the hub, through the real client and a local server."""

import itertools
import pickle
import random
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem

from isotrain.common.errors import UserError
from isotrain.common.options import retries
from isotrain.configs.schema import DataConfig
from isotrain.data.files.container import Selection
from isotrain.data.files.manifest import OneRank, build_manifest
from isotrain.data.options import columnar, remote
from isotrain.data.options.folders import list_files
from support import SAMPLE
from support.data import texts_of, write
from support.hub import MockHub
from support.ranks import command

TEXTS = [f"row {number} " * 20 for number in range(50)]
ROWS = [{"text": text} for text in TEXTS]
SET = "datasets/owner/set"


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "set"
    write(folder / "data", "parquet", ROWS, "train-00000-of-00001")
    write(folder / "data", "parquet", ROWS[:1], "test-00000-of-00001")
    files = "".join(f"  - split: {split}\n    path: data/{split}-*\n" for split in ("train", "test"))
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")
    with MockHub(tmp_path / "cache") as hub:
        hub.push(SET, folder)
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait, which passes at once."""
    waits = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=waits.append, monotonic=lambda: 0))
    retries._notice.cache_clear()
    return waits


def push_bytes(hub, folder, content, branch="main"):
    (folder / "a b").mkdir(parents=True)
    (folder / "a b" / "rows#1.txt").write_bytes(content)
    return hub.push(SET, folder, branch)


def test_a_data_set_with_a_dropped_connection(hub, waits):
    count = itertools.count()
    hub.drops = lambda path: next(count) == 1
    assert texts_of(f"hf://{SET}") == texts_of(f"hf://{SET}/data/train-*.parquet") == TEXTS
    assert len(waits) == 1


@pytest.mark.e2e
def test_a_new_process_finds_the_hub_by_its_environment(hub):
    arguments = ["--model.config_path", SAMPLE, "--data.train_path", f"hf://{SET}", "--json"]
    outcome = command(["isotrain", "inspect", *arguments], **hub.environment)
    assert outcome.status == 0 and outcome.output.count('"input_ids"') == len(ROWS), outcome.output


@pytest.mark.parametrize(
    ("branch", "suffix"), [("main", ""), ("v/1", "@v%2F1"), ("refs/convert/parquet", "@refs/convert/parquet")]
)
def test_a_listed_file_is_read_at_its_commit_with_one_request_and_no_byte_more(branch, suffix, hub, tmp_path):
    content = bytes(range(256)) * 4096
    commit = push_bytes(hub, tmp_path / "first", content, branch)
    files, _ = list_files(f"hf://{SET}{suffix}")
    file = pickle.loads(pickle.dumps(files["a b/rows#1.txt"]))
    assert (str(file), file.version) == (f"hf://{SET}{suffix}/a b/rows#1.txt", commit)
    assert list_files(str(file)) == ({"rows#1.txt": file}, True)

    push_bytes(hub, tmp_path / "second", content[::-1], branch)
    HfFileSystem.clear_instance_cache()  # another rank has nothing of the listing
    hub.reset_counts()
    assert file.download(1000, 3000) == content[1000:3000]
    assert (hub.api_calls, hub.file_requests, hub.bytes_served) == (0, 1, 2000)


@pytest.mark.parametrize("location", ["hf://datasets/owner/other", f"hf://{SET}@v9", f"hf://{SET}/other", "hf://set"])
def test_what_is_missing_is_reported_at_once(location, hub, waits):
    with pytest.raises(UserError, match=r"not found|must be 'namespace/name'") as error:
        list_files(location)
    assert location in str(error.value) and not waits


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=30'}, {"Retry-After": "30"}])
def test_rate_limits_are_waited_out_with_one_notice(headers, hub, waits, monkeypatch):
    notices = []
    monkeypatch.setattr(retries.log, "warning", notices.append)
    refused = []

    def refuses_seven_times(path):
        refused.append(path)
        return refused.count(path) <= 7

    hub.limits, hub.limit_headers = refuses_seven_times, headers
    (file,) = list_files(f"hf://{SET}/README.md")[0].values()
    assert file.download(0, 3) == b"---"
    assert len(waits) == 7 * len(set(refused)) and all(30 <= seconds <= 33 for seconds in waits)
    assert len(notices) == 1


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "0"}, {"Retry-After": "86400"}])
def test_waiting_for_a_rate_limit_is_bounded(headers, hub, waits):
    hub.limits, hub.limit_headers = lambda path: True, headers
    for location in (f"hf://{SET}", f"{hub.url}/{SET}/resolve/main/README.md"):
        waits.clear()
        with pytest.raises(UserError, match=r"rate limit lasts over 15 minutes.*HF_TOKEN"):
            list_files(location)
        assert sum(waits) <= 1.1 * 15 * 60 and len(waits) < 30


def test_a_second_launch_asks_for_no_parquet_footer_and_cuts_alike(hub, tmp_path):
    rng = random.Random(0)
    for shard in range(3):  # each is larger than the ends that start-up reads
        texts = [rng.randbytes(500).hex() for _ in range(300)]
        pq.write_table(pa.table({"text": texts}), tmp_path / "set" / f"large-{shard}.parquet", row_group_size=100)

    def launch():
        columnar._footer.cache_clear()
        remote._recent.clear()
        files = list(list_files(f"hf://{SET}/large-*")[0].values())
        hub.reset_counts()
        config = DataConfig(train_path=["large"])
        manifest = build_manifest("large", files, config, lambda names: Selection(names, []), OneRank())
        asked = {path.rpartition("/")[2] for _, path in hub.requests}
        return asked, (manifest.fingerprint, manifest.sizes.tolist(), [row.decode() for row in manifest.records()])

    (first_asked, first), (asked, second) = launch(), launch()
    assert len(first_asked) == 3 and asked == {"large-0.parquet"}  # for its first row
    assert first == second
    notes = list(tmp_path.glob("cache-assets/isotrain/*/*.json"))
    notes[0].write_bytes(notes[0].read_bytes()[:20])  # as a killed job leaves it
    assert launch()[1] == first
    hub.push(SET, tmp_path / "set")  # what was learned of one commit says nothing of the next
    assert len(launch()[0]) == 3


def test_a_listed_file_outlasts_an_outage_of_minutes(hub, waits):
    (file,) = list_files(f"hf://{SET}/README.md")[0].values()
    hub.drops = lambda path: sum(waits) < 240
    assert file.download(0, 3) == b"---"
