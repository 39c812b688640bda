"""Which device a rank computes on, with how many threads, and in which precision."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from loratrain import InputError, cores
from loratrain.backends.ranks import ranks_on_this_node, true_on_all_ranks
from loratrain.config import Config
from loratrain.fused import products

DEVICE_FILES = Path("/dev")


def choose_device(config: Config) -> torch.device:
    """Also sets torch up for it."""
    if config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available()):
        device = _take_a_card(config.speed.tf32)
    else:
        device = _take_the_cpu(is_a_fallback=config.device == "auto")
    if config.speed.threads:
        torch.set_num_threads(config.speed.threads)
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    return device


def _take_a_card(tf32: bool) -> torch.device:
    needed = ranks_on_this_node()
    cards = torch.cuda.device_count()
    if cards < needed:
        raise InputError(
            f"{needed} rank(s) need a CUDA device each, and this machine has {cards}. Use fewer, or --device cpu."
        )
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for each new length
    return device


def _take_the_cpu(is_a_fallback: bool) -> torch.device:
    if ranks_on_this_node() > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default leaves cores idle
        torch.set_num_threads(max(1, cores() // ranks_on_this_node()))
    if is_a_fallback and _was_given_a_card():
        print(
            "warning: this job has a GPU that torch can't use, so it runs on the CPU. "
            "Check torch's build and the driver, or give --device cpu.",
            file=sys.stderr,
        )
    return torch.device("cpu")


def _was_given_a_card() -> bool:
    """By a scheduler or a container runtime, or simply by being on such a machine."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(DEVICE_FILES.glob("nvidia[0-9]*"))


def choose_precision(wanted: str, device: torch.device, world_size: int) -> str:
    """auto is bf16 where every rank has hardware for it. Without that, bf16 is no faster than fp32."""
    if wanted != "auto":
        return wanted
    on_cpu = device.type == "cpu"
    has_bf16 = products.CPU_HAS_BF16 if on_cpu else torch.cuda.is_bf16_supported(False)
    if true_on_all_ranks(has_bf16, world_size):
        return "bf16"
    return "fp32" if on_cpu else "fp16"


def precision_on_resume(earlier: dict[str, Any], now: dict[str, Any], log: Callable[[str], None]) -> str:
    """Under auto a run keeps its precision, unless it has come to a device that lacks it.

    `earlier` and `now` hold the device and the precision that were chosen then, and would be for a new run here.
    """
    had: str = earlier["precision"]
    fastest: str = now["precision"]
    if had == fastest:
        return had
    on_an_older_card = had == "bf16" and fastest == "fp16"
    from_a_card_in_fp16 = had == "fp16" and earlier["device"] == "cuda" and now["device"] == "cpu"
    if on_an_older_card or from_a_card_in_fp16:
        log(f"notice: the run was in {had}, which this device lacks. It goes on in {fastest}.")
        return fastest
    log(f"notice: the run keeps its precision, {had}. For a new one, --precision would be {fastest} here.")
    return had
