"""Declares every key of a recipe: its type, default, meaning and range, and whether a resumed run may change it."""

import datetime
import math
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from isotrain.common.errors import Mistakes, UserError, brief, suggestion
from isotrain.configs.keys import key

if TYPE_CHECKING:
    from isotrain.configs.options.goals import Goal

# These limits are far above any real run's sizes. They turn a slip of the hand into a message.
_MOST_ROWS = 2**17
MOST_LENGTH = 2**24
_MOST_STEPS = 10**12
_MOST_FACTOR = 10**6
_MOST_LAYERS = 2000
HUGE = 10**18


def require(condition: object, message: str) -> None:
    """Stops with `message`, as a mistake of the user's, unless `condition` holds."""
    if not condition:
        raise UserError(message)


@dataclass
class LoraConfig:
    """Holds `model.lora`: low-rank adapters in place of full fine-tuning."""

    enable: bool = key(False, "Train low-rank adapters and freeze the rest.", "fixed")
    rank: int = key(16, "The adapters' rank.", "fixed", least=1, most=2**14)
    alpha: float = key(32.0, "Their output is scaled by alpha / rank.", "fixed", above=0, most=_MOST_FACTOR)
    dropout: float = key(0.0, "Dropout on their input.", least=0, below=1)
    target_modules: list[str] = key(["all-linear"], "Names of the layers to adapt, such as [q_proj,v_proj].", "fixed")
    adapter_path: str | None = key(
        None, "Go on training this peft adapter; its own rank, alpha and targets apply.", "content"
    )
    quantize: Literal["nf4"] | None = key(None, "QLoRA: hold the blocks' frozen linear layers in 4 bits.", "fixed")

    def __post_init__(self) -> None:
        with Mistakes() as mistakes:
            mistakes.require(
                self.enable or not self.adapter_path, "model.lora.adapter_path needs model.lora.enable true."
            )
            mistakes.require(
                self.target_modules, "model.lora.target_modules is empty: name some layers, or all-linear."
            )


class AtRevision(str):
    """A hub model's name that knows its `model.revision`, so that whoever loads by that name gets that revision."""

    revision: str = "main"


@dataclass
class ModelConfig:
    """Holds `model`: where the model and its tokenizer come from."""

    model_path: str | None = key(None, "Folder or hub name of a model with weights.", "content")
    config_path: str | None = key(None, "Instead of model_path: a model's config, for random weights.", "content")
    model_config: dict[str, Any] = key({}, "Fields that override the model's config, such as rope_scaling.factor.")
    tokenizer_path: str | None = key(
        None, "Folder or hub name of the tokenizer; unset means the adapter's, or else the model's.", "content"
    )
    trust_remote_code: bool = key(
        False, "Run Python code that comes with the model or the tokenizer.", "free", dangerous=True
    )
    lora: LoraConfig = field(default_factory=LoraConfig)
    revision: str | None = key(None, "A branch, tag or commit of the model on the hub; unset means main.", "content")
    add_special_tokens: list[str] = key([], "Tokens to add to the tokenizer, with embedding rows that train.", "fixed")

    @property
    def source(self) -> str:
        """The folder or hub name that the model's config is read from."""
        return self.model_path or self.config_path or ""

    def __post_init__(self) -> None:
        with Mistakes() as mistakes:
            mistakes.require(
                self.source, "No model is named: set model.model_path, or model.config_path for random weights."
            )
            for name, value in self.model_config.items():  # layers are built one by one, so only time would run out
                if re.search(r"\b(n|num)_(hidden_)?layers?$", name):
                    mistakes.require(
                        isinstance(value, int) and 0 <= value <= _MOST_LAYERS,
                        f"model.model_config.{name} must be a whole number up to {_MOST_LAYERS:,}, not {brief(value)}.",
                    )
            mistakes.require(
                all(token.strip() for token in self.add_special_tokens),
                "model.add_special_tokens has an entry that is only white space. Remove it.",
            )
            if self.revision:
                self._attach_revision(self.revision)

    def _attach_revision(self, revision: str) -> None:
        require(
            re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision),
            f"model.revision must be a branch, a tag or a commit, not {brief(revision)}.",
        )
        source = self.source
        for name in ("model_path", "config_path", "tokenizer_path"):
            path = getattr(self, name)
            if path == source and not isinstance(path, AtRevision):
                path = AtRevision(path)
                path.revision = revision
                setattr(self, name, path)


@dataclass
class DataConfig:
    """Holds `data`: which files are read, and how their rows become tokens."""

    train_path: list[str] = key([], "File, folder, glob or URL, or a list of them.", "content")
    eval_path: list[str] = key([], "The same, for evaluation; each entry is also reported by name.", "free")
    subset: str | None = key(None, "Which subset of a hub or saved data set to read.", "content")
    split: str = key("train", "Which split train_path reads, where it holds several.", "content")
    eval_split: str | None = key(None, "Which split eval_path reads; unset means validation, or else test.", "free")
    weights: list[float] = key([], "Shares of a mix, one for each entry of train_path.", "stream", above=0)
    weights_by: Literal["rows", "tokens"] = key("rows", "What the weights are shares of.", "stream")
    data_type: Literal["auto", "plaintext", "conversation", "prompt_completion", "tokenized"] = key(
        "auto", "How rows are read; auto goes by their columns.", "stream"
    )
    text_keys: list[str] = key([], "The column or columns to read; unset or auto means the usual names.", "stream")
    transform: str | None = key(
        None, "A function (file.py:name) from a dict of a row's columns to a row, or to None, which drops it.", "stream"
    )
    text_unit: Literal["line", "paragraph", "file"] = key("line", "What one document is in a .txt file.", "stream")
    chat_template: str | None = key(
        None,
        "chatml, or a Jinja file; unset means the tokenizer's, or chatml if it has none. auto also takes chatml if the "
        "tokenizer's can't render the data.",
        "content",
    )
    chat_template_kwargs: dict[str, Any] = key(
        {}, "Variables of the template, such as enable_thinking; a row's column of this name overrides them.", "stream"
    )
    template_date: str | None = key(
        None, "The date (YYYY-MM-DD) for templates that print one; unset means the day the run began.", "stream"
    )
    train_on: Literal["assistant", "last_turn", "all"] = key(
        "assistant", "What carries loss in a chat: every assistant turn, the last one, or all tokens.", "stream"
    )
    max_seq_len: int = key(
        2048,
        "Tokens in a packed row; for pairs and in RL, in a prompt plus one answer.",
        "stream",
        least=2,
        most=MOST_LENGTH,
    )
    packing: bool = key(
        True, "Fill each packed row with several samples. Pairs and RL's prompts are never packed.", "stream"
    )
    isolate_documents: bool = key(True, "false lets attention run across the documents of a row.")
    shuffle: bool = key(True, "false reads the files in order, giving their rows to the lanes in turn.", "stream")
    skip_bad_rows: bool = key(False, "Skip and count broken rows instead of stopping at the first.", dangerous=True)
    eval_fraction: float = key(
        0.0,
        "The share of train_path's rows that is held out for evaluation, by a hash of their text.",
        "stream",
        least=0,
        below=1,
    )

    @property
    def has_eval_sets(self) -> bool:
        return bool(self.eval_path or self.eval_fraction)

    def __post_init__(self) -> None:
        if self.text_keys == ["auto"]:
            self.text_keys = []
        with Mistakes() as mistakes:
            mistakes.require(self.train_path, "No data is named: set data.train_path to a file, folder, glob or URL.")
            mistakes.require(
                len(self.weights) in (0, len(self.train_path)),
                f"data.weights has {len(self.weights)} entries and data.train_path has {len(self.train_path)}: "
                "give one weight for each path.",
            )
            for name, split in [("data.split", self.split), ("data.eval_split", self.eval_split)]:
                mistakes.require(
                    not re.search(r"[\[+]", split or ""),
                    f"{name} takes one split's name, so {brief(split)} can't slice or join. To train on a part, "
                    "set train.num_train_epochs to a fraction. To join splits, list their files.",
                )
            try:
                datetime.date.fromisoformat(self.template_date or "2000-01-01")
            except ValueError:
                raise UserError(f"data.template_date must look like 2025-01-31, not {self.template_date!r}.") from None


class LrScale(NamedTuple):
    """An entry of `train.optimizer.lr_scales`: a factor for the parameters whose name holds the text."""

    text: str
    factor: float

    def __str__(self) -> str:
        return f"{self.text}={self.factor:g}"


def parse_lr_scales(entries: list[str]) -> list[LrScale]:
    scales = []
    for entry in entries:
        text, _, number = entry.rpartition("=")
        try:
            factor = float(number)
        except ValueError:
            factor = math.nan
        require(
            text.strip() and 0 <= factor <= _MOST_FACTOR,
            f"train.optimizer.lr_scales: {brief(entry)} is not TEXT=FACTOR, with a factor from 0 to a million. "
            "It looks like [embed_tokens=0.1,layers.0.=0].",
        )
        scales.append(LrScale(text.strip(), factor))
    return scales


_OPTIMIZER_CHOICES = {"type": ["adamw", "muon"], "lr_decay_style": ["constant", "linear", "cosine", "wsd"]}


@dataclass
class OptimizerConfig:
    """Holds `train.optimizer`: the optimizer, its schedule and gradient clipping."""

    type: str = key(
        "adamw",
        "adamw; muon, for hidden matrices, with AdamW for the rest; or a class, such as torch.optim:NAdam.",
        "fixed",
    )
    lr: float = key(5e-5, "Peak learning rate.", least=0, most=_MOST_FACTOR)
    lr_min: float = key(0.0, "Learning rate at the end of the decay.", least=0)
    lr_decay_style: str = key(
        "cosine",
        "The schedule after warm-up: constant; linear; cosine; wsd, which holds the peak and then falls linearly; or "
        "a function (file.py:name) from progress, 0 to 1, to a factor of the peak rate.",
    )
    lr_decay_ratio: float = key(
        0.2, "For wsd: the share of the run, less its warm-up, spent decaying.", least=0, most=1
    )
    lr_warmup_ratio: float = key(0.0, "Share of the run spent warming up.", least=0, most=1)
    lr_warmup_steps: int = key(0, "Instead of lr_warmup_ratio: steps spent warming up.", least=0, most=_MOST_STEPS)
    weight_decay: float = key(
        0.0, "Weight decay of matrices only: decoupled, or as a class in `type` applies it.", least=0
    )
    betas: list[float] = key([0.9, 0.95], "Adam's two decay rates, also for a class that takes them.", least=0, below=1)
    eps: float = key(1e-8, "Adam's epsilon, also for a class that takes it.", above=0)
    max_grad_norm: float = key(1.0, "Gradients are clipped to this norm; 0 turns clipping off.", least=0)
    lr_scales: list[str] = key(
        [],
        "Such as [embed_tokens=0.1,layers.0.=0]: factors of the rate, for parameters whose name holds the text. "
        "The last match counts. 0 freezes, which a resumed run can't change.",
    )

    def __post_init__(self) -> None:
        with Mistakes() as mistakes:
            for name, choices in _OPTIMIZER_CHOICES.items():
                value = getattr(self, name)
                mistakes.require(
                    value in choices or ":" in value,
                    f"train.optimizer.{name} must be {', '.join(choices)}, or file.py:name or module:name, not "
                    f"{brief(value)}.{suggestion(value, choices)}",
                )
            for entry in self.lr_scales:
                with mistakes.catching():
                    parse_lr_scales([entry])
            mistakes.require(len(self.betas) == 2, "train.optimizer.betas takes two numbers, such as [0.9,0.95].")
            mistakes.require(
                self.lr_min <= self.lr, f"train.optimizer.lr_min ({self.lr_min}) must not exceed lr ({self.lr})."
            )


@dataclass
class GradientCheckpointingConfig:
    """Holds `train.gradient_checkpointing`, which trades time for memory."""

    enable: bool = key(False, "Recompute each block's activations in the backward pass, to save memory.", "free")
    selective: bool = key(False, "With enable: keep matmuls and attention, and recompute the rest.", "free")


@dataclass
class CompileConfig:
    """Holds `train.torch_compile`."""

    enable: bool | None = key(
        None, "Compile each block and the output head; unset means on a GPU, for models that can be packed.", "free"
    )


@dataclass
class ProfileConfig:
    """Holds `train.profile`: which steps are traced."""

    enable: bool = key(False, "Write a Chrome trace of the first rank to output_dir/trace.json.", "free")
    start_step: int = key(3, "The first step in the trace, counted from this launch.", "free", least=1)
    steps: int = key(1, "How many steps it covers.", "free", least=1)


@dataclass
class FSDPConfig:
    """Holds `train.accelerator.fsdp_config`: what is sharded, and when."""

    fsdp_mode: Literal["fsdp2", "ddp"] = key("fsdp2", "ddp keeps the whole model on every rank.", "free")
    reshard_after_forward: bool = key(True, "true is ZeRO-3; false is ZeRO-2.", "free")
    reshard_after_backward: bool = key(True, "false keeps parameters gathered between micro-batches.", "free")
    offload: bool = key(False, "Keep parameters and moments in host memory.", "free")


@dataclass
class AcceleratorConfig:
    """Holds `train.accelerator`: how the work is laid out over the ranks."""

    fsdp_config: FSDPConfig = field(default_factory=FSDPConfig)
    dp_replicate_size: int = key(1, "HSDP: copies of the model, each sharded over its share of ranks.", "free", least=1)
    ulysses_size: int = key(1, "Ranks that share each row, cutting it along the sequence.", "free", least=1)
    ep_size: int = key(1, "Expert parallelism: ranks that share out each layer's experts.", "free", least=1)

    def __post_init__(self) -> None:
        require(
            self.ep_size == 1 or self.fsdp_config.fsdp_mode != "ddp",
            "train.accelerator.ep_size shares the experts out, where fsdp_mode ddp keeps the whole model on every "
            "rank. Set ep_size to 1, or train.accelerator.fsdp_config.fsdp_mode to fsdp2.",
        )


@dataclass
class CheckpointConfig:
    """Holds `train.checkpoint`: the run's folder, saving, resuming and the export."""

    output_dir: str = key("output", "The run's folder.", "free")
    save_steps: int = key(
        500,
        "Steps between checkpoints, with one more at the end; 0 leaves saving to keep_best.",
        "free",
        least=0,
    )
    keep_last: int = key(3, "How many of the newest checkpoints are kept.", "free", dangerous=True, least=1)
    keep_every: int | None = key(None, "Also save and keep each step that is a multiple of this.", "free", least=1)
    save_async: bool = key(True, "Write checkpoints while training goes on.", "free")
    save_hf_weights: bool = key(True, "Export a Hugging Face folder at the end.", "free")
    export_dtype: Literal["auto", "bf16", "fp16", "fp32"] = key(
        "auto", "Type of the exported weights; auto means the source model's.", "free"
    )
    load_path: str = key(
        "auto", "auto resumes the newest whole checkpoint in output_dir; or a checkpoint's folder.", "free"
    )
    reset_data: bool = key(
        False,
        "With load_path: allow other data or another batch, and count epochs from zero. Sources keep their places.",
        "free",
        dangerous=True,
    )
    reset_schedule: bool = key(
        False,
        "With load_path: the schedule starts anew and spans the rest of the run, as for an anneal.",
        "free",
        dangerous=True,
    )
    overwrite: bool = key(
        False,
        "Start afresh in a used folder. The earlier run's files are deleted once the first step has worked.",
        "free",
        dangerous=True,
    )
    keep_best: str | None = key(
        None, "A metric, such as eval_loss. The step that evaluates best is saved, kept and exported.", "free"
    )

    @property
    def saves(self) -> bool:
        """Whether the run writes any checkpoint."""
        return bool(self.save_steps or self.keep_every or self.keep_best)

    def __post_init__(self) -> None:
        with Mistakes() as mistakes:
            if self.keep_best:
                from isotrain.configs.options.goals import parse_goal

                with mistakes.catching():
                    parse_goal(self.keep_best)
            for name in ("reset_data", "reset_schedule"):
                mistakes.require(
                    not getattr(self, name) or self.load_path != "auto",
                    f"train.checkpoint.{name} needs train.checkpoint.load_path: name the checkpoint to go on from.",
                )


@dataclass
class WandbConfig:
    """Holds `train.wandb`."""

    enable: bool = key(False, "Log to Weights & Biases.", "free")
    project: str | None = key(None, "Its project; unset means WANDB_PROJECT, or else isotrain.", "free")
    name: str | None = key(None, "Its run name; unset means WANDB_NAME, or else the name of output_dir.", "free")


@dataclass
class TensorBoardConfig:
    """Holds `train.tensorboard`."""

    enable: bool = key(False, "Write TensorBoard events to output_dir/runs.", "free")


@dataclass
class TrainConfig:
    """Holds `train`: the size and length of the run, and the sections that every task shares."""

    global_batch_size: int = key(
        8, "Packed rows (or pairs, or RL's prompts) in a step, over all ranks.", "stream", least=1, most=_MOST_ROWS
    )
    micro_batch_size: int = key(
        1,
        "Packed rows (or pairs, or RL's completions) in a forward pass; a part of the layout.",
        "free",
        least=1,
        most=_MOST_ROWS,
    )
    pad_to_length: bool = key(False, "Give every micro-batch one fixed shape; a part of the layout.", "free")
    num_train_epochs: float | None = key(
        None, "Passes over the data; 1 if no other limit is set.", "free", above=0, most=10**9
    )
    max_steps: int | None = key(
        None,
        "Steps in the whole run; whichever limit comes first ends it. 0 only evaluates.",
        "free",
        least=0,
        most=_MOST_STEPS,
    )
    max_tokens: int | None = key(
        None,
        "Tokens in the whole run, such as 2.6e9; it ends with the step that reaches them.",
        "free",
        least=1,
        most=HUGE,
    )
    time_limit_minutes: float | None = key(None, "Save and stop this long after the launch.", "free", above=0)
    timeout_minutes: float = key(30.0, "How long a rank waits for the others.", "free", above=0, most=10_000)
    seed: int = key(42, "Seed of the data order, initial weights, dropout and RL's sampling.", "stream", least=0)
    enable_full_determinism: bool = key(False, "Repeat bit for bit on one layout, or raise an error.", "free")
    precision: Literal["auto", "bf16", "fp32"] = key(
        "auto", "Type of the arithmetic; auto is bf16 where it is fast. Weights and moments stay fp32.", "free"
    )
    eval_steps: int = key(0, "Steps between evaluations; one also runs at the end.", "free", least=0)
    z_loss: float = key(0.0, "Weight of the squared log of the softmax's normaliser; try 1e-4.", least=0)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    gradient_checkpointing: GradientCheckpointingConfig = field(default_factory=GradientCheckpointingConfig)
    torch_compile: CompileConfig = field(default_factory=CompileConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    accelerator: AcceleratorConfig = field(default_factory=AcceleratorConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    tensorboard: TensorBoardConfig = field(default_factory=TensorBoardConfig)
    eval_at_start: bool = key(False, "Evaluate before the first step too, for a baseline.", "free")
    early_stopping_patience: int | None = key(
        None, "End the run after this many evaluations with no new best.", "free", least=1
    )
    sample_prompts: list[str] = key([], "Questions that the model answers at each evaluation.", "free")
    sample_eval_rows: int = key(
        0, "Also answer the prompts of this many rows of each evaluation set.", "free", least=0, most=1000
    )
    sample_max_new_tokens: int = key(128, "Tokens in each such answer.", "free", least=1, most=MOST_LENGTH)
    bitwise: bool = key(False, "The same bits on any number of ranks. Implies enable_full_determinism.")
    router_bias_rate: float = key(
        0.0, "Step of the bias that balances a DeepSeek-style router; try 1e-3.", least=0, most=1
    )

    def __post_init__(self) -> None:
        """With `bitwise`, refuses the layouts whose sums have an order that can't be chosen."""
        if not self.bitwise:
            return
        accelerator, fsdp = self.accelerator, "--train.accelerator.fsdp_config"
        with Mistakes() as mistakes:
            mistakes.require(
                accelerator.fsdp_config.fsdp_mode != "ddp",
                f"train.bitwise can't fix the order of ddp's sums. The nearest layout is: {fsdp}.fsdp_mode fsdp2 "
                f"{fsdp}.reshard_after_forward false {fsdp}.reshard_after_backward false",
            )
            for size in ("dp_replicate_size", "ulysses_size", "ep_size"):
                mistakes.require(
                    getattr(accelerator, size) == 1,
                    f"train.bitwise can't fix the order of the sums that train.accelerator.{size} splits. "
                    f"The nearest layout is: --train.accelerator.{size} 1",
                )

    @property
    def writes_samples(self) -> bool:
        return bool(self.sample_prompts or self.sample_eval_rows)

    @property
    def only_evaluates(self) -> bool:
        return self.max_steps == 0

    @property
    def epochs(self) -> float | None:
        """The limit on epochs that is in force, if any."""
        if self.num_train_epochs is None and self.max_steps is None and self.max_tokens is None:
            return 1.0
        return self.num_train_epochs


@dataclass
class Config:
    """Holds the recipe of `train_text.py`, and is the base of every other task's.

    To add keys, subclass it as a dataclass. A field whose type is a dataclass is a section, and any other is a key.
    """

    task: ClassVar[str] = "text"  # also the name of the task's own section
    defaults: ClassVar[dict[str, Any]] = {}  # the task's own defaults, by dotted key, where they differ

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)

    recipe_path = ""  # no key: the file that it was loaded from

    def __post_init__(self) -> None:
        with Mistakes() as mistakes:
            lora = self.model.lora
            mistakes.require(lora.enable or not lora.quantize, "model.lora.quantize needs model.lora.enable true.")
            mistakes.require(
                not (lora.enable and self.train.router_bias_rate),
                "train.router_bias_rate changes the base model's routers, which an adapter can't hold. Set it to 0, "
                "or model.lora.enable to false.",
            )
            self._check_evaluation(mistakes)
            self.check_task(mistakes)

    @property
    def watched_metric(self) -> str:
        """What the progress bar shows, and early stopping watches by default."""
        return "loss"

    @property
    def goal(self) -> "Goal | None":
        """The metric by which the run tells its best step, if it needs to."""
        if not self.train.checkpoint.keep_best and not self.train.early_stopping_patience:
            return None
        from isotrain.configs.options.goals import parse_goal

        return parse_goal(self.train.checkpoint.keep_best or f"eval_{self.watched_metric}")

    def _check_evaluation(self, mistakes: Mistakes) -> None:
        """Refuses the keys that need something to evaluate, if there is nothing."""
        train = self.train
        needs = {
            "train.checkpoint.keep_best": train.checkpoint.keep_best,
            "train.early_stopping_patience": train.early_stopping_patience,
            "train.sample_eval_rows": train.sample_eval_rows,
        }
        if not train.sample_prompts:
            needs["train.eval_steps"] = train.eval_steps
            needs["train.eval_at_start"] = train.eval_at_start
            needs["train.max_steps 0"] = train.only_evaluates
        names = [name for name, is_set in needs.items() if is_set]
        mistakes.require(
            self.data.has_eval_sets or not names,
            f"There is nothing to evaluate for {' and '.join(names)}: set data.eval_path or data.eval_fraction, "
            "or turn that off.",
        )

    def named_code(self) -> dict[str, list[str]]:
        """Returns the entries that may name the user's own code, by their key."""
        entries = {f"train.optimizer.{name}": getattr(self.train.optimizer, name) for name in _OPTIMIZER_CHOICES}
        named = {name: [entry] for name, entry in entries.items() if ":" in entry}
        if self.data.transform:
            named["data.transform"] = [self.data.transform]
        return named

    def named_models(self) -> dict[str, list[str]]:
        """Returns the entries, besides the `_path` keys, that may name a model, by their key."""
        return {}

    def bitwise_conditions(self) -> dict[str, object]:
        """Returns the task's own settings that decide a bitwise run's bits."""
        return {}

    def switched_off(self) -> dict[str, str]:
        """Returns the keys that do nothing in this recipe, by the start of their names, each with the reason."""
        lora, data, train, optimizer = self.model.lora, self.data, self.train, self.train.optimizer
        style = optimizer.lr_decay_style
        rules: list[tuple[object, str, str]] = [  # when, which keys, and why
            (not lora.enable, "model.lora.", "model.lora.enable is false"),
            (lora.adapter_path, "model.lora.rank model.lora.alpha model.lora.target", "the adapter has its own"),
            (not data.weights, "data.weights_by", "data.weights is empty"),
            (len(data.weights) == 1, "data.weights", "data.train_path has one entry"),
            (not data.eval_path, "data.eval_split", "data.eval_path is empty"),
            (not data.packing, "data.isolate_documents", "data.packing is false"),
            (style != "wsd", "train.optimizer.lr_decay_ratio", "train.optimizer.lr_decay_style is not wsd"),
            (style == "wsd" and not optimizer.lr_decay_ratio, "train.optimizer.lr_min", "lr_decay_ratio is 0"),
            (style == "constant" or ":" in style, "train.optimizer.lr_min", f"lr_decay_style is {style}"),
            (not train.checkpoint.saves, "train.checkpoint.keep_last train.checkpoint.save_async", "save_steps is 0"),
            (not train.eval_steps, "train.early_stopping_patience", "train.eval_steps is 0"),
            (not (train.eval_steps or train.eval_at_start), "train.checkpoint.keep_best", "train.eval_steps is 0"),
            (not train.writes_samples, "train.sample_max_new_tokens", "no samples are written"),
            (not train.wandb.enable, "train.wandb.", "train.wandb.enable is false"),
            (not train.profile.enable, "train.profile.", "train.profile.enable is false"),
            (not train.gradient_checkpointing.enable, "train.gradient_checkpointing.selective", "enable is false"),
            (
                train.accelerator.fsdp_config.fsdp_mode == "ddp",
                "train.accelerator.fsdp_config.reshard train.accelerator.dp_replicate_size",
                "fsdp_mode is ddp",
            ),
        ]
        return {start: cause for holds, starts, cause in rules if holds for start in starts.split()}

    def check_task(self, mistakes: Mistakes) -> None:
        """Refuses values of the shared keys that this task can't use."""
        columns = len(self.data.text_keys)
        data_type = self.data.data_type
        mistakes.require(
            columns <= 2 or data_type == "plaintext",
            "data.text_keys takes one column, or a prompt's and an answer's. "
            "To join more into one text, set data.data_type to plaintext.",
        )
        mistakes.require(
            columns != 1 or data_type != "prompt_completion",
            "With data.data_type prompt_completion, data.text_keys names two columns: [prompt,completion].",
        )
