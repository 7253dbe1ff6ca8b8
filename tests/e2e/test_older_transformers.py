"""What transformers 4.57 reads of a source, it reads alike of the export. `pytest -m e2e -s` prints the figures."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import SAMPLE, hub_model
from support.models import chats_with_new_tokens, differing_files
from support.ranks import train

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("real models")]

READ_THE_MODEL = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
answer = "The tide at Oban is high at 6 o'clock, and the ferry to Mull leaves from the north pier soon after. " * 8
chat = [{"role": "user", "content": "When does the ferry leave?"}, {"role": "assistant", "content": answer}]
ids = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")["input_ids"]
with torch.no_grad():
    loss = model(ids, labels=ids).loss.item()
stops = model.generation_config.eos_token_id
print(json.dumps({"version": transformers.__version__, "ids": ids[0].tolist(), "loss": loss, "stops": stops}))
"""


@pytest.fixture(scope="module")
def old_packages(tmp_path_factory):
    """A folder with transformers 4.57 and what it needs other versions of. It borrows torch and the rest."""
    folder = tmp_path_factory.mktemp("transformers_4")
    packages = ["transformers==4.57.*", "tokenizers==0.22.*", "huggingface_hub==0.36.*", "requests"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, *packages]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if result.returncode:
        pytest.skip(f"transformers 4.57 can't be installed: {result.stderr.strip()[-200:]}")
    return folder


def read_with(folder, **environment):
    command = [sys.executable, "-c", READ_THE_MODEL, folder]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def train_and_compare(source, changes, old_packages, run):
    settings = {"model.model_path": source, "data.train_path": SAMPLE / "train.jsonl", "data.max_seq_len": 128}
    settings |= {"train.global_batch_size": 1, "train.max_steps": 2, "train.checkpoint.save_steps": 0}
    train(settings | {"train.precision": "fp32"} | changes, run, timeout=900)
    old, new = read_with(run / "model", PYTHONPATH=str(old_packages)), read_with(run / "model")
    print(old["version"], old["loss"], new["version"], new["loss"], "on", len(new["ids"]), "tokens")
    assert old["version"].startswith("4.57") and new["version"].startswith("5.")
    assert (old["ids"], old["stops"]) == (new["ids"], new["stops"])
    assert old["loss"] == pytest.approx(new["loss"], rel=1e-5)
    return new


def test_smollm2_instruct_differs_from_its_source_only_in_its_weights(old_packages, tmp_path):
    source = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    train_and_compare(source, {}, old_packages, tmp_path)
    assert differing_files(Path(source), tmp_path / "model") == {"model.safetensors"}


def test_smollm2_with_a_new_template_new_tokens_and_a_longer_context(old_packages, tmp_path):
    changes = chats_with_new_tokens(tmp_path) | {"model.model_config.rope_scaling.factor": 2.0}
    changes["model.model_config.rope_scaling.rope_type"] = "linear"
    read = train_and_compare(hub_model("HuggingFaceTB/SmolLM2-135M"), changes, old_packages, tmp_path / "run")
    assert read["ids"][-1] == read["stops"][-1] >= 49152
