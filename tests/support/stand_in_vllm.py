"""Stands in for vLLM with a transformers model, which loads what it is sent as it would load a saved model."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

FAULT = None
SamplingParams = SimpleNamespace


@dataclass
class EngineArgs:
    model: str


class LLM:
    def __init__(self, folder, load_format, logprobs_mode, max_model_len, enable_sleep_mode, **settings):
        assert (load_format, logprobs_mode, enable_sleep_mode) == ("dummy", "processed_logprobs", True)
        assert settings["distributed_executor_backend"] == "uni" or os.environ["RANK"]  # which the other one reads
        self.config, self.max_length = AutoConfig.from_pretrained(folder), max_model_len
        self.kind = type(AutoModelForCausalLM.from_config(self.config))
        self.model, self.awake, self.has_stale_cache = None, {"weights", "kv_cache"}, False

    def sleep(self, level):
        assert level == 2 and self.awake
        self.model, self.awake = None, set()

    def wake_up(self, tags):
        assert self.awake.isdisjoint(tags), "it stayed awake during the update"
        self.awake.update(tags)

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights" and "weights" in self.awake
        weights = {key: tensor.clone() for key, tensor in kwargs["weights_iterator"]}
        self.model, report = self.kind.from_pretrained(
            None, config=self.config, state_dict=weights, output_loading_info=True, dtype=torch.float32
        )
        assert not any(report.values()), report
        if FAULT == "stale head":
            self.model.lm_head.weight = torch.nn.Parameter(torch.randn_like(self.model.lm_head.weight))
        self.has_stale_cache = True

    def reset_prefix_cache(self):
        self.has_stale_cache = False

    def generate(self, prompts, settings, use_tqdm):
        assert self.awake == {"weights", "kv_cache"} and not self.has_stale_cache
        return [
            self._complete(prompt["prompt_token_ids"], each) for prompt, each in zip(prompts, settings, strict=True)
        ]

    def _complete(self, prompt, settings):
        assert len(prompt) + settings.max_tokens <= self.max_length
        generator = torch.Generator().manual_seed(settings.seed)
        temperature = settings.temperature * (1.25 if FAULT == "too hot" else 1)
        ids, logprobs = [], []
        while len(ids) < settings.max_tokens and not set(ids) & set(settings.stop_token_ids):
            row = (self.model(torch.tensor([prompt + ids])).logits[0, -1] / temperature).log_softmax(-1)
            ids.append(torch.multinomial(row.exp(), 1, generator=generator).item())
            logprobs.append({ids[-1]: SimpleNamespace(logprob=row[ids[-1]].item())})
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, logprobs=logprobs)])
