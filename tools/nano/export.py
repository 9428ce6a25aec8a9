"""Writes trained weights as a K3.1 checkpoint: a shard for each layer, then the rest, the projector and the tower."""

from __future__ import annotations

import base64
from pathlib import Path

import torch
from make_checkpoint import plan, write_json
from safetensors.torch import save

from nano import mxfp4
from nano.config import MODEL, PREPROCESSOR, SPECIALS, TEXT
from nano.model import EMBEDDING, HEAD_SCALE, ROOT
from nano.optimizer import Weights

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "U8": torch.uint8}


def shards(text: Weights, vision: Weights) -> list[Weights]:
    values = {ROOT + name: weight.detach() for name, weight in text.items()}
    values[ROOT + "lm_head.weight"] = values[ROOT + EMBEDDING] * HEAD_SCALE
    for name in [name for name in values if ".experts." in name]:
        values[name + "_packed"], values[name + "_scale"] = mxfp4.pack(values[name])
    return [{stored.name: values[stored.name].to(DTYPES[stored.dtype]) for stored in shard} for shard in plan(TEXT)] + [
        {name: weight.bfloat16() for name, weight in vision.items() if name.startswith(part)}
        for part in ("mm_projector", "vision_tower")
    ]


def write_checkpoint(out: Path, text: Weights, vision: Weights, tokens: list[bytes]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    parts, files = shards(text, vision), dict[str, str]()
    for number, tensors in enumerate(parts, 1):
        name = f"model-{number:05}-of-{len(parts):06}.safetensors"
        (out / name).write_bytes(save(tensors, {"format": "pt"}))
        files |= dict.fromkeys(tensors, name)
    size = sum(tensor.nbytes for tensors in parts for tensor in tensors.values())
    write_json(out / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})
    write_json(out / "config.json", MODEL)
    write_json(out / "generation_config.json", {"eos_token_id": MODEL["eos_token_id"]})
    write_json(out / "preprocessor_config.json", PREPROCESSOR)
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "pad", "unk")}
    spellings = {str(token): {"content": spelling} for spelling, token in SPECIALS.items()}
    write_json(out / "tokenizer_config.json", roles | {"added_tokens_decoder": spellings})
    (out / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(tokens)))
