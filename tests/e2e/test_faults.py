"""Runs that are killed at random moments, or whose disk fills up."""

import random
import time

import pytest

from isotrain.checkpoint.format import list_checkpoints
from support import assert_same_curve
from support.bits import bits_of, differing
from support.ranks import attempt, command, start, train

pytestmark = pytest.mark.e2e


def newest(folder):
    return max(list_checkpoints(folder / "checkpoints"), default=0)


def long_enough_for(kills):
    return {"train.max_steps": 5 * kills, "train.optimizer.lr": 2e-4, "train.optimizer.lr_warmup_steps": 5}


@pytest.mark.parametrize("kills", [6, 50])
def test_sigkill_at_random_moments_ends_on_the_unbroken_curve(kills, settings, tmp_path):
    settings = settings | long_enough_for(kills)
    unbroken = train(settings, tmp_path / "unbroken")
    killed = train_through_kills(kills, settings, tmp_path / "killed", most_ranks=3)
    assert_same_curve(killed, unbroken, names=("step", "loss", "grad_norm", "lr", "tokens"))


@pytest.mark.parametrize("kills", [6, 200])
def test_with_bitwise_it_ends_on_the_unbroken_bytes(kills, settings, tmp_path):
    settings = settings | long_enough_for(kills)
    settings |= {"train.bitwise": True, "train.precision": "bf16", "model.model_config.attention_dropout": 0.1}
    settings |= {"train.global_batch_size": 5, "train.checkpoint.save_steps": 1}
    train(settings, tmp_path / "unbroken", timeout=900)
    train_through_kills(kills, settings, tmp_path / "killed", most_ranks=4)
    assert not differing(bits_of(tmp_path / "killed"), bits_of(tmp_path / "unbroken"))


def train_through_kills(kills, settings, folder, most_ranks):
    """Each restart has a random number of ranks. Returns the metrics."""
    rng, inside_a_save = random.Random(0), 0
    settings = settings | {
        "train.checkpoint.output_dir": folder,
        "train.checkpoint.save_steps": 1,
        "train.checkpoint.keep_last": 1,
    }
    for number in range(kills):
        before = newest(folder)
        job = start(settings | {"train.checkpoint.save_async": rng.random() < 0.7}, rng.randint(1, most_ranks))
        if number % 2:
            partial = folder / "checkpoints" / f".global_step_{before + 2}.partial"
            job.wait_for(lambda partial=partial, before=before: partial.exists() or newest(folder) > before + 2)
            time.sleep(rng.uniform(0, 0.01))
        else:  # from the end of start-up, which tidies the folder, into the first steps
            job.wait_for(lambda job=job: "Attention:" in job.output)
            time.sleep(rng.uniform(0, 0.25))
        published = newest(folder)
        output = job.kill().output
        inside_a_save += any(folder.glob("checkpoints/.global_step_*"))
        assert newest(folder) >= published >= before, "a checkpoint was lost"
        assert "damaged" not in output and (not before or f"global_step_{before}." in output), output
    assert newest(folder) < 5 * kills, "the run ended before the last kill"
    print(f"{inside_a_save} of {kills} kills fell inside a save")
    assert inside_a_save >= kills // 6
    return train(settings, folder, 2, timeout=900)


def test_a_full_disk(settings, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if command(["mount", "-t", "tmpfs", "-o", "size=1200k", "tmpfs", disk]).status:
        pytest.skip("mounting a small file system needs root")
    try:
        saving = settings | {"train.checkpoint.output_dir": disk, "train.checkpoint.save_steps": 1}
        attempt(saving, 2).assert_refused("No space left on device", "global_step_3")
        assert list(list_checkpoints(disk / "checkpoints")) == [1, 2]
        assert command(["mount", "-o", "remount,size=10m", disk]).status == 0
        assert_same_curve(train(saving, disk, 2), train(settings, tmp_path / "unbroken"))
    finally:
        command(["umount", disk])
