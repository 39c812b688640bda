"""An optimizer's moments between fp32 and bitsandbytes' 8 bits, so that there and back changes nothing.

A value is its code's level times the scale of its block. The kernels, on any device, take the block's largest size as
the scale, and read the state only as those products. Quantising them afresh would lose the scale: the signed levels
end at 1 and at -0.993, so a block with a negative peak would shrink each time. Plain torch, the same on every device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256
BLOCKS_AT_A_TIME = 2**14


def unpack(codes: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
    parts = zip(_blocks(codes).split(BLOCKS_AT_A_TIME), scales.split(BLOCKS_AT_A_TIME), strict=True)
    values = torch.cat([levels[part.int()] * scale[:, None] for part, scale in parts])
    return values.flatten()[: codes.numel()].view(codes.shape)


def pack(values: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales. Exact for a block that `unpack` made; any other is rounded to the nearest levels."""
    parts = [_pack_blocks(blocks, levels) for blocks in _blocks(values).split(BLOCKS_AT_A_TIME)]
    codes = torch.cat([codes for codes, _ in parts])
    return codes.flatten()[: values.numel()].view(values.shape), torch.cat([scales for _, scales in parts])


def _blocks(values: Tensor) -> Tensor:
    return F.pad(values.flatten(), (0, -values.numel() % BLOCK)).view(-1, BLOCK)


def _pack_blocks(blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(1)
    codes = _nearest(blocks, levels, scales)
    if levels[0] >= 0:
        return codes, scales
    # A negative peak is the lowest level times the scale, rounded: dividing finds that scale or a neighbour of it.
    guess = blocks.amin(1).clamp(max=0) / levels[0]
    for candidate in (guess, guess.nextafter(torch.zeros_like(guess)), guess.nextafter(2 * guess)):
        other_codes = _nearest(blocks, levels, candidate)
        is_exact = (levels[other_codes.int()] * candidate[:, None] == blocks).all(1)
        codes = torch.where(is_exact[:, None], other_codes, codes)
        scales = torch.where(is_exact, candidate, scales)
    return codes, scales


def _nearest(blocks: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
    shares = (blocks / scales[:, None]).nan_to_num_()  # a block of zeros has the scale 0
    return torch.bucketize(shares, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8)
