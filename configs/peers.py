"""The keys of VeOmni, TRL and axolotl beside ours. migration.py acts on this table, and docs/migrating.md shows it."""

from dataclasses import dataclass, field
from typing import Literal

# What becomes of a key of VeOmni's:
#   translated: it sets ours.
#   unneeded: it can't change the result, and is passed over.
#   differs: it is passed over, with a warning.
#   refused: it would change the result, and is an error.
Fate = Literal["translated", "unneeded", "differs", "refused"]


@dataclass(frozen=True)
class Entry:
    """One meaning, and its names. Several are parted by spaces, and one that ends in a dot is a whole section."""

    ours: str = ""
    veomni: str = ""
    hf: str = ""  # the names that TRL and axolotl both have, most of them from transformers' Trainer
    trl: str = ""
    axolotl: str = ""
    note: str = ""
    fate: Fate = "translated"
    values: dict[str, str] = field(default_factory=dict)  # ours for each of VeOmni's that differs
    idle: str = ""  # the values with which VeOmni's key does nothing, and so is unneeded


_FSDP = "train.accelerator.fsdp_config."
_OPTIMIZER = "train.optimizer."
_CHECKPOINT = "train.checkpoint."

ENTRIES = [
    # The model.
    Entry("model.model_path", trl="model_name_or_path", axolotl="base_model"),
    Entry("model.revision", trl="model_revision", axolotl="revision_of_model"),
    Entry("model.tokenizer_path", axolotl="tokenizer_config"),
    Entry("model.model_config", axolotl="overrides_of_model_config model_config"),
    Entry("model.trust_remote_code", hf="trust_remote_code"),
    Entry("model.add_special_tokens", axolotl="tokens"),
    Entry("model.lora.enable", "train.train_architecture", trl="use_peft", axolotl="adapter",
          values={"full": "false", "lora": "true"}),
    Entry("model.lora.rank", "model.lora_rank", hf="lora_r"),
    Entry("model.lora.alpha", "model.lora_alpha", hf="lora_alpha"),
    Entry("model.lora.dropout", hf="lora_dropout"),
    Entry("model.lora.target_modules", hf="lora_target_modules", axolotl="lora_target_linear"),
    Entry("model.lora.adapter_path", axolotl="lora_model_dir"),
    Entry("model.lora.quantize", hf="load_in_4bit", trl="bnb_4bit_quant_type", note="its value is nf4"),
    # The data.
    Entry("data.train_path", trl="dataset_name", hf="datasets", note="for the hub, write hf://datasets/OWNER/NAME"),
    Entry("data.subset", trl="dataset_config"),
    Entry("data.split", trl="dataset_train_split"),
    Entry("data.eval_path", axolotl="test_datasets"),
    Entry("data.eval_split", trl="dataset_test_split"),
    Entry("data.eval_fraction", axolotl="val_set_size", note="a share, never a number of rows"),
    Entry("data.text_keys", trl="dataset_text_field"),
    Entry("data.chat_template", trl="chat_template_path", axolotl="chat_template chat_template_jinja",
          values={"default": "null"}, note="chatml, or a Jinja file"),
    Entry("data.chat_template_kwargs", hf="chat_template_kwargs"),
    Entry("data.max_seq_len", trl="max_length max_seq_length", axolotl="sequence_len"),
    Entry("data.packing", "train.dyn_bsz", trl="packing", axolotl="sample_packing"),
    Entry("data.shuffle", trl="shuffle_dataset", axolotl="shuffle_merged_datasets"),
    Entry("data.train_on", trl="assistant_only_loss completion_only_loss", axolotl="train_on_inputs roles_to_train",
          note="assistant, last_turn or all"),
    # The run.
    Entry("train.micro_batch_size", trl="per_device_train_batch_size", axolotl="micro_batch_size"),
    Entry("train.global_batch_size", hf="gradient_accumulation_steps",
          note="multiply by the micro-batch size and the GPUs"),
    Entry("train.pad_to_length", axolotl="pad_to_sequence_len"),
    Entry("train.num_train_epochs", trl="num_train_epochs", axolotl="num_epochs"),
    Entry("train.max_steps", hf="max_steps"),
    Entry("train.seed", hf="seed", trl="data_seed"),
    Entry("train.enable_full_determinism", trl="full_determinism"),
    Entry("train.precision", f"{_FSDP}mixed_precision.enable train.enable_mixed_precision", hf="bf16 fp16",
          trl="dtype torch_dtype", values={"true": "auto", "false": "fp32"}, note="auto, bf16 or fp32"),
    Entry("train.eval_steps", hf="eval_steps eval_strategy", axolotl="evals_per_epoch", note="in steps"),
    Entry("train.eval_at_start", trl="eval_on_start"),
    Entry("train.early_stopping_patience", axolotl="early_stopping_patience"),
    Entry("train.sample_eval_rows", axolotl="eval_table_size"),
    Entry("train.sample_max_new_tokens", axolotl="eval_max_new_tokens"),
    Entry("train.timeout_minutes", hf="ddp_timeout", note="in minutes"),
    # The optimizer.
    Entry(_OPTIMIZER, "model.optimizer."),
    Entry(_OPTIMIZER + "type", "train.optimizer", trl="optim", axolotl="optimizer", note="adamw or muon"),
    Entry(_OPTIMIZER + "lr", "train.lr", hf="learning_rate"),
    Entry(_OPTIMIZER + "lr_min", "train.lr_min", axolotl="cosine_min_lr_ratio", note="a rate, not a share"),
    Entry(_OPTIMIZER + "lr_decay_style", "train.lr_decay_style", trl="lr_scheduler_type", axolotl="lr_scheduler"),
    Entry(_OPTIMIZER + "lr_decay_ratio", hf="lr_scheduler_kwargs", note="for wsd; see also lr_min"),
    Entry(_OPTIMIZER + "lr_warmup_ratio", "train.lr_warmup_ratio", hf="warmup_ratio"),
    Entry(_OPTIMIZER + "lr_warmup_steps", hf="warmup_steps"),
    Entry(_OPTIMIZER + "weight_decay", "train.weight_decay", hf="weight_decay"),
    Entry(_OPTIMIZER + "betas", hf="adam_beta1 adam_beta2"),
    Entry(_OPTIMIZER + "eps", hf="adam_epsilon"),
    Entry(_OPTIMIZER + "max_grad_norm", "train.max_grad_norm", hf="max_grad_norm"),
    Entry(_OPTIMIZER + "lr_scales", axolotl="embedding_lr_scale lr_groups unfrozen_parameters"),
    # The layout.
    Entry("train.gradient_checkpointing.", "model.accelerator.gradient_checkpointing."),
    Entry("train.gradient_checkpointing.enable", "train.enable_gradient_checkpointing", hf="gradient_checkpointing"),
    Entry("train.torch_compile.", "model.accelerator.torch_compile."),
    Entry("train.torch_compile.enable", "train.enable_compile", hf="torch_compile"),
    Entry("train.accelerator.", "model.accelerator."),
    Entry(_FSDP + "fsdp_mode", "train.data_parallel_mode", hf="fsdp fsdp_config deepspeed", axolotl="fsdp_version",
          values={"fsdp1": "fsdp2"}, note="ZeRO-3 is the default"),
    Entry(_FSDP + "reshard_after_forward", f"{_FSDP}full_shard train.enable_full_shard"),
    Entry(_FSDP + "offload", "train.enable_fsdp_offload"),
    Entry("train.accelerator.dp_replicate_size", "train.data_parallel_replicate_size", axolotl="dp_replicate_size",
          values={"-1": "1"}),
    Entry("train.accelerator.ulysses_size", "train.ulysses_parallel_size", axolotl="context_parallel_size"),
    Entry("train.accelerator.ep_size", "train.expert_parallel_size"),
    # Saving and logs.
    Entry(_CHECKPOINT + "output_dir", "train.output_dir", hf="output_dir"),
    Entry(_CHECKPOINT + "save_steps", "train.save_steps", hf="save_steps save_strategy", axolotl="saves_per_epoch",
          note="in steps"),
    Entry(_CHECKPOINT + "keep_last", hf="save_total_limit"),
    Entry(_CHECKPOINT + "keep_best", hf="load_best_model_at_end metric_for_best_model greater_is_better",
          note="a metric, such as eval_loss"),
    Entry(_CHECKPOINT + "save_hf_weights", "train.save_hf_weights"),
    Entry(_CHECKPOINT + "load_path", "train.load_checkpoint_path", hf="resume_from_checkpoint",
          axolotl="auto_resume_from_checkpoints", note="the same command resumes by itself"),
    Entry("train.wandb.enable", "train.use_wandb", trl="report_to", axolotl="use_wandb"),
    Entry("train.wandb.project", "train.wandb_project", axolotl="wandb_project"),
    Entry("train.wandb.name", "train.wandb_name", trl="run_name", axolotl="wandb_name"),
    Entry("train.tensorboard.enable", axolotl="use_tensorboard"),
    # The other tasks.
    Entry("distill.teacher_path", trl="teacher_model_name_or_path"),
    Entry("dpo.beta", trl="beta", axolotl="rl_beta", note="in GRPO and RLOO, rl.beta"),
    Entry("dpo.loss_type", trl="loss_type", note="in GRPO, rl.loss_type"),
    Entry("dpo.label_smoothing", trl="label_smoothing", axolotl="dpo_label_smoothing"),
    Entry("reward.center_coefficient", hf="center_rewards_coefficient"),
    Entry("rl.", axolotl="trl", note="its keys have TRL's names"),
    Entry("rl.rewards", trl="reward_funcs reward_model_name_or_path"),
    Entry("rl.environment", trl="environment_factory", note="named as file.py:Class"),
    Entry("rl.engine", trl="use_vllm", note="vllm is always colocated"),
    Entry("rl.max_tool_turns", trl="max_tool_calling_iterations"),
    *(
        Entry(f"rl.{name}", trl=name)
        for name in ("reward_weights", "num_generations", "max_completion_length", "temperature", "num_iterations",
                     "epsilon", "epsilon_high", "scale_rewards", "tools", "mask_truncated_completions",
                     "importance_sampling_level", "vllm_gpu_memory_utilization", "vllm_importance_sampling_clip_max")
    ),
    # What isotrain does by itself.
    Entry(fate="unneeded", note="start-up chooses the kernels, and checks them",
          veomni="model.ops_implementation. model.attn_implementation model.moe_implementation", hf="tf32",
          trl="attn_implementation use_liger_kernel padding_free", axolotl="flash_attention sdp_attention plugins"),
    Entry(fate="unneeded", note="the model's config says what it is, and each rank loads its own shards",
          veomni="train.init_device train.accelerator.init_device", axolotl="model_type tokenizer_type"),
    Entry(fate="unneeded", note="data is streamed and packed as it is read",
          veomni="data.dyn_bsz_buffer_size train.dyn_bsz_buffer_size train.dyn_bsz_runtime train.rmpad "
          "train.rmpad_with_pos_ids data.datasets_type data.dataloader. data.dataloader_type data.num_workers",
          hf="dataloader_num_workers group_by_length remove_unused_columns",
          trl="dataset_num_proc dataset_streaming per_device_eval_batch_size",
          axolotl="dataset_prepared_path eval_batch_size eval_sample_packing"),
    Entry(fate="unneeded", note="the shards and their prefetching follow from the ranks",
          veomni=f"train.accelerator.dp_shard_size train.data_parallel_shard_size {_FSDP}forward_prefetch"),
    Entry(fate="unneeded", note="activations stay on the device; to save memory, use train.gradient_checkpointing",
          veomni="train.accelerator.offload. train.accelerator.offload_config. train.enable_activation_offload",
          hf="activation_offloading"),
    Entry(fate="unneeded", note="recomputation and freeing memory need no settings",
          veomni="train.empty_cache_steps train.gc_steps train.gradient_checkpointing.enable_reentrant",
          hf="gradient_checkpointing_kwargs"),
    Entry(fate="unneeded", note="there is one format, saved every train.checkpoint.save_steps and at the end",
          veomni=f"{_CHECKPOINT}manager {_CHECKPOINT}save_epochs train.ckpt_manager train.save_epochs"),
    Entry(fate="unneeded", note="every step is logged", hf="logging_steps", trl="logging_strategy"),
    # What it does in another way, or not at all.
    Entry(fate="differs", note="the batch has its full size from the first step", idle="0 0.0",
          veomni="train.bsz_warmup_ratio train.bsz_warmup_init_mbtoken"),
    Entry(fate="differs", veomni="data.train_size",
          note="an epoch is all of the data, whatever its size; to end after so many tokens, set train.max_tokens"),
    Entry(fate="refused", note="there is no tensor or pipeline parallelism: remove it", idle="1",
          veomni="train.accelerator.tp_size train.accelerator.pp_size "
          "train.tensor_parallel_size train.pipeline_parallel_size",
          axolotl="tensor_parallel_size"),
    Entry(fate="refused", note="set train.accelerator.ulysses_size instead", idle="1",
          veomni="train.accelerator.cp_size train.context_parallel_size"),
    Entry(fate="refused", note="a warm-up starts at zero: remove it", idle="0 0.0",
          veomni=f"{_OPTIMIZER}lr_start train.lr_start"),
    Entry(fate="refused", note="norms and biases get no weight decay, and all else does: remove it",
          veomni=f"{_OPTIMIZER}no_decay_modules {_OPTIMIZER}no_decay_params"),
    Entry(fate="refused", note="set train.precision instead; gradients are reduced in fp32",
          veomni=f"{_FSDP}mixed_precision."),
    Entry(fate="refused", note="set model.lora.enable, and its rank, alpha and target_modules",
          veomni="model.lora_config. model.lora_target_modules"),
    Entry(fate="refused", note="the embedding and the head train by themselves when tokens are added",
          hf="lora_modules_to_save"),
    Entry(fate="refused", note="nf4 is the only quantisation", hf="load_in_8bit", trl="use_bnb_nested_quant"),
    Entry(fate="refused", note="the template decides where a turn ends, and padding needs no token",
          trl="eos_token pad_token", axolotl="special_tokens eot_tokens"),
    Entry(fate="refused", note="upload the export with `hf upload`", hf="hub_model_id", trl="push_to_hub"),
    Entry(fate="refused", note="each task has its own script, such as train_dpo.py", axolotl="rl reward_model"),
]  # fmt: skip
