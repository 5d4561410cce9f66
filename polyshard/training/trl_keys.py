"""Advice for a run config that has the keys of TRL, transformers' Trainer or PEFT."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.models import SPECS, find_plugins

# Each entry is their keys, separated by spaces, and the advice that follows "unknown key ...; ".
_REPLACED = {
    "output_dir": "use the top-level key out",
    "seed data_seed": "use the top-level key seed, which also sets the order of the data",
    "use_cpu no_cuda": 'use the top-level key device="cpu"',
    "attn_implementation": "the best kernel is chosen, and the top-level key attention forces one",
    "model_name_or_path": "use model.from",
    "model_revision": "use model.revision",
    "model_init_kwargs": "put the fields of the model's config directly in [model]",
    "eos_token": "use model.eos_token_id, which takes the token's id",
    "pad_token": "samples are never padded; only a classifier's model.pad_token_id matters",
    # [lora]
    "use_peft peft_config": "set any key of [lora], such as lora.r=16, to train an adapter",
    "lora_r": "use lora.r",
    "lora_alpha": "use lora.alpha",
    "lora_dropout": "use lora.dropout",
    "lora_target_modules target_modules": "use lora.targets",
    "lora_target_parameters target_parameters": "name the experts' matrices in lora.targets",
    "lora_modules_to_save modules_to_save": "use lora.also_train",
    "use_rslora": "use lora.rslora",
    "load_in_4bit bnb_4bit_quant_type quantization_config quantize quantise": (
        'use lora.quantize="nf4", which holds the frozen matrices in 4 bits'
    ),
    "bnb_4bit_compute_dtype": "use train.precision, to which lora.quantize dequantises",
    # [data]
    "dataset_name": 'use data.path, as in data.path="hf://datasets/ORG/NAME"',
    "dataset_config dataset_train_split": (
        'name its folder or files in data.path, as in data.path="hf://datasets/ORG/NAME/PATH"'
    ),
    "dataset_test_split": "use data.validation, which takes the validation or else the test split",
    "dataset_text_field": 'use data.columns, as in data.columns.text="body"',
    "max_length max_seq_length": "use data.seq_len",
    "max_prompt_length": "use data.seq_len, which limits the whole row",
    "max_completion_length max_new_tokens": (
        "use train.max_completion_length for the answers that GRPO and distillation sample, and "
        "data.seq_len to limit a whole row"
    ),
    "chat_template_kwargs": "give the rows a column called chat_template_kwargs",
    "truncation_mode": 'use data.overlong, whose "truncate" keeps the start of an example',
    "packing eval_packing packing_strategy": "use data.pack, which is true or false for all data",
    "chat_template_path": "use data.chat_template",
    "tokenizer_name_or_path": "use data.tokenizer",
    # [parallel]
    "deepspeed": "use parallel.dp, with the ZeRO stage as parallel.zero",
    "fsdp fsdp_config": "use parallel.dp, with parallel.zero=3 for full sharding",
    "parallelism_config": "use parallel.dp, parallel.tp, parallel.cp and parallel.pp",
    "ddp_timeout": "use parallel.timeout",
    # [train]
    "max_steps": "use train.steps",
    "num_train_epochs": "use train.epochs",
    "per_device_train_batch_size": (
        "use train.micro_batch_size, and set train.batch_size to the whole step's samples: "
        "micro batch x accumulation steps x replicas. For GRPO both count prompts, so divide them "
        "by train.num_generations"
    ),
    "gradient_accumulation_steps": (
        "set train.batch_size to micro batch x accumulation steps x replicas, with the micro "
        "batch as train.micro_batch_size and the replicas as parallel.dp. For GRPO both batches "
        "count prompts, so divide them by train.num_generations"
    ),
    "per_device_eval_batch_size precompute_ref_batch_size": (
        "use train.micro_batch_size, which applies to every forward pass"
    ),
    "auto_find_batch_size": "set train.micro_batch_size; `polyshard plan` shows what fits",
    "learning_rate": "use train.lr",
    "lr_scheduler_type": 'use train.lr_schedule: "cosine", "linear", "constant" or "wsd"',
    "lr_scheduler_kwargs": "use train.min_lr for the rate at which the decay ends",
    "warmup_steps": "use train.warmup_steps, or train.warmup_ratio for a share of all steps",
    "warmup_ratio": "use train.warmup_ratio",
    "optim": 'use train.optimizer: "adamw" or "muon"',
    "optim_args": "use train.betas and train.eps",
    "adam_beta1 adam_beta2": "use train.betas, as in train.betas=[0.9, 0.999]",
    "adam_epsilon": "use train.eps",
    "weight_decay": "use train.weight_decay",
    "max_grad_norm": "use train.clip_norm",
    "label_smoothing_factor label_smoothing": "use train.label_smoothing, which DPO does not have",
    "bf16 bf16_full_eval": 'use train.precision="bf16"',
    "fp16 fp16_full_eval": 'use train.precision="fp16"',
    "dtype torch_dtype": 'use train.precision: "fp32", "bf16" or "fp16"',
    "gradient_checkpointing gradient_checkpointing_kwargs": "use train.recompute=true",
    "activation_offloading": "activations are not offloaded; train.recompute=true saves memory",
    "torch_compile torch_compile_backend torch_compile_mode": "use train.compile=true",
    "router_aux_loss_coef": "set train.balance_loss to it x the number of experts per token",
    "beta": (
        "use train.dpo_beta for DPO, train.kl_coef for GRPO, or train.distill_beta for distillation"
    ),
    "loss_type": 'use train.loss_type, with train.objective="dpo" or "grpo"',
    "save_steps": "use train.save_every, which is a number of steps",
    "save_strategy": "use train.save_every, which is a number of steps, or 0 for the last alone",
    "save_total_limit": "use train.keep",
    "eval_steps": "use train.eval_every, which is a number of steps",
    "eval_strategy evaluation_strategy do_eval": (
        "set data.validation or data.validation_split, and train.eval_every to a number of steps"
    ),
    "early_stopping_patience": "use train.patience",
    "report_to": 'use train.report_to for "wandb" and "mlflow", and train.tensorboard=true',
    "logging_dir": "use train.tensorboard=true, which writes to RUN_FOLDER/tensorboard",
    "run_name": "a tracked run is named after the folder of the top-level key out",
    "project": "set WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME in the environment",
    # GRPO
    "reward_funcs": 'use train.rewards, as in train.rewards=["rewards.py:correct"]',
    "epsilon epsilon_high": "use train.clip_range, as in train.clip_range=[0.2, 0.28]",
    "generation_batch_size steps_per_generation": (
        "use train.batch_size for the prompts that are sampled together, and train.num_iterations "
        "for GRPO's steps on their completions"
    ),
    **{
        key: f'use train.{key}, with train.objective="grpo"'
        for key in (
            "reward_weights",
            "num_generations",
            "num_iterations",
            "scale_rewards",
            "importance_sampling_level",
            "mask_truncated_completions",
        )
    },
    # Distillation
    "teacher_model teacher_model_name_or_path": 'use train.teacher, with train.objective="distill"',
    "teacher_model_revision teacher_model_init_kwargs": (
        "save the teacher as you want it in a folder, and name that as train.teacher"
    ),
    "lmbda": 'use train.on_policy, with train.objective="distill"',
    "seq_kd": "have `polyshard generate` write the teacher's answers, and train on those rows",
    "temperature": 'use train.temperature, with train.objective="grpo" or "distill"',
}

# The keys that need no counterpart, each with the reason.
_NOT_NEEDED = {
    "resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint": (
        "running the same command again resumes the run exactly"
    ),
    "overwrite_output_dir": "a run never overwrites another; delete the folder to start again",
    "enable_jit_checkpoint": "SIGTERM and Ctrl-C always save a checkpoint",
    "load_best_model_at_end metric_for_best_model greater_is_better": (
        "RUN_FOLDER/best is the checkpoint with the lowest validation loss, or for GRPO the "
        "highest reward"
    ),
    "logging_steps logging_strategy logging_first_step logging_nan_inf_filter": (
        "every step is logged, in RUN_FOLDER/metrics.jsonl"
    ),
    "include_num_input_tokens_seen skip_memory_metrics": (
        "RUN_FOLDER/metrics.jsonl has every step's targets, speed and memory"
    ),
    "log_level log_level_replica log_on_each_node disable_tqdm": "rank 0 alone shows the progress",
    "eval_on_start": "a new run with validation data validates before its first step",
    "prediction_loss_only eval_accumulation_steps eval_do_concat_batches eval_use_gather_object "
    "batch_eval_metrics include_for_metrics": "validation keeps its metrics, and no logits",
    "do_train": "`polyshard train` always trains",
    "do_predict predict_with_generate generation_max_length generation_num_beams "
    "generation_config": "`polyshard generate` generates text from the run folder",
    "save_only_model save_safetensors": "`polyshard export` writes the model alone, as safetensors",
    "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push "
    "hub_revision": "nothing is uploaded; `polyshard export` writes a folder that you can upload",
    "assistant_only_loss": "only the assistant's turns of a chat have a loss",
    "completion_only_loss": "only the completion of a prompt has a loss",
    "average_tokens_across_devices": "the loss is the mean over the targets of all ranks",
    "padding_free pad_to_multiple_of group_by_length length_column_name sortish_sampler": (
        "samples are never padded"
    ),
    "shuffle_dataset train_sampling_strategy": "the data is shuffled for each epoch",
    "remove_unused_columns label_names": (
        "columns are known by name, and the others are ignored or given to reward functions"
    ),
    "dataloader_drop_last": "every batch is full, and may span two epochs",
    "dataset_num_proc dataset_kwargs dataset_streaming dataloader_num_workers "
    "dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
    "dataloader_multiprocessing_context dataloader_in_order": (
        "the data is tokenised once, into files that every rank memory-maps"
    ),
    "use_liger_kernel liger_kernel_config": "fused kernels are used wherever they can run",
    "use_cache": "training keeps no KV cache",
    "trust_remote_code": "a model's own code is never run",
    "bnb_4bit_quant_storage": "every layout divides the 4-bit matrices of lora.quantize",
    "lora_task_type task_type": "the task follows from the model",
    "disable_dropout": "DPO, GRPO and distillation always turn dropout off",
    "use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url "
    "vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port "
    "vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size "
    "vllm_importance_sampling_correction vllm_importance_sampling_mode "
    "vllm_importance_sampling_cap vllm_importance_sampling_clip_max "
    "vllm_importance_sampling_clip_min ds3_gather_for_generation": (
        "the model that trains also samples, in its own layout"
    ),
    "cache_implementation use_transformers_paged use_transformers_continuous_batching "
    "transformers_continuous_batching_config": (
        "sampling always uses continuous batching and a paged KV cache"
    ),
    "num_generations_eval": "GRPO validates with train.num_generations completions of each prompt",
    "log_completions num_completions_to_print log_unique_prompts log_completions_hub_repo "
    "log_multimodal": "GRPO writes some completions of each step to RUN_FOLDER/completions.jsonl",
    "use_bias_correction_kl": "GRPO's KL term always has that correction",
    "max_tool_calling_iterations": "train.max_completion_length alone limits the calls of tools",
    "reward_processing_classes": "a reward model uses its own tokenizer",
    "precompute_ref_log_probs": "DPO precomputes the reference whenever it has to",
    "local_rank ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers "
    "ddp_static_graph ignore_bias_buffers accelerator_config save_on_each_node": (
        "Polyshard runs the ranks itself, and parallel.dp sets the number of replicas"
    ),
}

# The keys of features that Polyshard does not have, each with the name of the feature.
_UNSUPPORTED = {
    "load_in_8bit": 'a base in 8 bits, unlike one in 4 with lora.quantize="nf4",',
    "bnb_4bit_use_double_quant use_bnb_nested_quant": "quantising the scales of lora.quantize",
    "use_dora": "DoRA",
    "neftune_noise_alpha": "NEFTune",
    "optim_target_modules": "an optimizer for chosen modules",
    "top_p top_k min_p repetition_penalty generation_kwargs vllm_structured_outputs_regex": (
        "training on samples from anything but the model's own distribution at train.temperature"
    ),
    "delta sapo_temperature_neg sapo_temperature_pos vespo_k_neg vespo_k_pos vespo_lambda_neg "
    "vespo_lambda_pos multi_objective_aggregation top_entropy_quantile off_policy_mask_threshold": (
        "this variant of GRPO's loss"
    ),
    "entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta "
    "entropy_target": "an entropy bonus",
    "rollout_func environment_factory": "a rollout of your own, apart from calls of train.tools,",
    "cast_lm_head_to_fp32": "a head with a precision of its own",
    "loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef use_weighting discopop_tau": (
        "this variant of DPO's loss"
    ),
    "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps": "a reference model that changes",
    "eval_delay": "delayed validation",
    "early_stopping_threshold": "a threshold for train.patience",
    "trackio_space_id trackio_bucket_id trackio_static_space_id": "Trackio",
    "tf32 full_determinism torch_empty_cache_steps debug": "this setting of PyTorch's",
}

ADVICE = {
    key: form.format(text)
    for form, table in (
        ("{}", _REPLACED),
        ("no key is needed: {}", _NOT_NEEDED),
        ("{} is not supported, so leave it out", _UNSUPPORTED),
    )
    for keys, text in table.items()
    for key in keys.split()
}


def refuse_trl_keys(values: Mapping[str, Any], sections: Mapping[str, Collection[str]]) -> None:
    """Raise an error that gives our key for each key of TRL's in the run config `values`.

    `sections` has our own keys in each section but [model], and those of the top level under "".
    """
    mistakes = []
    for section in (*sections, "model"):
        table = values.get(section) if section else values
        keys = [key for key in table if key in ADVICE] if isinstance(table, Mapping) else []
        if keys:
            known = sections[section] if section in sections else _model_keys(table)
            prefix = f"{section}: " if section else ""
            mistakes += [f"{prefix}unknown key {k!r}; {ADVICE[k]}" for k in keys if k not in known]
    if mistakes:
        raise InputError(". Also, ".join(mistakes))


def _model_keys(table: Any) -> set[str]:
    """Return the keys of [model] that any family takes, since the model's own is not known yet."""
    specs = [*SPECS.values(), *find_plugins().models.values()]
    fixed = {key for spec in specs for key, value in spec.fixed.items() if table.get(key) == value}
    return fixed | {key for spec in specs for key in (*spec.model_fields, *spec.aliases)}
