"""Muon for the hidden matrices and Adam for the rest, which learns in far fewer steps than Adam alone."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

Weights = dict[str, Tensor]
MOMENTUM = 0.92


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps that bring the singular values of a stack of wide matrices near 1."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def wide(matrix: Tensor) -> Tensor:
    flat = matrix.flatten(1)
    return flat.T if flat.shape[0] > flat.shape[1] else flat


class Optimizer:
    def __init__(self, weights: Weights, muon_rate: float, adam_rate: float, decay: float) -> None:
        self.weights, self.muon_rate, self.adam_rate, self.decay = weights, muon_rate, adam_rate, decay
        self.by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        others = []
        for name, weight in weights.items():
            if weight.dim() > 1 and min(wide(weight).shape) >= 32 and "embed_tokens" not in name:
                self.by_shape[tuple(wide(weight).shape)].append(name)
            else:
                others.append(weight)
        self.momenta = {name: torch.zeros_like(weights[name]) for names in self.by_shape.values() for name in names}
        self.adam = torch.optim.Adam(others, betas=(0.9, 0.98), eps=1e-10, fused=True)

    def state(self) -> dict[str, Any]:
        return {"weights": self.weights, "momenta": self.momenta, "adam": self.adam.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, weight in self.weights.items():
            weight.data = state["weights"][name].data
        self.momenta = state["momenta"]
        self.adam.load_state_dict(state["adam"])

    def step(self, loss: Tensor, pace: float) -> None:
        """One update, at `pace` times the full learning rates."""
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.adam.param_groups[0]["lr"] = pace * self.adam_rate
        self.adam.step()
        with torch.no_grad():
            for names in self.by_shape.values():
                self.muon([name for name in names if self.weights[name].grad is not None], pace * self.muon_rate)
        for weight in self.weights.values():
            weight.grad = None

    def muon(self, names: list[str], rate: float) -> None:
        directions = []
        for name in names:
            gradient, momentum = self.weights[name].grad, self.momenta[name]
            momentum.lerp_(gradient, 1 - MOMENTUM)
            directions.append(wide(gradient.lerp(momentum, MOMENTUM)))
        for name, update in zip(names, orthogonalise(torch.stack(directions)) if names else [], strict=True):
            weight = self.weights[name]
            tallness = max(1, len(weight) / weight[0].numel())
            wide(weight).mul_(1 - rate * self.decay).sub_(update, alpha=rate * tallness**0.5)


def pace(step: int, steps: int) -> float:
    """A short warm-up, a plateau, and a straight descent over the last 60%."""
    return min((step + 1) / 50, 1, (steps - step) / (0.6 * steps))
