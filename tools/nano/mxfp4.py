"""MXFP4: four bits for each weight, and a power of two for each 32."""

from __future__ import annotations

import torch
from torch import Tensor

LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def encode(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [rows, groups, 32] and exponents [rows, groups, 1]."""
    groups = matrix.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 7).log2().ceil().clamp(min=-126)
    magnitudes = torch.bucketize((groups.abs() / exponents.exp2()).contiguous(), (LEVELS[1:] + LEVELS[:-1]) / 2)
    return magnitudes + 8 * (groups < 0), exponents


def decode(codes: Tensor, exponents: Tensor) -> Tensor:
    return (torch.cat([LEVELS, -LEVELS])[codes] * exponents.exp2()).flatten(1)


def rounded(matrix: Tensor) -> Tensor:
    return decode(*encode(matrix))


def pack(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A checkpoint's weight_packed and weight_scale."""
    codes, exponents = (part.flatten(1) for part in encode(matrix))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), (exponents + 127).to(torch.uint8)


def unpack(packed: Tensor, scales: Tensor) -> Tensor:
    codes = torch.stack([packed % 16, packed // 16], -1).reshape(len(packed), -1, 32)
    return decode(codes.long(), scales[..., None] - 127.0)
