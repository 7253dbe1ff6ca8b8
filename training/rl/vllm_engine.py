"""The engine for `rl.engine vllm`: each rank has a vLLM of its own, which sleeps while the policy is updated."""

import copy
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.common.errors import UserError, import_extra, reason
from isotrain.common.seeds import derive_seed
from isotrain.configs.options.tasks import RLConfig, RLOptions
from isotrain.data.batch import Batch
from isotrain.modeling.edges.hf_config import HFConfig
from isotrain.modeling.edges.meta_model import (
    base_name,
    group_by_block,
    is_adapter,
    plain_copy,
    stored_tensors,
    tied_names,
)
from isotrain.modeling.edges.weights import as_stored
from isotrain.modeling.model import Model
from isotrain.modeling.options.lora import merging_reader
from isotrain.parallel.edges.process import expand_segments, is_machine_fault
from isotrain.parallel.edges.tensors import full_tensor, uncast_parameters
from isotrain.parallel.mesh import Mesh
from isotrain.parallel.sharding import reshard
from isotrain.training.rl.objectives import sampled_logprobs
from isotrain.training.rl.rollout import Respond, Rollout, Token

SLEEPS_ON = {"cuda"}  # the devices whose memory vLLM can give back
_MAX_GAPS = {torch.float32: 0.01, torch.bfloat16: 0.2}  # well above what rounding gives, and below a stale layer
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # weights can be handed over only within the process
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


class VLLMEngine:
    """Samples with vLLM, which gets token ids and the policy's tensors, and reads no tokenizer or weight file."""

    def __init__(
        self, config: RLConfig, hf_config: HFConfig, policy: Model, mesh: Mesh, stop_ids: Collection[int]
    ) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self.vllm = import_extra("vllm", "rl.engine vllm", "vllm")
        self.config, self.options, self.policy, self.stop_ids = config, config.rl, policy, sorted(stop_ids)
        self.sleeps = policy.device.type in SLEEPS_ON
        self.plain = plain_copy(policy.lm)
        # On a CPU, vLLM packs a copy of the head when it loads that, and a tied head is never loaded again.
        self.unties_head = policy.device.type == "cpu"
        expand_segments(False)  # vLLM's sleep mode can't work with them
        with mesh.world.sync_errors():
            self.llm = self._start()
        if self.sleeps:
            self.llm.sleep(level=2)  # which drops the weights, and the cache

    @torch.no_grad()
    def sample(self, groups: Sequence[Sequence[Rollout]], respond: Respond) -> None:
        if self.sleeps:
            torch.cuda.empty_cache()  # vLLM has an allocator of its own
            self.llm.wake_up(tags=["weights"])
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._weights()})
        if self.sleeps:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["kv_cache"])
        self.llm.reset_prefix_cache()  # its keys and values came from the old weights

        running = list(itertools.chain(*groups))
        while running:
            self._take_turn(running)
            running = respond(running)
        if self.sleeps:
            self.llm.sleep(level=2)

    def _start(self) -> Any:
        """Starts vLLM from the config that the policy really has, with its overrides and any added tokens."""
        hf_config = copy.deepcopy(self.policy.lm.config)
        hf_config.architectures = [type(self.policy.lm).__name__]
        if self.unties_head:
            hf_config.tie_word_embeddings = False
        length, sequences = self.config.data.max_seq_len, self.options.sampling_batch_size
        settings = {
            "distributed_executor_backend": "external_launcher" if "RANK" in os.environ else "uni",
            "load_format": "dummy",
            "dtype": self.policy.dtype,
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # so that the model's own top-k and penalties are ignored
            "logprobs_mode": "processed_logprobs",  # which are after the temperature
            "max_model_len": length,
            "max_num_seqs": sequences,
            "max_num_batched_tokens": max(sequences, min(4096, sequences * length)),
            "gpu_memory_utilization": self.options.vllm_gpu_memory_utilization,
            "enable_sleep_mode": self.sleeps,
            "enforce_eager": self.policy.device.type == "cpu",  # where compiling takes minutes, and gains little
            "trust_remote_code": self.config.model.trust_remote_code,
            "seed": 0,
        }
        # From vLLM 0.34, this cache would cap torch's allocator even while vLLM sleeps.
        if "enable_extensible_kv_cache" in {field.name for field in dataclasses.fields(self.vllm.EngineArgs)}:
            settings["enable_extensible_kv_cache"] = False
        with tempfile.TemporaryDirectory() as folder:
            hf_config.save_pretrained(folder)
            try:
                return self.vllm.LLM(folder, **settings)
            except Exception as error:  # it has many kinds for a model or a setting that it can't take
                if is_machine_fault(error):
                    raise
                raise UserError(f"vLLM failed to start: {reason(error)}. rl.engine torch needs no vLLM.") from None

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers the policy a block at a time, with any adapter merged in, under the keys of a saved model."""
        policy, lm = self.policy, self.policy.lm
        reshard(policy)
        tensors = stored_tensors(lm)
        if self.unties_head:
            tensors |= {name: tensors[first] for name, first in tied_names(lm).items()}
        shapes = {name: tensor.shape for name, tensor in self.plain.state_dict().items()}
        uncast = uncast_parameters(lm)

        def gather(name: str) -> Tensor:
            tensor = tensors[name]
            if isinstance(tensor, nn.Parameter) and tensor not in uncast and not is_adapter(name):
                tensor = tensor.to(policy.dtype)  # before it travels
            return full_tensor(tensor).to(policy.device)

        read = merging_reader(lm, gather)
        for names in group_by_block(lm, [name for name in tensors if not is_adapter(name)]).values():
            block = {base_name(name): read(name).reshape(shapes[base_name(name)]) for name in names}
            yield from as_stored(self.plain, block).items()

    def _take_turn(self, rollouts: list[Rollout]) -> None:
        prompts = [{"prompt_token_ids": rollout.after(0)} for rollout in rollouts]
        settings = [
            self.vllm.SamplingParams(
                temperature=self.options.temperature,
                seed=derive_seed(rollout.seed, "turn", len(rollout.tokens)),
                max_tokens=rollout.room,
                stop_token_ids=self.stop_ids,
                ignore_eos=True,
                logprobs=0,  # only the sampled token's
                detokenize=False,
            )
            for rollout in rollouts
        ]
        for rollout, request in zip(rollouts, self.llm.generate(prompts, settings, use_tqdm=False), strict=True):
            (output,) = request.outputs
            for token_id, logprobs in zip(output.token_ids, output.logprobs, strict=True):
                logprob = logprobs[token_id].logprob
                rollout.tokens.append(Token(token_id, logprob, entropy=-logprob))  # whose mean estimates the entropy


@torch.no_grad()
def check_gap(batches: Sequence[Batch], policy: Model, options: RLOptions) -> None:
    """Stops the run if vLLM's log-probabilities of these completions are not the policy's. Every rank calls this."""
    gaps = [policy.logprobs(batch, options.scoring_temperature).cpu() - sampled_logprobs(batch) for batch in batches]
    gap = float(torch.cat(gaps).abs().sum()) / max(sum(map(len, gaps)), 1)
    limit = options.vllm_max_logprob_gap or _MAX_GAPS[policy.dtype]
    with policy.world.sync_errors():  # each rank judges its own, since one stale engine would vanish in a mean of many
        if not gap <= limit:
            raise UserError(
                f"vLLM samples from another model than the one that trains: their log-probabilities differ by "
                f"{gap:.3g} a token, where rl.vllm_max_logprob_gap allows {limit:g}. Try another version of vLLM, or "
                "set rl.engine to torch."
            )
