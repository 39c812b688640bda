"""The peer: TRL's SFT, DPO or GRPO trainer over PEFT, on loratrain's tokens. Run as a file, with a JSON job."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
import trl.trainer.utils

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.clock: list[float] = []

    def on_step_begin(self, *arguments: Any, **options: Any) -> None:
        if not self.clock:
            self.clock.append(time.time())

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.clock.append(time.time())


class PreparedDpoTrainer(trl.DPOTrainer):  # type: ignore[misc]
    """Takes tokens as they are. The reference's passes count as training, also where they are made ahead of it."""

    def _prepare_dataset(self, dataset: Any, *arguments: Any) -> Any:
        return dataset

    def _precompute_ref_logps(self, *arguments: Any) -> Any:
        started = time.time()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds = time.time() - started
        return dataset


class PreparedGrpoTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes each prompt as a JSON list of its tokens."""

    def _tokenize_prompts(self, prompts: list[str], *arguments: Any) -> Any:
        return [json.loads(prompt) for prompt in prompts], None, {}  # with no images


def _load_model(job: dict[str, Any], dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(job["model"])
    has_tower = config.get_text_config() is not config
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    experts = "eager" if job.get("loops_over_experts") else None
    base = kind.from_pretrained(job["model"], dtype=dtype, experts_implementation=experts)
    for module in base.modules():  # loratrain applies none of the base's own dropout
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return peft.PeftModel.from_pretrained(base, job["adapter"], is_trainable=True)


def _shared_settings(job: dict[str, Any], dtype: torch.dtype, folder: Path) -> dict[str, Any]:
    """Those of all the trainers."""
    cuda = torch.cuda.is_available()
    return {
        "output_dir": str(folder),
        "max_steps": job["steps"],
        "per_device_train_batch_size": job["micro_batch"],
        "gradient_accumulation_steps": job["batch_size"] // job["micro_batch"],
        "activation_checkpointing": job["checkpointing"],
        "router_aux_loss_coef": 0.0,  # the router is frozen
        "learning_rate": job["lr"],
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "use_cpu": not cuda,
        "dataloader_pin_memory": cuda,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _grpo_trainer(job: dict[str, Any], model: Any, shared: dict[str, Any], rows: Any) -> Any:
    model.generation_config.eos_token_id = job["stop_tokens"]
    settings = trl.GRPOConfig(**shared, **job["grpo"], shuffle_dataset=False)
    reward = runpy.run_path(job["reward"])["reward"]
    trainer = PreparedGrpoTrainer(model=model, args=settings, train_dataset=rows, reward_funcs=reward)
    is_new = not any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    if is_new and "ref" in model.peft_config:  # as for an adapter of TRL's own making, the bare base is the reference
        model.delete_adapter("ref")
    return trainer


def _trainer(job: dict[str, Any], model: Any, shared: dict[str, Any]) -> Any:
    rows = datasets.Dataset.from_list(job["rows"])
    if "grpo" in job:
        return _grpo_trainer(job, model, shared, rows)
    shared = shared | {"padding_free": job["padding_free"], "max_length": None}
    if "chosen_ids" in job["rows"][0]:
        settings = trl.DPOConfig(**shared, precompute_ref_log_probs=job["precompute"])
        return PreparedDpoTrainer(model=model, args=settings, train_dataset=rows)
    if job.get("selective"):
        shared["activation_checkpointing_kwargs"] = {"selective": True}
    settings = trl.SFTConfig(**shared, dataset_kwargs={"skip_prepare_dataset": True})
    return trl.SFTTrainer(model=model, args=settings, train_dataset=rows)


def main(job_file: Path) -> None:
    job = json.loads(job_file.read_text())
    dtype = _DTYPES[job.get("precision", "fp32")]
    model = _load_model(job, dtype)
    if job.get("loss_columns"):  # on a CPU, its loss holds several tiles of 4,096 x 32,768 logits at once
        if not hasattr(trl.trainer.utils, "_CHUNKED_LOGPROB_CHUNK_SIZE"):
            raise RuntimeError("This TRL has no tile size to patch. Choose a peer that is not patched.")
        trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = job["loss_columns"]
    trainer = _trainer(job, model, _shared_settings(job, dtype, job_file.parent / "trl"))
    stopwatch = Stopwatch()
    trainer.add_callback(stopwatch)
    trainer.train()
    stopwatch.clock[0] -= getattr(trainer, "reference_seconds", 0)
    if model.is_activation_checkpointing != job["checkpointing"]:
        raise RuntimeError("TRL's checkpointing is not as the job asks.")
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    result = {
        "losses": [step["loss"] for step in steps],
        "grad_norms": [step["grad_norm"] for step in steps],
        "lengths": [step.get("completions/mean_length") for step in steps],  # in GRPO
        "clock": stopwatch.clock,
        "cuda_peak": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0,
    }
    job_file.with_suffix(".result").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
