"""The cards that a plan can be made for."""

from dataclasses import dataclass

GIB = 2**30
CUDA_CONTEXT_BYTES = 0.5e9  # that a process takes of a card before its first tensor


@dataclass(frozen=True)
class Card:
    bytes: float  # as torch reports them, which is less than the name says where ECC or the driver takes a part
    is_ampere_or_newer: bool  # so it has bf16, flash attention, and tensor cores for Triton
    teraflops: float  # assumed for a whole pass in half precision: about half of the peak, and less on a T4
    fp32_teraflops: float
    host_link_gb_per_s: float  # one way, to pinned memory


CARDS = {
    "t4": Card(14.56 * GIB, is_ampere_or_newer=False, teraflops=20, fp32_teraflops=4, host_link_gb_per_s=12),
    "l4": Card(22.03 * GIB, is_ampere_or_newer=True, teraflops=50, fp32_teraflops=12, host_link_gb_per_s=24),
    "4090": Card(23.52 * GIB, is_ampere_or_newer=True, teraflops=100, fp32_teraflops=40, host_link_gb_per_s=24),
    "a100-40": Card(39.38 * GIB, is_ampere_or_newer=True, teraflops=170, fp32_teraflops=15, host_link_gb_per_s=24),
    "a100": Card(79.14 * GIB, is_ampere_or_newer=True, teraflops=170, fp32_teraflops=15, host_link_gb_per_s=24),
    "h100": Card(79.18 * GIB, is_ampere_or_newer=True, teraflops=450, fp32_teraflops=40, host_link_gb_per_s=48),
}
