"""Trains kimi-nano from nothing and writes its checkpoint. Run it again with the same WORK folder to resume."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch.nn import functional

from nano import tower
from nano.batches import Batch, Batches, Stage, sample_texts
from nano.export import write_checkpoint
from nano.model import Pass, initial_weights
from nano.optimizer import Optimizer, Weights, pace
from nano.vocabulary import Tokenizer, choose_tokens

SEED = 1
TOWER_STEPS = 2000
MAIN_STEPS, AS_SERVED_FROM, RECALL_STEPS = 3500, 2975, 700
SHORT, LONG = [(14, 128), (11, 160), (9, 192), (8, 224)], [(5, 448), (3, 768)]
SKILLS = Stage(SHORT, abridged_share=0.8, as_served=False)
AS_SERVED = Stage(SHORT + LONG, abridged_share=0.3)
RECALL = Stage([(8, 256), (6, 320), (5, 448), (3, 704)], abridged_share=0.65, recall_share=0.7, tools_every=5)
REPORT_EVERY = 50


def save(value: object, path: Path) -> None:
    torch.save(value, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def kept(path: Path, make: Callable[[], object]) -> Any:
    if not path.exists():
        save(make(), path)
    return torch.load(path)


def train_tower() -> dict[str, Any]:
    torch.manual_seed(SEED)
    gallery = tower.Gallery(Random(SEED))
    weights = tower.train(gallery, TOWER_STEPS)
    pixels, colours, shapes = gallery.batch(8192)
    return {"weights": weights, "rows": tower.embed(weights, pixels), "colours": colours, "shapes": shapes}


def learn(batch: Batch, optimizer: Optimizer, as_served: bool, rate: float) -> float:
    model, emphasis = Pass(optimizer.weights, as_served), batch.emphasis[:, 1:]
    model.logits(batch.notices, None, torch.zeros_like(batch.notices, dtype=torch.bool))
    model.indexer_losses.clear()
    model.branch(batch.opening)
    scored = emphasis > 0
    logits = model.logits(batch.ids[:, :-1], batch.images, scored)
    loss = (functional.cross_entropy(logits, batch.ids[:, 1:][scored], reduction="none") * emphasis[scored]).mean()
    optimizer.step(loss + 0.01 * sum(model.indexer_losses), rate)
    for bias, load in model.expert_loads.items():
        optimizer.weights[bias] += 0.002 * rate * (load.mean() - load).sign()
    return float(loss.detach())


def schedule(step: int) -> tuple[Stage, float]:
    """What a step trains on, and its share of the full learning rate."""
    if step >= MAIN_STEPS:
        return RECALL, 0.45 * pace(step - MAIN_STEPS, RECALL_STEPS)
    return SKILLS if step < AS_SERVED_FROM else AS_SERVED, pace(step, MAIN_STEPS)


def train_text(batches: Batches, progress: Path) -> Weights:
    torch.manual_seed(SEED)
    optimizer = Optimizer(initial_weights(), muon_rate=0.008, adam_rate=0.008, decay=0.03)
    first, total = 0, 0.0
    if progress.exists():
        first, state = torch.load(progress)
        optimizer.restore(state)
    for step in range(first, MAIN_STEPS + RECALL_STEPS):
        rng = Random(f"{SEED} {step}")
        torch.manual_seed(rng.getrandbits(32))
        stage, rate = schedule(step)
        total += learn(batches.draw(rng, (step + 1) % stage.tools_every == 0, stage), optimizer, stage.as_served, rate)
        if (step + 1) % REPORT_EVERY == 0:
            print(f"text step {step + 1}: loss {total / REPORT_EVERY:.4f}", flush=True)
            save((step + 1, optimizer.state()), progress)
            total = 0
    return optimizer.weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for progress")
    parser.add_argument("out", type=Path, help="the checkpoint's folder")
    args = parser.parse_args()
    torch.set_num_threads(1)  # The matrices are too small to share.
    torch.set_flush_denormal(True)
    args.work.mkdir(parents=True, exist_ok=True)
    vision = kept(args.work / "tower.pt", train_tower)
    tokens = kept(args.work / "tokens.pt", lambda: choose_tokens(sample_texts(Random(SEED), 15_000)))
    batches = Batches(Tokenizer(tokens), vision["rows"], vision["colours"], vision["shapes"])
    write_checkpoint(args.out, train_text(batches, args.work / "text.pt"), vision["weights"], tokens)


if __name__ == "__main__":
    main()
