"""The host's part: garbage collection, threads, open files, the allocator, and a GPU that torch can't see."""

import gc
import os
import resource
import sys
import warnings
import weakref

import pytest
import torch

from isotrain.configs.schema import TrainConfig
from isotrain.parallel.edges import process
from isotrain.tasks import train_text
from support import flags
from support.ranks import command, spawn


class Cycle:
    def __init__(self):
        self.itself = self


def test_garbage_is_collected_when_a_step_asks_and_only_then():
    with process.scheduled_garbage_collection() as collect:
        young, old = weakref.ref(Cycle()), Cycle()
        garbage = [Cycle() for _ in range(10_000)]  # enough to set Python's own collector off
        assert young() is not None
        collect()
        assert young() is None
        old = weakref.ref(old)
        for _ in range(99):
            assert old() is not None
            collect()
        assert old() is None and garbage
    assert gc.isenabled()


@pytest.mark.parametrize(("offload", "threads"), [(True, 12), (False, 1)])
def test_an_offloaded_update_gets_its_share_of_the_cores(offload, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    config = TrainConfig()
    config.accelerator.fsdp_config.offload = offload
    try:
        process.set_up_process(config, torch.device("cuda"))
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)


def train_beside_a_gpu(argv, device_file, is_hidden):
    process._GPU_DEVICE_FILES = str(device_file)
    torch.cuda.is_available = lambda: False
    if not is_hidden:
        del os.environ["CUDA_VISIBLE_DEVICES"]
    train_text.main(argv)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_gpu_that_torch_cannot_use_gets_a_warning_unless_it_was_hidden(is_hidden, settings, tmp_path):
    (tmp_path / "nvidia0").touch()
    argv = flags(settings | {"train.max_steps": 1, "train.checkpoint.output_dir": tmp_path / "run"})
    outcome = spawn(1, train_beside_a_gpu, argv, tmp_path / "nvidia0", is_hidden)
    assert outcome.status == 0, outcome.output
    assert ("warning: TRAINING ON THE CPU" in outcome.output) != is_hidden


@pytest.mark.parametrize(("own", "made"), [(None, ["expandable_segments:True"]), ("max_split_size_mb:64", [])])
def test_a_gpus_segments_expand_unless_the_user_has_set_the_allocator(own, made, monkeypatch):
    calls, set_allocator = [], torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda x: calls.append(x) or set_allocator(x))
    monkeypatch.setattr(os, "environ", {"PYTORCH_ALLOC_CONF": own} if own else {})
    process.set_up_process(TrainConfig(), torch.device("cuda"))
    assert calls == made


def train_as_a_large_job(argv):
    """Too few files are allowed for even this job's connections, and any warning about the future is an error."""
    warnings.filterwarnings("error", category=FutureWarning, module="isotrain")
    warnings.filterwarnings("error", category=DeprecationWarning, module="isotrain")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 4, most))
    process._MOST_RANKS_CONNECTED = 2
    train_text.main(argv)
    assert os.environ["TORCH_GLOO_LAZY_INIT"] == "1"


def test_a_large_job_may_open_enough_files_and_connects_lazily(settings, tmp_path):
    changes = {"train.checkpoint.output_dir": tmp_path, "train.checkpoint.save_steps": 2}
    outcome = spawn(3, train_as_a_large_job, flags(settings | changes))
    assert outcome.status == 0 and (tmp_path / "model").exists(), outcome.output


EXITS = """
import glob, os, socket, sys
import torch.distributed as dist
from isotrain.parallel import start_world

def rank(number, port):
    os.environ.update(RANK=str(number), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with start_world() as world:
        sys.group = dist.group.WORLD  # as torch's caches of meshes hold on to it
        for path in glob.glob("/proc/self/task/*/comm"):  # on a busy machine, gloo's threads run late
            if "runloop" in open(path).read():
                os.sched_setscheduler(int(path.split("/")[4]), os.SCHED_IDLE, os.sched_param(0))
        world.max(1)
    sys.exit()

for _ in range(15):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [os.fork() or rank(number, port) for number in range(3)]
    assert not any([os.waitpid(process, 0)[1] for process in ranks])
"""


@pytest.mark.e2e
def test_a_job_that_ends_on_a_collective_exits_cleanly():
    outcome = command([sys.executable, "-c", EXITS], CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 0, outcome.output
