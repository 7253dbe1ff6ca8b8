"""Ranks that are slow, stuck, frozen or dead: in a step, and in the export."""

import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

from isotrain.checkpoint.edges import export
from isotrain.parallel.edges.watchdog import all_groups, late_ranks
from isotrain.tasks import train_text
from support import e2e, flags, metrics
from support.models import load_plain, logits_of
from support.ranks import Job, spawn, train

OUT, TIMEOUT = "train.checkpoint.output_dir", "train.timeout_minutes"
ENDLESS = {"train.max_steps": 10**6}
STALLED = "The job has stalled"


def read_a_slow_disk(seconds):
    time.sleep(seconds)


def with_a_pause(argv, ranks, seconds):
    objective, calls = train_text.language_model, iter(range(10**6))

    def pausing(model, batch):
        if next(calls) == 2 and dist.get_rank() in ranks:
            read_a_slow_disk(seconds)
        return objective(model, batch)

    train_text.language_model = pausing
    train_text.main(argv)


@pytest.mark.parametrize(
    ("ranks", "stuck", "layout"), [(2, 1, {}), e2e(4, 3, {"train.accelerator.dp_replicate_size": 2})]
)
def test_a_stall_names_the_rank_and_its_stack_before_the_timeout(ranks, stuck, layout, settings, tmp_path):
    argv = flags(settings | layout | {OUT: tmp_path, TIMEOUT: 0.2})
    job = Job(ranks, (__file__, "with_a_pause"), argv, [stuck], 600)
    job.wait_for(lambda: "read_a_slow_disk" in job.output)
    output = job.kill().output
    assert f"It waits for rank {stuck}." in output and "error" not in output, output


@pytest.mark.e2e
def test_a_frozen_rank_is_called_silent_and_the_others_end_at_the_timeout(settings, tmp_path):
    argv = flags(settings | {OUT: tmp_path, TIMEOUT: 0.1} | ENDLESS)
    job = Job(2, (__file__, "with_a_pause"), argv, [], 0)
    job.wait_for(lambda: "step 2 " in job.output)
    os.kill(job.processes[1].pid, signal.SIGSTOP)
    job.processes[0].join(90)
    has_ended = not job.processes[0].is_alive()
    outcome = job.kill()
    assert has_ended and f"Rank 1, on {socket.gethostname()}, is silent" in outcome.output, outcome.output
    outcome.assert_refused(TIMEOUT)


@pytest.mark.e2e
def test_a_rank_that_gave_up_waiting_is_not_blamed(settings, tmp_path):
    job = Job(2, (__file__, "with_a_pause"), flags(settings | {OUT: tmp_path, TIMEOUT: 0.1}), [1], 14)
    outcome = job.wait(90)
    outcome.assert_refused(TIMEOUT)
    assert "waits for rank 1" in outcome.output and "waits for rank 0" not in outcome.output, outcome.output


def hosting_the_store(argv, port):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    train_text.main(argv)


@pytest.mark.e2e
def test_a_job_whose_store_freezes_with_the_first_node_says_so_and_ends(settings, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = Job(2, (__file__, "hosting_the_store"), flags(settings | {OUT: tmp_path, TIMEOUT: 0.1} | ENDLESS), port)
    job.wait_for(lambda: "step 9 " in job.output)
    os.kill(job.processes[0].pid, signal.SIGSTOP)
    job.processes[1].join(60)
    has_ended = not job.processes[1].is_alive()
    outcome = job.kill()
    assert has_ended and "store doesn't answer" in outcome.output, outcome.output
    outcome.assert_refused(TIMEOUT)


@pytest.mark.e2e
def test_ranks_that_are_all_slow_raise_no_alarm(settings, tmp_path):
    outcome = spawn(2, with_a_pause, flags(settings | {OUT: tmp_path, TIMEOUT: 0.1}), [0, 1], 6)
    assert outcome.status == 0 and STALLED not in outcome.output, outcome.output


def test_a_rank_that_waits_in_another_group_is_not_blamed_nor_a_short_wait_reported():
    def answer(seconds, **counts):
        return {"seconds": seconds, "counts": counts}

    # Rank 0 waits for rank 1 among the replicas, and that for rank 2 among the shards.
    answers = {0: answer(9, replicas=5), 1: answer(9, replicas=4, shards=8), 2: answer(9, shards=7)}
    assert late_ranks(answers, patience=5) == [2]
    assert late_ranks({0: answer(1, shards=8), 1: answer(9, shards=7)}, patience=5) == []


def list_timeouts(argv):
    destroy = dist.destroy_process_group

    def list_then_destroy(*group):
        if dist.get_rank() == 0:
            backends = [group._get_backend(torch.device("cpu")) for group in all_groups()]
            print("timeouts", [backend.options._timeout.total_seconds() for backend in backends], flush=True)
        destroy(*group)

    dist.destroy_process_group = list_then_destroy
    train_text.main(argv)


@pytest.mark.e2e
def test_the_timeout_governs_every_group(settings, tmp_path):
    layout = {"train.accelerator.dp_replicate_size": 2, "train.accelerator.ulysses_size": 2}
    outcome = spawn(4, list_timeouts, flags(settings | layout | {OUT: tmp_path, TIMEOUT: 7}))
    # The default group, the replicas, the shards, the sequence, the balancing and the saver.
    assert f"timeouts {[420.0] * 6}" in outcome.output, outcome.output


def with_a_slow_export(argv, fate):
    converted, pauses = export.converted, iter([9])

    def slowly_converted(*arguments):
        if fate:
            os.kill(os.getpid(), fate)
        read_a_slow_disk(next(pauses, 0))
        return converted(*arguments)

    export.converted = slowly_converted
    train_text.main(argv)


@pytest.mark.e2e
def test_an_export_may_take_longer_than_the_timeout(settings, tmp_path):
    settings = settings | {"model.lora.enable": True}
    outcome = spawn(2, with_a_slow_export, flags(settings | {OUT: tmp_path / "slow", TIMEOUT: 0.1}), None)
    assert outcome.status == 0 and STALLED not in outcome.output.partition("step 4")[2], outcome.output
    train(settings, tmp_path / "quick", 2)
    assert torch.equal(*(logits_of(load_plain(tmp_path / name / "model")) for name in ("slow", "quick")))


@pytest.mark.e2e
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_others_do_not_hang_when_the_first_rank_dies_in_the_export(fate, settings, tmp_path):
    job = Job(2, (__file__, "with_a_slow_export"), flags(settings | {OUT: tmp_path, TIMEOUT: 0.1}), fate)
    job.processes[1].join(90)
    status = job.processes[1].exitcode
    output = job.kill().output
    assert status == 1 and len(metrics(tmp_path)) == 4 and not (tmp_path / "model").exists(), output
