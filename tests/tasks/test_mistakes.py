"""What a new user gets wrong. Each mistake ends the job with one short message that holds the remedy."""

import runpy
import shlex
import sys

import pytest

from isotrain.configs import UserError
from support import ROOT, e2e, write_jsonl
from support.ranks import run_pooled, spawn, torchrun

DEMO = "text configs/text/demo.yaml"
RL = "rl --model.config_path configs/sample --data.train_path configs/sample/prompts.jsonl"
# One for each stage of start-up. tests/configs has the other mistakes that a recipe alone shows.
ON_TWO_RANKS = [
    (f"{DEMO} --train.max_step 5", "Did you mean train.max_steps"),
    (f"{DEMO} --train.accelerator.dp_replicate_size 3", "must divide the number of ranks"),
    (f"{DEMO} --data.train_path TMP/broken.jsonl", "line 2"),
    (f"{DEMO} --model.model_path configs/sample", "set model.config_path instead"),
]
ON_ONE_RANK = [
    (f"{DEMO} --model.model_config.hidden_size.x 3", "hidden_size"),
    (f"{RL} --rl.rewards accuracy", "file.py:function"),
    (f"{DEMO} --model.lora.enable --model.lora.target_modules [query]", "It has down_proj"),
    # Paths
    (f"{DEMO} --model.model_path ./nowhere", "Name a model's folder"),
    (f"{DEMO} --data.train_path TMP/trian.jsonl", "Did you mean"),
    (f"{DEMO} --train.checkpoint.load_path TMP", "such as checkpoints/global_step_500"),
    (f"{DEMO} --data.chat_template qwen", "auto, chatml or a file"),
    # Data
    (f"{DEMO} --data.train_path TMP/train.jsonl", "Name the columns to read in data.text_keys"),
    (f"{DEMO} --data.train_path TMP/roles.jsonl", "'customer'"),
    (f"{DEMO} --data.train_path configs/sample/pairs.jsonl", "Use train_dpo.py"),
    ("dpo --model.config_path configs/sample --data.train_path configs/sample/train.jsonl", "chosen+rejected"),
    (f"{DEMO} --data.max_seq_len 4", "not fitting data.max_seq_len"),
]
CASES = [
    *((run_pooled, 1, *mistake) for mistake in ON_ONE_RANK),
    *((run_pooled, 2, *mistake) for mistake in ON_TWO_RANKS),
    *(e2e(torchrun, 2, *mistake) for mistake in ON_TWO_RANKS[::2]),
]


@pytest.mark.parametrize(("launch", "ranks", "line", "remedy"), CASES)
def test_one_short_message(launch, ranks, line, remedy, tmp_path):
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": "b",}\n{"text": "c"}\n')
    write_jsonl(tmp_path / "train.jsonl", [{"body": "a", "title": "b"}])
    write_jsonl(tmp_path / "roles.jsonl", [{"messages": [{"role": "customer", "content": "a"}]}])
    task, *words = (word.replace("TMP", str(tmp_path)) for word in shlex.split(line))
    module, words = f"isotrain.tasks.train_{task}", [*words, f"--train.checkpoint.output_dir={tmp_path / 'run'}"]
    outcome = launch(ranks, "-m", module, *words) if launch is torchrun else launch(ranks, (module, "main"), words)
    (message,) = (text for text in outcome.output.splitlines() if "isotrain: error:" in text)
    assert outcome.status and remedy in message and len(message.replace(str(tmp_path), "")) < 480
    assert "isotrain/" not in outcome.output.partition("Traceback")[2] and "[rank" not in outcome.output


def run_as_scripts(paths):
    for path in paths:
        sys.argv = [path, "--train.max_step", "5"]
        with pytest.raises(UserError):
            runpy.run_path(path, run_name="__main__")


def test_each_task_reads_its_flags_when_run_as_a_script():
    outcome = spawn(1, run_as_scripts, list(map(str, ROOT.glob("tasks/train_*.py"))))
    assert outcome.status == 0 and outcome.output.count("Did you mean train.max_steps") == 5, outcome.output
