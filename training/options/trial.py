"""The job's side of `isotrain regress`: it takes a few steps in a scratch folder, and notes what decided them.

The command asks for that through the environment, so a script may read its arguments in any way that it likes.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from isotrain.checkpoint.edges.resume import BITWISE, BUNDLED, CODE, ORIGIN, REFERENCE, fingerprint_user_code, versions
from isotrain.common.metrics_file import TRIAL
from isotrain.common.secrets import redact
from isotrain.common.user_code import imported_code
from isotrain.configs.keys import keys_of, values_of
from isotrain.configs.schema import Config
from isotrain.training.job import Job
from isotrain.training.schedule import learning_rate

_SCHEDULE_POINTS = 40
_START = "the checkpoint that it begins from"
# A trial sets these, or the keys in them, so its curve doesn't hold them.
_OF_THE_TRIAL = re.compile(r"train\.(checkpoint\.(?!load|reset)|wandb|tensorboard|profile|sample_|eval_|stop_|time_)")
# A resume may change these, but they change the rest of the run, or what it measures.
_SHAPES_THE_RUN = re.compile(r"train\.(max_|num_train|early_stopping|precision|checkpoint\.reset)|data\.eval_max")


def prepare(config: Config) -> None:
    """Turns off all that a run writes or sends. It changes `config` itself, since the script goes on to read that."""
    request, train = json.loads(os.environ[TRIAL]), config.train
    train.checkpoint.output_dir, train.checkpoint.overwrite = request["folder"], False
    train.checkpoint.save_steps, train.checkpoint.keep_every, train.checkpoint.keep_best = 0, None, None
    train.checkpoint.save_hf_weights = train.wandb.enable = train.tensorboard.enable = train.profile.enable = False
    train.time_limit_minutes, train.eval_at_start, train.sample_prompts, train.sample_eval_rows = None, False, [], 0
    config.data.template_date = config.data.template_date or request.get("template_date")
    if request["bitwise"]:
        train.bitwise = True
        train.__post_init__()  # which refuses the layouts that can't be


@contextmanager
def recording(job: Job) -> Iterator[None]:
    """Has the loop stop after the steps that are asked for, and evaluate once. The facts outlast a failure."""
    train = job.config.train
    train.stop_step = train.eval_steps = job.run.state.step + json.loads(os.environ[TRIAL])["steps"]
    try:
        yield
    finally:
        if job.run.world.is_main:
            here = json.dumps(os.getcwd() + "/")[:-1]  # a path within it is made relative, since checkouts move
            Path(job.run.folder, "trial.json").write_text(json.dumps(redact(_facts(job))).replace(here, '"'))


def _facts(job: Job) -> dict[str, Any]:
    config, train, device = job.config, job.config.train, job.model.device
    recipe = {name: x for name, x in values_of(config).items() if not _OF_THE_TRIAL.match(name)}
    recipe["train.precision"] = "fp32" if job.model.dtype == torch.float32 else "bf16"
    keys, idle = keys_of(type(config)), tuple(config.switched_off())
    decisive = [name for name in recipe if keys[name].change not in ("free", "content") or _SHAPES_THE_RUN.match(name)]

    steps = train.max_steps or 100 * train.optimizer.lr_warmup_steps
    shares = [point / _SCHEDULE_POINTS for point in range(_SCHEDULE_POINTS + 1)]
    modules = {name: path for name, path in sorted(imported_code().items()) if name.startswith("isotrain.")}
    source = {name: hashlib.sha256(path.read_bytes()).hexdigest()[:8] for name, path in modules.items()}
    return {
        "recipe": recipe,
        "schedule": [learning_rate(train.optimizer, max(1, round(share * steps)), share) for share in shares],
        **_fingerprints(job),
        "library": versions() | source,
        "arithmetic": {
            "the number of ranks": job.run.world.size,
            "the device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            "attention": job.model.path.describe_attention(),
        },
        # The rest is for the comparison, and is not stored.
        "repeats": device.type == "cpu" or torch.are_deterministic_algorithms_enabled(),
        "decisive": [name for name in decisive if not name.startswith(idle)],
        "new_keys": [name for name in recipe if recipe[name] == keys[name].default],
    }


def _fingerprints(job: Job) -> dict[str, dict[str, str]]:
    """Sorts the run's fingerprints by what they are of, under the names that a message gives them."""
    sets = " ".join(manifest.fingerprint for manifest in job.corpus.eval_sets.values())
    found: dict[str, dict[str, str]] = {"data": {"the evaluation sets": sets}, "model": {_START: ""}, "script": {}}
    for name, digest in (fingerprint_user_code() | job.run.fingerprints).items():
        if name.startswith(CODE):
            found["script"][name.removeprefix(CODE)] = digest
        elif name.startswith(ORIGIN):
            found["model"][_START] = digest
        elif name in ("model", REFERENCE):
            found["model"][f"the {name}"] = digest
        elif name not in ("task", BUNDLED) and not name.startswith(BITWISE):
            found["data"][f"the {name}"] = digest
    return found
