"""Declares the recipes of the other tasks: distillation, DPO, reward models and RL."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from isotrain.common.errors import Mistakes, UserError
from isotrain.configs.keys import key
from isotrain.configs.schema import HUGE, MOST_LENGTH, Config, require


@dataclass
class DPOOptions:
    """Holds `dpo`: the preference loss and its reference model."""

    beta: float = key(0.1, "The scale of the implicit reward; SimPO wants about 2.", above=0)
    loss_type: Literal["sigmoid", "ipo", "hinge", "robust", "simpo"] = key("sigmoid", "simpo uses no reference.")
    label_smoothing: float = key(0.0, "For robust: the share of pairs taken to be mislabelled.", least=0, below=0.5)
    simpo_gamma: float = key(0.5, "For simpo: the margin that the reward should reach.", least=0)
    sft_weight: float = key(0.0, "Adds this multiple of the chosen answers' cross-entropy per token.", least=0)
    ref_model_path: str | None = key(None, "The reference model; unset means the starting policy.", "content")

    def __post_init__(self) -> None:
        with Mistakes() as mistakes:
            is_simpo = self.loss_type == "simpo"
            mistakes.require(
                self.loss_type == "robust" or not self.label_smoothing,
                "dpo.label_smoothing needs dpo.loss_type robust.",
            )
            mistakes.require(
                is_simpo or self.simpo_gamma == DPOOptions.simpo_gamma, "dpo.simpo_gamma needs dpo.loss_type simpo."
            )
            mistakes.require(
                not is_simpo or not self.ref_model_path, "simpo uses no reference: unset dpo.ref_model_path."
            )


@dataclass
class RewardOptions:
    """Holds `reward`: the loss of a reward model."""

    margin: float = key(0.0, "How far the chosen score should lead; a margin column adds to it.", least=0)
    center_coefficient: float = key(0.0, "Adds this multiple of (chosen + rejected) squared; try 0.01.", least=0)


@dataclass
class DistillOptions:
    """Holds `distill`: the teacher and the loss."""

    teacher_path: str | None = key(
        None, "Required. Folder or hub name of the teacher, which must have the student's tokenizer.", "content"
    )
    temperature: float = key(1.0, "Softens both distributions; the KL is multiplied by its square.", above=0)
    sft_weight: float = key(0.0, "Adds this multiple of the cross-entropy on the data's own tokens.", least=0)

    def __post_init__(self) -> None:
        require(self.teacher_path, "No teacher is named: set distill.teacher_path to a model's folder or hub name.")


@dataclass
class RLOptions:
    """Holds `rl`: rewards, sampling, tools and the policy loss."""

    algorithm: Literal["grpo", "rloo"] = key(
        "grpo", "rloo has one ratio for each completion, and the KL in the reward."
    )
    rewards: list[str] = key(
        [],
        "Each is numeric_answer, math_answer, exact_match, format, a reward model, or file.py:function.",
    )
    reward_weights: list[float] = key([], "One for each reward; unset means 1 each.")
    format_pattern: str | None = key(None, "For the format reward: a regular expression to find in the last turn.")
    num_generations: int = key(8, "Completions of each prompt.", least=2, most=2**14)
    max_completion_length: int = key(
        512, "Tokens in a completion, over all turns, with tools' results.", least=1, most=MOST_LENGTH
    )
    temperature: float = key(1.0, "Of sampling, and of every log-probability; 0 takes the likeliest token.", least=0)
    beta: float = key(0.0, "Weight of the KL from the starting policy; 0 needs no reference model.", least=0)
    num_iterations: int = key(1, "Updates on each sampled batch.", least=1, most=1000)
    epsilon: float = key(0.2, "From the second update on, how far the ratio may move from 1.", above=0, most=HUGE)
    epsilon_high: float | None = key(None, "Another limit for moving up; unset means epsilon.", above=0, most=HUGE)
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = key(
        "dapo", "GRPO averages over the step's tokens, over each completion's, or over a fixed length."
    )
    scale_rewards: Literal["group", "batch", "none"] = key("group", "Whose standard deviation GRPO divides by.")
    tools: list[str] = key([], "What the model may call: each is calculator, file.py:function or module:function.")
    max_tool_turns: int = key(4, "Rounds of tool results in a completion.", least=1)
    tool_timeout_seconds: float = key(10.0, "After this long, a call's result is an error.", above=0, most=1000)
    sampling_batch_size: int = key(64, "Completions that a rank samples at once, in whole groups.", "free", least=1)
    log_prompts: int = key(1, "Prompts of each step whose completions go to completions.jsonl.", "free", least=0)
    environment: str | None = key(
        None, "file.py:Class or module:Class. Each rollout gets an object of it, whose methods are tools."
    )
    importance_sampling_level: Literal["token", "sequence"] = key(
        "token", "GRPO's ratio is each token's own, or the geometric mean of its completion's."
    )
    mask_truncated_completions: bool = key(False, "Learn nothing from completions that ran out of tokens.")
    teacher_path: str | None = key(
        None, "Adds this model's log-probability, less the policy's, to each sampled token's advantage.", "content"
    )
    teacher_weight: float = key(1.0, "Weight of that term.", above=0, most=HUGE)
    engine: Literal["torch", "vllm"] = key("torch", "What samples the completions. vllm needs that package.")
    vllm_gpu_memory_utilization: float = key(
        0.3, "The share of each GPU that vLLM takes while it samples.", "free", above=0, below=1
    )
    vllm_importance_sampling_clip_max: float = key(
        3.0, "The largest weight that corrects for vLLM's probabilities.", least=1, most=HUGE
    )
    vllm_max_logprob_gap: float | None = key(
        None, "A larger gap on the first step stops the run; unset means 0.01 in fp32, or else 0.2.", "free", above=0
    )

    @property
    def scoring_temperature(self) -> float:
        """The temperature of log-probabilities, which is 1 when sampling is greedy."""
        return self.temperature or 1.0

    @property
    def groups_at_once(self) -> int:
        """How many prompts' groups make one of the sampler's batches."""
        return max(1, self.sampling_batch_size // self.num_generations)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def kl_in_loss(self) -> bool:
        return self.algorithm == "grpo" and self.beta > 0

    def __post_init__(self) -> None:
        with Mistakes() as mistakes:
            mistakes.require(
                self.rewards or self.environment or self.teacher_path,
                "No reward is named: set rl.rewards, as to [numeric_answer] or [file.py:function]. An rl.environment "
                "or an rl.teacher_path can take its place.",
            )
            mistakes.require(
                len(self.reward_weights) in (0, len(self.rewards)),
                f"rl.reward_weights has {len(self.reward_weights)} entries and rl.rewards has {len(self.rewards)}: "
                "give one weight for each reward.",
            )
            mistakes.require(
                ("format" in self.rewards) == bool(self.format_pattern),
                "rl.format_pattern and the format entry of rl.rewards go together: set both, or neither.",
            )
            if self.algorithm == "rloo":
                for name in ("loss_type", "scale_rewards", "importance_sampling_level"):
                    is_default = getattr(self, name) == getattr(RLOptions, name)
                    mistakes.require(is_default, f"rl.{name} applies to grpo only: leave it out.")
                mistakes.require(
                    not self.teacher_path,
                    "rl.teacher_path gives each token an advantage, and rloo has one for a completion: use grpo.",
                )
            try:
                re.compile(self.format_pattern or "")
            except re.error as error:
                raise UserError(f"rl.format_pattern is not a regular expression: {error}.") from None


@dataclass
class DistillConfig(Config):
    """Holds the recipe of `train_distill.py`, which reads data as `train_text.py` does."""

    task: ClassVar[str] = "distill"

    distill: DistillOptions = field(default_factory=DistillOptions)


@dataclass
class _AlignmentConfig(Config):
    """Refuses the keys that only apply to training on text."""

    def check_task(self, mistakes: Mistakes) -> None:
        data = self.data
        mistakes.require(data.data_type != "tokenized", "This task reads text or messages: set data.data_type to auto.")
        mistakes.require(data.isolate_documents, "data.isolate_documents applies to train_text.py only: leave it true.")
        mistakes.require(data.train_on == "assistant", "data.train_on applies to train_text.py only: leave it out.")
        mistakes.require(
            not self.train.z_loss, "train.z_loss applies to train_text.py and train_distill.py: leave it out."
        )
        mistakes.require(not self.model.lora.dropout, "Dropout is off in this task: set model.lora.dropout to 0.")

    def switched_off(self) -> dict[str, str]:
        reasons = super().switched_off() | {"data.packing": "this task never packs"}
        for name, value in self.model.model_config.items():
            if value and name.endswith(("dropout", "pdrop")):
                reasons[f"model.model_config.{name}"] = "dropout is off in this task, and only the export gets it"
        return reasons


@dataclass
class _PairConfig(_AlignmentConfig):
    """Is the base of the tasks that read a chosen and a rejected answer."""

    def check_task(self, mistakes: Mistakes) -> None:
        super().check_task(mistakes)
        mistakes.require(
            len(self.data.text_keys) in (0, 2, 3),
            "For pairs, data.text_keys is [prompt,chosen,rejected], or the last two.",
        )


@dataclass
class DPOConfig(_PairConfig):
    """Holds the recipe of `train_dpo.py`."""

    task: ClassVar[str] = "dpo"
    defaults: ClassVar[dict[str, Any]] = {"train.optimizer.lr": 1e-6}

    dpo: DPOOptions = field(default_factory=DPOOptions)


@dataclass
class RewardConfig(_PairConfig):
    """Holds the recipe of `train_reward.py`."""

    task: ClassVar[str] = "reward"
    defaults: ClassVar[dict[str, Any]] = {"train.optimizer.lr": 1e-4}

    reward: RewardOptions = field(default_factory=RewardOptions)

    def check_task(self, mistakes: Mistakes) -> None:
        super().check_task(mistakes)
        mistakes.require(
            not self.train.writes_samples,
            "A reward model writes no text: leave train.sample_prompts and train.sample_eval_rows out.",
        )


@dataclass
class RLConfig(_AlignmentConfig):
    """Holds the recipe of `train_rl.py`."""

    task: ClassVar[str] = "rl"
    # A forward pass that holds a whole group computes its prompt once.
    defaults: ClassVar[dict[str, Any]] = {"train.optimizer.lr": 1e-6, "train.micro_batch_size": 8}

    rl: RLOptions = field(default_factory=RLOptions)

    def check_task(self, mistakes: Mistakes) -> None:
        super().check_task(mistakes)
        mistakes.require(len(self.data.text_keys) <= 1, "For RL, data.text_keys names one column: the prompt's.")
        if self.rl.engine == "vllm":
            mistakes.require(
                not self.train.bitwise, "train.bitwise can't fix the order of vLLM's sums: set rl.engine to torch."
            )
            mistakes.require(
                not self.model.lora.quantize,
                "vLLM takes merged weights, which model.lora.quantize doesn't hold: set rl.engine to torch.",
            )

    @property
    def watched_metric(self) -> str:
        return "reward" if self.rl.rewards or self.rl.environment else "teacher_kl"

    def named_code(self) -> dict[str, list[str]]:
        environments = [self.rl.environment] if self.rl.environment else []
        named = {"rl.rewards": self.rl.rewards, "rl.tools": self.rl.tools, "rl.environment": environments}
        return super().named_code() | named

    def named_models(self) -> dict[str, list[str]]:
        return {"rl.rewards": self.rl.rewards}

    def bitwise_conditions(self) -> dict[str, object]:
        return {"rl.sampling_batch_size": self.rl.groups_at_once * self.rl.num_generations}

    def switched_off(self) -> dict[str, str]:
        reasons = super().switched_off()
        if self.rl.num_iterations == 1:
            reasons["rl.epsilon"] = "rl.num_iterations is 1"
            reasons["rl.importance_sampling_level"] = "rl.num_iterations is 1"
        if self.rl.max_completion_length >= self.data.max_seq_len and self.rl.loss_type != "dr_grpo":
            reasons["rl.max_completion_length"] = "data.max_seq_len ends a completion sooner"
        if not self.rl.has_tools:
            reasons["rl.max_tool_turns"] = "rl.tools is empty"
            reasons["rl.tool_timeout"] = "rl.tools is empty"
        if not self.rl.teacher_path:
            reasons["rl.teacher_weight"] = "rl.teacher_path is unset"
        if self.rl.engine != "vllm":
            reasons["rl.vllm_"] = "rl.engine is torch"
        if not self.rl.rewards and not self.rl.environment:
            reasons["rl.scale_rewards"] = "there are no rewards"
        return reasons


TASKS: dict[str, type[Config]] = {
    schema.task: schema for schema in (Config, DistillConfig, DPOConfig, RewardConfig, RLConfig)
}
