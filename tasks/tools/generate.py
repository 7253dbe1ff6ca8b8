"""Implements `isotrain generate`, which gets an exported model's answer from stock transformers."""

import os
from typing import Any

import torch
import transformers

from isotrain.configs.errors import UserError
from isotrain.configs.loader import locate
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.hf_config import load_hf_config
from isotrain.modeling.meta_model import language_model_class
from isotrain.modeling.weights import weight_files


def generate(
    path: str, prompt: str, raw: bool, max_new_tokens: int, temperature: float, trust_remote_code: bool
) -> str:
    """Returns the answer to `prompt`. `path` is a model's folder, a run's folder or a hub name."""
    if not prompt or not temperature >= 0:
        raise UserError("--prompt must not be empty, and --temperature must be 0 or more.")
    if os.path.exists(os.path.join(path, "run.json")):
        path = os.path.join(path, "model")
    model_config = ModelConfig(model_path=path, trust_remote_code=trust_remote_code)
    hf_config = load_hf_config(model_config, key="MODEL")
    if "SequenceClassification" in str(hf_config.architectures):
        raise UserError(f"{path} is a reward model: it scores text, and can't write any.")
    weight_files(path)  # names the fault if the weights are missing
    tokenizer = load_tokenizer(model_config)
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = "auto" if device == "cuda" else torch.float32
    auto_class = language_model_class(hf_config)
    model = auto_class.from_pretrained(locate(path), dtype=dtype, trust_remote_code=trust_remote_code)
    if tokenizer.chat_template and not raw:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    ids = inputs["input_ids"].to(device)
    sampling: dict[str, Any] = {"do_sample": False}
    if temperature:
        sampling = {"do_sample": True, "temperature": temperature}
    output = model.to(device).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, pad_token_id=0, **sampling
    )
    answer_ids = output[0, ids.shape[1] :]
    return str(tokenizer.decode(answer_ids, skip_special_tokens=True))
