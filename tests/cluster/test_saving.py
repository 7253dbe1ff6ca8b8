"""What a rank writes, reads and receives when it saves and resumes."""

import json
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from isotrain.checkpoint.edges import files
from isotrain.checkpoint.edges.state import RunState, SavedLanes, read_checkpoint, saved_files
from isotrain.checkpoint.store import Saver
from isotrain.configs.schema import AcceleratorConfig, CheckpointConfig
from isotrain.parallel import build_mesh, start_world
from isotrain.parallel.edges.process import _attempt_name
from isotrain.parallel.edges.tensors import full_tensor
from support import e2e
from support.ranks import run_pooled

SHAPES = {"even": (12, 3), "uneven": (7, 2), "one row": (1, 5), "experts": (5, 2, 3), "vector": (9,)}


def full_tensors():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def sharded(tensors, world, replicas):
    mesh = build_mesh(AcceleratorConfig(dp_replicate_size=replicas), world).parameters
    placements = [Replicate(), Shard(0)][-mesh.ndim :]
    return {name: distribute_tensor(tensor, mesh, placements) for name, tensor in tensors.items()}


def save(parent, replicas):
    with start_world() as world:
        tensors = sharded(full_tensors(), world, replicas) | {"step": torch.tensor(3.0)}
        saver = Saver(parent, CheckpointConfig(), world)
        lanes = [{"rank": world.rank, "lane": lane} for lane in range(2 * (world.rank != 1))]
        saver.save(1, tensors, saved_files(RunState(), {}, {}, {}), lanes=lanes)
        saver.wait()
        saver.close()


def restore(folder, replicas, is_same_layout):
    with start_world() as world:
        tensors = sharded({name: torch.zeros(shape) for name, shape in SHAPES.items()}, world, replicas)
        with (
            mock.patch.object(files, "read_header", wraps=files.read_header) as read_header,
            mock.patch.object(Path, "read_bytes", autospec=True, side_effect=Path.read_bytes) as read_bytes,
        ):
            checkpoint = read_checkpoint(folder, world)
            checkpoint.tensors.restore(tensors)
            assert checkpoint.state.lanes[-1]["lane"] == 1
        torch.testing.assert_close(
            {name: full_tensor(x) for name, x in tensors.items()}, full_tensors(), atol=0, rtol=0
        )
        if is_same_layout:
            assert [call.args[0].name for call in read_header.call_args_list] == [f"rank-{world.rank:05}.safetensors"]
        if not world.is_main:
            assert [call.args[0].name[:5] for call in read_bytes.call_args_list] == ["index", "lanes"]


@pytest.mark.parametrize(("saving", "resuming"), [((3, 1), (3, 1)), e2e((4, 2), (3, 1)), e2e((3, 3), (4, 2))])
def test_each_value_is_written_once_and_a_rank_opens_only_what_it_needs(saving, resuming, tmp_path):
    outcome = run_pooled(saving[0], (__file__, "save"), tmp_path, saving[1])
    assert outcome.status == 0, outcome.output
    folder = tmp_path / "global_step_1"
    expected = full_tensors() | {"step": torch.tensor(3.0)}
    written = [tensor for path in folder.glob("*.safetensors") for tensor in load_file(path).values()]
    assert sum(map(torch.numel, written)) == sum(map(torch.numel, expected.values()))
    assert len(list(folder.glob("*.safetensors"))) == saving[0]

    # torch's own reader knows nothing of the index.
    loaded = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    torch.testing.assert_close(loaded, expected, atol=0, rtol=0)

    lanes = SavedLanes(folder, json.loads((folder / "index.json").read_text())["lanes_per_rank"])
    assert list(lanes) == [{"rank": rank, "lane": lane} for rank in range(saving[0]) if rank != 1 for lane in (0, 1)]

    outcome = run_pooled(resuming[0], (__file__, "restore"), folder, resuming[1], saving == resuming)
    assert outcome.status == 0, outcome.output


def test_ranks_agree_on_a_new_name_whatever_an_earlier_attempt_left():
    store = dist.HashStore()

    def attempt(ranks):
        names = []
        threads = [threading.Thread(target=lambda r=r: names.append(_attempt_name(store, r, 8))) for r in ranks]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
        assert len(names) == 8 and len(set(names)) == 1
        return names[0]

    first = attempt(range(8))
    store.add("tickets", 3)  # of ranks that died before the first one came
    assert attempt(reversed(range(8))) != first
