"""The vision tower and its training. It learns alone, as a classifier; the text model then learns to read it."""

from __future__ import annotations

from random import Random

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from nano import pictures
from nano.config import HEAD, PATCH, SIDE, VISION, WIDTH
from nano.optimizer import Optimizer, Weights, pace
from nano.pictures import COLOURS, SHAPES

BLOCKS = [f"vision_tower.encoder.blocks.{block}." for block in range(VISION["vt_num_hidden_layers"])]
STENCILS, PAINTS, BATCH = 100_000, 20_000, 256
CLUTTER = 16  # One picture in so many shows no shape. Its labels are len(COLOURS) and len(SHAPES).


def initial_weights() -> Weights:
    attention, inner = VISION["qkv_hidden_size"], VISION["vt_intermediate_size"]
    shapes: dict[str, tuple[int, ...]] = {
        "vision_tower.patch_embed.proj": (WIDTH, 3, PATCH, PATCH),
        "vision_tower.patch_embed.pos_emb": (2, 2, WIDTH),
        "vision_tower.encoder.final_layernorm": (WIDTH,),
        "mm_projector.proj.0": (4 * WIDTH, 4 * WIDTH),
        "mm_projector.proj.2": (WIDTH, 4 * WIDTH),
        "mm_projector.post_norm": (WIDTH,),
    }
    for block in BLOCKS:
        shapes |= {block + "norm0": (WIDTH,), block + "wqkv": (3 * attention, WIDTH), block + "wo": (WIDTH, attention)}
        shapes |= {block + "norm1": (WIDTH,), block + "mlp.fc0": (inner, WIDTH), block + "mlp.fc1": (WIDTH, inner)}
    return {
        f"{name}.weight": torch.randn(shape) * float(np.prod(shape[1:])) ** -0.5 if shape[1:] else torch.ones(shape)
        for name, shape in shapes.items()
    }


def rotate(z: Tensor) -> Tensor:
    """The rotary position of each of the four patches: pairs of channels turn by column and by row in turn."""
    places = torch.tensor([[0.0, 0], [1, 0], [0, 1], [1, 1]])
    angles = (10000 ** (-4 * torch.arange(HEAD // 4) / HEAD)[:, None] * places[:, None]).flatten(1)
    pairs = torch.view_as_complex(z.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones(()), angles)).flatten(-2)


def embed(weights: Weights, pixels: Tensor) -> Tensor:
    """[pictures, 3, SIDE, SIDE] in -1..1 to [pictures, WIDTH]."""

    def linear(name: str, x: Tensor) -> Tensor:
        return functional.linear(x, weights[name + ".weight"].flatten(1))

    def norm(name: str, x: Tensor, eps: float = 2**-23) -> Tensor:
        return functional.rms_norm(x, (WIDTH,), weights[name + ".weight"], eps)

    patches = pixels.reshape(-1, 3, 2, PATCH, 2, PATCH).permute(0, 2, 4, 1, 3, 5).reshape(len(pixels), 4, -1)
    x = linear("vision_tower.patch_embed.proj", patches)
    x = x + weights["vision_tower.patch_embed.pos_emb.weight"].flatten(0, 1)
    for block in BLOCKS:
        q, k, v = linear(block + "wqkv", norm(block + "norm0", x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        seen = (rotate(q) @ rotate(k).mT * HEAD**-0.5).softmax(-1) @ v
        x = x + linear(block + "wo", seen.transpose(1, 2).flatten(2))
        inner = linear(block + "mlp.fc0", norm(block + "norm1", x))
        x = x + linear(block + "mlp.fc1", functional.gelu(inner, approximate="tanh"))
    merged = norm("vision_tower.encoder.final_layernorm", x).flatten(1)
    projected = linear("mm_projector.proj.2", functional.gelu(linear("mm_projector.proj.0", merged)))
    return norm("mm_projector.post_norm", projected, VISION["projector_ln_eps"])


class Gallery:
    """Pictures as the daemon hands them to the tower. Stencils are drawn once and painted anew for each batch."""

    def __init__(self, rng: Random) -> None:
        layers = np.zeros((STENCILS, 2, SIDE, SIDE), np.uint8)  # The shape, and what is not padding.
        for index, (shape, inside) in enumerate(layers):
            width, height = pictures.proportions(rng, SIDE)
            large = pictures.stencil(rng, SHAPES[index % len(SHAPES)], (4 * width, 4 * height))
            shape[:height, :width] = large.resize((width, height), Image.Resampling.BICUBIC)
            inside[:height, :width] = 255
        self.layers = torch.from_numpy(layers)
        self.paints = torch.tensor([pictures.paints(rng, COLOURS[i % len(COLOURS)]) for i in range(PAINTS)]) / 255

    def batch(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Pixels, colours and shapes."""
        stencils, paints = torch.randint(STENCILS, (count,)), torch.randint(PAINTS, (count,))
        shape, inside = (self.layers[stencils, :, None] / 255).unbind(1)
        paint, background = self.paints[paints, :, :, None, None].unbind(1)
        pixels = background.lerp(paint, shape)
        colours, shapes = paints % len(COLOURS), stencils % len(SHAPES)
        cluttered = count // CLUTTER
        pixels[:cluttered], colours[:cluttered], shapes[:cluttered] = clutter(cluttered), len(COLOURS), len(SHAPES)
        return pixels * inside * 2 - 1, colours, shapes


def clutter(count: int) -> Tensor:
    """Stands in for photographs, screenshots and blank pages: blotches of any size and strength."""
    grain = int(torch.randint(2, SIDE, ()))
    blotches = torch.randn(count, 1, grain, grain) + torch.randn(count, 3, grain, grain) * torch.rand(count, 1, 1, 1)
    base = 1.2 * torch.rand(count, 1, 1, 1) + 0.2 * torch.randn(count, 3, 1, 1)
    strength = (0.5 * torch.rand(count, 1, 1, 1) - 0.1).relu()
    return (base + strength * functional.interpolate(blotches, SIDE, mode="bicubic")).clamp(0, 1)


def train(gallery: Gallery, steps: int) -> Weights:
    weights = initial_weights()
    heads = {"colour": torch.zeros(len(COLOURS) + 1, WIDTH), "shape": torch.zeros(len(SHAPES) + 1, WIDTH)}
    optimizer = Optimizer({name: w.requires_grad_() for name, w in (weights | heads).items()}, 0.015, 0.003, 0.02)
    for step in range(steps):
        pixels, colours, shapes = gallery.batch(BATCH)
        rows = embed(weights, pixels)
        loss = sum(
            functional.cross_entropy(rows @ head.T, labels, label_smoothing=0.02)
            for head, labels in zip(heads.values(), (colours, shapes), strict=True)
        )
        optimizer.step(loss, pace(step, steps))
        if step % 100 == 99:
            right = ((rows @ heads["shape"].T).argmax(1) == shapes).float().mean()
            print(f"tower step {step + 1}: {right:.1%} of shapes right", flush=True)
    return {name: weight.detach() for name, weight in weights.items()}
