#!/usr/bin/env python3
"""Time the vision tower at its real size in kimid, and the same layers in PyTorch.

The checkpoint has random weights and a tiny text model, and is written on the first run. kimid's time is that of a
whole request: it also decodes the image and runs the text model, which PyTorch does not.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import benchlib
import make_checkpoint as synthetic
import numpy as np
from make_checkpoint import BRANCH_GAIN, Tensor, matrix, norm
from numpy.typing import NDArray
from PIL import Image

BLOCKS, WIDTH, HEADS, HEAD_SIZE, MLP_WIDTH, TABLE, PATCH = 27, 1024, 12, 128, 4096, 64, 14
VOCABULARY, PLACEHOLDER, SEED = 1024, 789, 1
TEXT = synthetic.resize(synthetic.K3 | synthetic.TINY, layers=2, experts=16, vocab=VOCABULARY)
TOKENIZER = Path(__file__).resolve().parent.parent / "tests/fixtures/tiny-tokenizer"


def tower_tensors() -> Iterator[Tensor]:
    yield Tensor("vision_tower.patch_embed.proj.weight", (WIDTH, 3, PATCH, PATCH), high=0.04)
    yield Tensor("vision_tower.patch_embed.pos_emb.weight", (TABLE, TABLE, WIDTH), high=0.5)
    for block in (f"vision_tower.encoder.blocks.{number}" for number in range(BLOCKS)):
        yield norm(f"{block}.norm0", WIDTH)
        yield matrix(f"{block}.wqkv", 3 * HEADS * HEAD_SIZE, WIDTH)
        yield matrix(f"{block}.wo", WIDTH, HEADS * HEAD_SIZE, BRANCH_GAIN)
        yield norm(f"{block}.norm1", WIDTH)
        yield matrix(f"{block}.mlp.fc0", MLP_WIDTH, WIDTH)
        yield matrix(f"{block}.mlp.fc1", WIDTH, MLP_WIDTH, BRANCH_GAIN)
    yield norm("vision_tower.encoder.final_layernorm", WIDTH)
    yield matrix("mm_projector.proj.0", 4 * WIDTH, 4 * WIDTH)
    yield matrix("mm_projector.proj.2", TEXT["hidden_size"], 4 * WIDTH)
    yield norm("mm_projector.post_norm", TEXT["hidden_size"])


def write_checkpoint(folder: Path) -> None:
    folder.mkdir(parents=True)
    synthetic.write_checkpoint(folder, TEXT, SEED)
    for name in "tiktoken.model", "tokenizer_config.json":
        shutil.copy(TOKENIZER / name, folder)
    tensors = list(tower_tensors())
    synthetic.write_shard(folder / "tower.safetensors", tensors, SEED)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= {tensor.name: "tower.safetensors" for tensor in tensors}
    index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors)
    synthetic.write_json(folder / "model.safetensors.index.json", index)
    config = json.loads((folder / "config.json").read_text())
    config["media_placeholder_token_id"] = PLACEHOLDER
    config["vision_config"] = {"text_hidden_size": TEXT["hidden_size"]}  # The defaults are the real sizes.
    synthetic.write_json(folder / "config.json", config)


class TorchTower:
    """The checkpoint's tower in F32, on PyTorch's fused operations."""

    def __init__(self, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)
        self.torch: Any = torch
        self.ops: Any = torch.nn.functional
        self.weights = {}
        for tensor in tower_tensors():
            stored = np.concatenate(list(synthetic.chunks(tensor, SEED))).view(np.int16).reshape(tensor.shape)
            name = tensor.name.removeprefix("vision_tower.").removesuffix(".weight")
            self.weights[name] = torch.from_numpy(stored).view(torch.bfloat16).float()

    def linear(self, x: Any, name: str) -> Any:
        return self.ops.linear(x, self.weights[name].flatten(1))

    def norm(self, x: Any, name: str, eps: float = 2**-23) -> Any:
        return self.ops.rms_norm(x, x.shape[-1:], self.weights[name], eps)

    def turns(self, rows: int, columns: int) -> Any:
        places = np.indices((rows, columns))[::-1].reshape(2, -1).T
        frequencies = 10000 ** (-4 * np.arange(HEAD_SIZE // 4) / HEAD_SIZE)
        angles = (places[:, None, :] * frequencies[:, None]).reshape(rows * columns, 1, 1, -1)
        return self.torch.from_numpy(np.exp(1j * angles).astype(np.complex64))

    def block(self, x: Any, name: str, turns: Any) -> Any:
        qkv = self.linear(self.norm(x, f"{name}.norm0"), f"{name}.wqkv").view(len(x), 3, HEADS, HEAD_SIZE)
        self.torch.view_as_complex(qkv[:, :2].unflatten(-1, (-1, 2))).mul_(turns)
        attended = self.ops.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3)[:, None])
        x = x + self.linear(attended[0].transpose(0, 1).flatten(1), f"{name}.wo")
        inner = self.ops.gelu(self.linear(self.norm(x, f"{name}.norm1"), f"{name}.mlp.fc0"), approximate="tanh")
        return x + self.linear(inner, f"{name}.mlp.fc1")

    def embeddings(self, rgb: NDArray[np.uint8]) -> Any:
        padded = np.pad(rgb, [(0, -rgb.shape[0] % (2 * PATCH)), (0, -rgb.shape[1] % (2 * PATCH)), (0, 0)])
        rows, columns = padded.shape[0] // PATCH, padded.shape[1] // PATCH
        pixels = self.torch.from_numpy(padded).view(rows, PATCH, columns, PATCH, 3) / 127.5 - 1
        x = self.linear(pixels.permute(0, 2, 4, 1, 3).reshape(rows * columns, -1), "patch_embed.proj")
        table = self.weights["patch_embed.pos_emb"].permute(2, 0, 1)[None]
        x += self.ops.interpolate(table, (rows, columns), mode="bilinear")[0].flatten(1).T
        turns = self.turns(rows, columns)
        for number in range(BLOCKS):
            x = self.block(x, f"encoder.blocks.{number}", turns)
        x = self.norm(x, "encoder.final_layernorm").view(rows // 2, 2, columns // 2, 2, WIDTH)
        x = self.ops.gelu(self.linear(x.transpose(1, 2).reshape(-1, 4 * WIDTH), "mm_projector.proj.0"))
        return self.norm(self.linear(x, "mm_projector.proj.2"), "mm_projector.post_norm", 1e-5)

    def seconds(self, rgb: NDArray[np.uint8]) -> float:
        started = time.perf_counter()
        with self.torch.inference_mode():
            self.embeddings(rgb)
        return time.perf_counter() - started


def kimid_seconds(client: benchlib.Client, rgb: NDArray[np.uint8]) -> float:
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, "PNG")
    started = time.perf_counter()
    client.call("eval", tokens=[1, PLACEHOLDER, 2], images=[file.getvalue()])
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoint and its pack, 1.4 GB")
    parser.add_argument("--size", type=int, nargs=2, default=[640, 480], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--quant", default="q8")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--runs", type=int, default=3, help="the fastest counts")
    parser.add_argument("--no-torch", action="store_true", help="time kimid alone")
    args = parser.parse_args()

    model = args.folder / "model"
    if not model.exists():
        write_checkpoint(model)
    tower = None if args.no_torch else TorchTower(args.threads)
    rng = np.random.default_rng()  # Unseeded: an image that kimid has cached would skip the tower.
    width, height = args.size
    ours, theirs = [], []
    flags = ["--model", model, "--cache-dir", args.folder / "cache", "--quant", args.quant, "--threads", args.threads]
    with benchlib.daemon(*flags) as kimid:
        idle_bytes = kimid.peak_bytes()
        for _ in range(args.runs):
            rgb = rng.integers(0, 256, (height, width, 3), dtype=np.uint8)
            ours.append(kimid_seconds(kimid.client, rgb))
            if tower:
                theirs.append(tower.seconds(rgb))
        peak_bytes = kimid.peak_bytes()

    print(f"{width}x{height}, {args.threads} threads, {benchlib.processor()}")
    print(f"kimid {args.quant}: {min(ours):.2f} s, peak memory {peak_bytes >> 20} MiB ({idle_bytes >> 20} before)")
    if tower:
        print(
            f"PyTorch {tower.torch.__version__} F32: {min(theirs):.2f} s, {min(theirs) / min(ours):.2f} times as long"
        )


if __name__ == "__main__":
    main()
