"""Jobs on real torchrun agents, whose nodes are pre-empted, die, freeze and return."""

import os
import signal
import sys
import time

import pytest

from isotrain.checkpoint.store import list_checkpoints
from support import flags, metrics
from support.bits import bits_of, differing
from support.nodes import ENVIRONMENT, Cluster, Node
from support.ranks import train

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("elastic")]

OUT = "train.checkpoint.output_dir"
STEPS = 300
# Steps are slowed down for as long as the file `slow` exists, so that the run outlasts whatever the test does.
SCRIPT = """
import os, sys, time
from isotrain.parallel.edges import watchdog
from isotrain.tasks import train_text

def slowed(model, batch, objective=train_text.language_model):
    time.sleep(0.2 * os.path.exists("../slow"))
    return objective(model, batch)

watchdog._RESTART_PATIENCE_SECONDS = 10
train_text.language_model = slowed
train_text.main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def recipe(settings):
    changes = {"train.max_steps": STEPS, "train.optimizer.lr": 2e-4, "train.checkpoint.save_steps": 4}
    return settings | changes | {"train.bitwise": True, "train.global_batch_size": 6}


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(recipe, folder, timeout=600)
    return folder


@pytest.fixture
def command(recipe, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "slow").touch()
    return [tmp_path / "train.py", *flags(recipe | {OUT: tmp_path / "run"})]


def wait_for_a_save(cluster, folder, ranks):
    """Waits until this many ranks have written a new checkpoint."""
    before = max(list_checkpoints(folder / "checkpoints"), default=0)

    def is_saved():
        step, path = max(list_checkpoints(folder / "checkpoints").items(), default=(0, None))
        return step > before and len(list(path.glob("rank-*.safetensors"))) == ranks

    cluster.wait_for(is_saved)


def assert_same_bytes(folder, unbroken):
    """A stop adds a checkpoint, and with it the weights' fingerprint at that step."""
    ours, theirs = bits_of(folder), bits_of(unbroken)
    of_stops = [name for name in ours if name.startswith("weights_fingerprint") and name not in theirs]
    assert differing(ours, theirs) == of_stops


@pytest.mark.parametrize(
    ("fate", "has_rank_0"), [(signal.SIGTERM, False), (signal.SIGKILL, True), (signal.SIGSTOP, True)], ids=str
)
def test_from_three_nodes_to_two_and_back_ends_on_the_unbroken_bytes(fate, has_rank_0, command, unbroken, tmp_path):
    """A frozen node stands for one that loses its power, and so closes no connection."""
    folder = tmp_path / "run"
    with Cluster("2:3", max_restarts=10) as cluster:
        nodes = [cluster.start(tmp_path / name, *command) for name in "abc"]
        wait_for_a_save(cluster, folder, ranks=3)
        victim = next(node for node in nodes if node.has_rank_0() == has_rank_0)
        nodes.remove(victim)
        if fate == signal.SIGTERM:
            victim.agent.terminate()
        else:
            victim.signal_all(fate)
        wait_for_a_save(cluster, folder, ranks=2)
        victim.signal_all(signal.SIGKILL)
        nodes.append(cluster.start(tmp_path / "returned", *command))
        wait_for_a_save(cluster, folder, ranks=3)
        (tmp_path / "slow").unlink()
        for node in nodes:
            assert node.wait().status == 0, node.output
    assert len(list(folder.glob(f"checkpoints/global_step_{STEPS}/rank-*.safetensors"))) == 3
    assert_same_bytes(folder, unbroken)


@pytest.mark.parametrize("max_restarts", [3, 0])
def test_the_survivor_of_a_pre_emption_finishes_the_run_or_fails(max_restarts, command, unbroken, tmp_path):
    folder = tmp_path / "run"
    with Cluster("1:2", max_restarts) as cluster:
        survivor, victim = (cluster.start(tmp_path / name, *command) for name in "ab")
        wait_for_a_save(cluster, folder, ranks=2)
        victim.agent.terminate()
        assert victim.wait().status != 0
        (tmp_path / "slow").unlink()
        outcome = survivor.wait()
    assert "It didn't reach all ranks" in outcome.output + victim.output
    if max_restarts:
        assert outcome.status == 0, outcome.output
        assert_same_bytes(folder, unbroken)
    else:
        assert outcome.status != 0 and max(list_checkpoints(folder / "checkpoints")) == len(metrics(folder)) < STEPS


def test_a_signal_to_every_rank_ends_an_elastic_job_with_0(command, tmp_path):
    with Cluster("1:2", max_restarts=3) as cluster:
        nodes = [cluster.start(tmp_path / name, *command) for name in "ab"]
        wait_for_a_save(cluster, tmp_path / "run", ranks=2)
        for node in nodes:
            os.kill(*node.workers(), signal.SIGUSR1)
            time.sleep(1)
        assert [node.wait().status for node in nodes] == [0, 0]
    assert len(metrics(tmp_path / "run")) < STEPS


def test_the_documented_nohup_command_outlives_its_terminal(command, tmp_path):
    words = ["nohup", sys.executable, "-m", "torch.distributed.run", "--signals-to-handle=SIGTERM,SIGINT"]
    words += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with Cluster(1) as cluster:
        node = Node([*words, *command], tmp_path / "a", os.environ | ENVIRONMENT)
        cluster.nodes.append(node)
        cluster.callback(node.signal_all, signal.SIGKILL)
        wait_for_a_save(cluster, tmp_path / "run", ranks=1)
        node.signal_all(signal.SIGHUP)
        (tmp_path / "slow").unlink()
        assert node.wait().status == 0 and len(metrics(tmp_path / "run")) == STEPS
