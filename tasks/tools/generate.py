"""`isotrain generate`: an exported model's answer, from stock transformers."""

import os
from typing import Any

import torch
import transformers

from isotrain.configs.errors import UserError
from isotrain.configs.loader import locate
from isotrain.configs.schema import ModelConfig
from isotrain.data.rows.tokenizer import load_tokenizer
from isotrain.modeling.hf_config import load_hf_config
from isotrain.modeling.weights import weight_files


def generate(
    path: str, prompt: str, raw: bool, max_new_tokens: int, temperature: float, trust_remote_code: bool
) -> str:
    if not prompt or not temperature >= 0:
        raise UserError("--prompt must not be empty, and --temperature must be 0 or more.")
    if os.path.exists(os.path.join(path, "run.json")):
        path = os.path.join(path, "model")
    source = ModelConfig(model_path=path, trust_remote_code=trust_remote_code)
    if "SequenceClassification" in str(load_hf_config(source, key="MODEL").architectures):
        raise UserError(f"{path} is a reward model: it scores text, and can't write any.")
    weight_files(path)
    tokenizer = load_tokenizer(source)
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        locate(path), dtype="auto" if device == "cuda" else torch.float32, trust_remote_code=trust_remote_code
    )
    if tokenizer.chat_template and not raw:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    ids = inputs["input_ids"].to(device)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    output = model.to(device).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, pad_token_id=0, **sampling
    )
    return str(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
