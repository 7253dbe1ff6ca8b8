"""When docs/examples/train.sbatch requeues its job, with stand-ins for SLURM's commands."""

import os

import pytest

from support import ROOT
from support.ranks import command

SAVES = "mkdir -p run/checkpoints/global_step_9;"
FINISHES = """echo '"finished": true' > run/run.json;"""


@pytest.mark.parametrize(
    ("srun", "squeue", "expected"),
    [
        (SAVES + FINISHES, "RUNNING N/A", "done"),
        (SAVES, "RUNNING N/A", "requeued"),  # its time is up
        (SAVES + FINISHES + "exit 1", "RUNNING N/A", "requeued"),  # a node died, and the next launch will tell
        ("kill -TERM $PPID; exit 1", "RUNNING 2027-01-01T12:00:00", "requeued"),  # pre-empted before any step
        (SAVES + "kill -TERM $PPID; exit 1", "COMPLETING N/A", "failed"),  # cancelled
        ("exit 1", "RUNNING N/A", "failed"),
        (FINISHES + "exit 1", "RUNNING N/A", "failed"),  # a longer run failed to start in a finished run's folder
    ],
)
def test_only_a_finished_run_ends_with_0_and_only_progress_or_pre_emption_requeues(srun, squeue, expected, tmp_path):
    (tmp_path / "run" / "checkpoints" / "global_step_4").mkdir(parents=True)
    (tmp_path / "run" / "run.json").write_text('"finished": false')
    scripts = {"srun": f'echo "$TORCH_DISABLE_SHARE_RDZV_TCP_STORE $*"; {srun}', "squeue": f"echo {squeue}"}
    scripts["scontrol"] = '[ "$1" = requeue ] && touch requeued || echo node-1'
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node-[1-4]", "SLURM_NNODES": "4", "SLURM_CPUS_PER_TASK": "2"}
    words = ["bash", ROOT / "docs/examples/train.sbatch", "recipe.yaml", "run"]
    outcome = command(words, cwd=tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}", **job)
    assert outcome.output.startswith("1 ") and "--nnodes=2:4" in outcome.output, outcome.output
    assert (outcome.status == 0, (tmp_path / "requeued").exists()) == (expected == "done", expected == "requeued")
