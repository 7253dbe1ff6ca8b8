"""What a new user gets wrong. Each mistake ends two ranks with one short message that holds the remedy."""

import runpy
import shlex
import sys

import pytest

from support import ROOT, SAMPLE, e2e, write_jsonl
from support.ranks import run_pooled, spawn, torchrun

DEMO = "text configs/text/demo.yaml"
RL = "rl --model.config_path configs/sample --data.train_path configs/sample/prompts.jsonl"
MISTAKES = [
    # Flags
    (f"{DEMO} --train.max_step 5", "Did you mean train.max_steps"),
    (f"{DEMO} --lr 1e-4", "Did you mean train.optimizer.lr"),
    (f"{DEMO} --train.max_steps ten", "must be a whole number"),
    (f"{DEMO} --train.max_steps", "needs a value"),
    (f"{DEMO} --train.precision bfloat16", "one of auto, bf16, fp32"),
    (f"{DEMO} --model.lora true", "model.lora.enable"),
    (f"{DEMO} --data.train_path a.jsonl b.jsonl", "a list is `[a,b]`"),
    (f"{DEMO} --train.accelerator.dp_replicate_size 3", "must divide the number of ranks"),
    (f"{DEMO} --model.model_config.hidden_size.x 3", "hidden_size is a single value"),
    # Recipes
    ("text configs/text/qwen.yaml", "Did you mean configs/text/qwen3.yaml"),
    ("text TMP/tabs.yaml", "Indent with spaces"),
    ("text configs/dpo/qwen3.yaml", "Run tasks/train_dpo.py"),
    (RL, "set rl.rewards"),
    (f"{RL} --rl.rewards accuracy", "file.py:function"),
    (f"{DEMO} --model.lora.enable --model.lora.target_modules [query]", "It has down_proj"),
    # Paths
    (f"{DEMO} --model.model_path ./nowhere", "Name a model's folder"),
    (f"{DEMO} --model.model_path configs/sample", "set model.config_path instead"),
    (f"{DEMO} --data.train_path TMP/trian.jsonl", "Did you mean"),
    (f"{DEMO} --train.checkpoint.load_path TMP", "Name a folder like checkpoints/global_step_500"),
    (f"{DEMO} --data.chat_template qwen", "chatml or a Jinja file"),
    # Data
    (f"{DEMO} --data.train_path TMP/train.jsonl", "Name the columns to read in data.text_keys"),
    (f"{DEMO} --data.train_path TMP/broken.jsonl", "line 2"),
    (f"{DEMO} --data.train_path TMP/roles.jsonl", "Use system, user, assistant or tool"),
    (f"{DEMO} --data.train_path configs/sample/pairs.jsonl", "Use train_dpo.py"),
    ("dpo --model.config_path configs/sample --data.train_path configs/sample/train.jsonl", "chosen+rejected"),
    (f"{DEMO} --data.max_seq_len 4", "Check data.max_seq_len"),
]


@pytest.mark.parametrize("launcher", ["pooled", e2e("torchrun")])
@pytest.mark.parametrize(("line", "remedy"), MISTAKES, ids=[line[-30:] for line, _ in MISTAKES])
def test_one_short_message(line, remedy, launcher, tmp_path):
    (tmp_path / "tabs.yaml").write_text(f"model:\n\tconfig_path: {SAMPLE}\n")
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": "b",}\n{"text": "c"}\n')
    write_jsonl(tmp_path / "train.jsonl", [{"body": "a", "title": "b"}])
    write_jsonl(tmp_path / "roles.jsonl", [{"messages": [{"role": "customer", "content": "a"}]}])
    task, *words = (word.replace("TMP", str(tmp_path)) for word in shlex.split(line))
    module, words = f"isotrain.tasks.train_{task}", [*words, f"--train.checkpoint.output_dir={tmp_path / 'run'}"]
    outcome = torchrun(2, "-m", module, *words) if launcher == "torchrun" else run_pooled(2, (module, "main"), words)
    (message,) = (text for text in outcome.output.splitlines() if "isotrain: error:" in text)
    print(message)
    assert outcome.status and remedy in message and len(message.replace(str(tmp_path), "")) < 480
    assert "isotrain/" not in outcome.output.partition("Traceback")[2] and "[rank" not in outcome.output


def run_as_a_script(path, *words):
    sys.argv = [path, *words]
    runpy.run_path(path, run_name="__main__")


@pytest.mark.parametrize("script", sorted(ROOT.glob("tasks/train_*.py")), ids=lambda path: path.name)
def test_each_task_reads_its_flags_when_run_as_a_script(script):
    spawn(1, run_as_a_script, str(script), "--train.max_step", "5").assert_refused("Did you mean train.max_steps")
