"""The pool of long-lived ranks behaves as fresh processes would."""

import os
import sys
import time

import pytest
import torch

from isotrain.common.errors import UserError
from isotrain.parallel.edges.process import start_world
from support.ranks import run_pooled


def change_the_process(folder):
    with start_world():
        torch.use_deterministic_algorithms(True)
        os.environ["LEFT_BEHIND"] = "1"
        sys.path.append(str(folder))
        __import__("users_module")
        raise UserError("It was changed.")


def check_the_process(folder):
    assert not torch.distributed.is_initialized()
    assert not torch.are_deterministic_algorithms_enabled()
    assert "LEFT_BEHIND" not in os.environ
    assert str(folder) not in sys.path and "users_module" not in sys.modules


def test_a_failed_run_leaves_nothing_for_the_next(tmp_path):
    (tmp_path / "users_module.py").touch()
    run_pooled(2, (__file__, "change_the_process"), tmp_path).assert_refused("It was")
    outcome = run_pooled(2, (__file__, "check_the_process"), tmp_path)
    assert (outcome.status, outcome.output) == (0, "")


def fail_alone():
    with start_world() as world:
        if world.rank == 1:
            raise UserError("Only this rank failed.")
        torch.distributed.barrier()


@pytest.mark.e2e
def test_a_rank_that_fails_alone_frees_the_others():
    run_pooled(2, (__file__, "fail_alone"), timeout=60).assert_refused("Only this rank")


def hang():
    time.sleep(600)


@pytest.mark.e2e
def test_a_hang_times_out_and_the_next_job_runs(tmp_path):
    with pytest.raises(AssertionError, match="the job hung"):
        run_pooled(1, (__file__, "hang"), timeout=1)
    assert run_pooled(1, (__file__, "check_the_process"), tmp_path).status == 0
