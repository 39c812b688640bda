"""What we add around bitsandbytes: moments that survive a checkpoint, and an import that keeps quiet."""

import re
import sys
from pathlib import Path

import bitsandbytes.functional as bnb
import pytest
import torch
from bitsandbytes import cextension

from loratrain import InputError
from loratrain.fused import moments

from helpers import MISHAP, ROOT, assert_same_run, launch, saved_steps, train_here

SIGNED, UNSIGNED = bnb.create_dynamic_map(signed=True), bnb.create_dynamic_map(signed=False)


def as_on_a_cpu(values, levels):
    codes, state = bnb.quantize_blockwise(values, levels, blocksize=256)
    return codes, state.absmax


def as_on_a_card(values, levels):
    """The CUDA kernel's rule: a division that may be two units off, the nearest level, and never a change of sign."""
    blocks = torch.nn.functional.pad(values, (0, -len(values) % 256)).view(-1, 256)
    scales = blocks.abs().amax(1)
    shares = (blocks / scales[:, None] * (1 + torch.randint(-2, 3, blocks.shape) * 2**-23)).nan_to_num()
    codes = (shares[..., None] - levels).abs().argmin(-1)
    codes -= ((blocks < 0) & (levels[codes] >= 0)).long()
    return codes.flatten()[: len(values)].to(torch.uint8), scales


@pytest.mark.parametrize("quantise", [as_on_a_cpu, as_on_a_card])
@pytest.mark.parametrize("levels", [SIGNED, UNSIGNED], ids=["first", "second"])
def test_moments_come_back_from_fp32_as_the_kernels_read_them(quantise, levels, monkeypatch):
    monkeypatch.setattr(moments, "BLOCKS_AT_A_TIME", 100)
    torch.manual_seed(0)
    values = torch.randn(600, 256) * torch.rand(600, 256) ** 8 * 10 ** torch.empty(600, 1).uniform_(-25, 5)
    values[0], values[1], values[2, 1:] = 0, -3.0, 0
    values = (values if levels is SIGNED else values.abs()).flatten()[:-253]
    codes, scales = quantise(values, levels)
    saved = moments.unpack(codes, levels, scales)
    assert torch.equal(saved, bnb.dequantize_blockwise(codes, absmax=scales, code=levels, blocksize=256))
    codes, scales = moments.pack(saved, levels)
    assert torch.equal(bnb.dequantize_blockwise(codes, absmax=scales, code=levels, blocksize=256), saved)


def test_moments_from_another_layout_get_the_nearest_levels():
    torch.manual_seed(0)
    values = torch.randn(20, 256)
    codes, scales = moments.pack(values, SIGNED)
    assert torch.equal(scales, values.abs().amax(1))
    assert torch.equal(codes.long(), ((values / scales[:, None])[..., None] - SIGNED).abs().argmin(-1))


def test_adamw8bit_resumes_bit_for_bit(tiny):
    flags = [*tiny, "--optim.type", "adamw8bit", "--lora.r", 70, "--max-steps", 4, "--plugins", MISHAP]
    assert saved_steps(train_here(*flags, "--mishap.step", 2)) == [2]
    assert_same_run(train_here(*flags), train_here(*flags, "--output-dir", "unbroken"))


def test_it_is_imported_in_one_place():
    sources = [path for path in ROOT.rglob("*.py") if not re.match(r"tests/|\.", str(path.relative_to(ROOT)))]
    importers = [path for path in sources if re.search(r"(import|from) bitsandbytes\b", path.read_text())]
    assert importers == [ROOT / "fused" / "bnb.py"]


def test_a_library_that_does_not_load_is_one_message(monkeypatch):
    from loratrain.fused.bnb import require_its_library

    require_its_library()
    monkeypatch.setattr(cextension, "lib", cextension.ErrorHandlerMockBNBNativeLibrary("no binary for CUDA 9"))
    with pytest.raises(InputError, match="no binary for CUDA 9"):
        require_its_library()


AS_IF_WITH_BF16 = """
import ctypes, runpy, sys

def load(path, real=ctypes.cdll.LoadLibrary):
    library = real(path)
    if "bitsandbytes" in str(path):
        library.has_avx512bf16_cpu = lambda: True
    return library

ctypes.cdll.LoadLibrary = load
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_on_a_cpu_with_bf16_it_says_nothing_and_fetches_no_kernel(tiny):
    Path("bf16.py").write_text(AS_IF_WITH_BF16)
    Path("kernels.py").write_text("def get_kernel(*_, **__):\n    open('asked', 'w')\n    raise OSError('offline')\n")
    Path("plain.py").write_text("import bitsandbytes")
    assert "Failed to load CPU gemm_4bit_forward" in launch(sys.executable, "bf16.py", "plain.py").stdout
    Path("asked").unlink()
    done = launch(sys.executable, "bf16.py", ROOT / "train.py", *tiny, "quant.type=nf4", "optim.type=adamw8bit")
    assert done.returncode == 0, done.stdout
    assert "gemm_4bit" not in done.stdout
    assert not Path("asked").exists()
