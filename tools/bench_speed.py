#!/usr/bin/env python3
"""Prompt and decode speed through the socket, beside llama.cpp on the same weights, in one run.

The engines alternate, and each keeps its best round; llama.cpp also keeps the better of flash attention off and on.
Without --peer, only the shares of this machine's ceilings are given. docs/performance.md has the method.
"""

from __future__ import annotations

import argparse
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import benchlib
from bench_chart import draw_chart

DEEP = 8192
# name: whether it decodes, depth, streams
WORKS = {
    "decode": (True, 0, 1),
    "prompt": (False, 0, 1),
    "8-streams": (True, 0, 8),
    "deep-decode": (True, DEEP, 1),
    "deep-prompt": (False, DEEP, 1),
}


@dataclass
class Best:
    ours: float = 0
    share: float = 0
    peer: float = 0


def time_ours(daemon: benchlib.Daemon, args: argparse.Namespace, work: str) -> tuple[float, float]:
    decodes, depth, streams = WORKS[work]
    sizes = [f"--decode={args.decode}", "--prompt=0"] if decodes else [f"--prompt={args.prompt}", "--decode=0"]
    command = [str(benchlib.BIN / "kimi"), f"--socket={daemon.socket}", "bench", "--json", "--rounds=1"]
    command += [*sizes, f"--depth={depth}", f"--streams={streams}"]
    (result,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["results"]
    return result["tokens_per_second"], result.get("share_of_ceiling", 0)


def time_peer(args: argparse.Namespace, gguf: Path, works: list[str]) -> dict[str, float]:
    """One call serves both works of a depth, which then share the filling of its context."""
    common = ["-m", gguf, "-t", args.threads]
    rates = dict.fromkeys(works, 0.0)
    for depth in {WORKS[work][1] for work in works if WORKS[work][2] == 1}:
        here = {WORKS[work][0]: work for work in works if WORKS[work][1:] == (depth, 1)}
        sizes = ["-p", args.prompt if False in here else 0, "-n", args.decode if True in here else 0, "-d", depth]
        flags = [*common, *sizes, "-fa", "0,1", "-r", 1, "-o", "jsonl"]
        for record in benchlib.peer_records(args.peer / "llama-bench", *flags):
            work = here[record["n_gen"] > 0]
            rates[work] = max(rates[work], record["avg_ts"])
    for work in (work for work in works if WORKS[work][2] > 1):
        for flash in ("off", "on"):
            sizes = ["-npp", 2, "-ntg", args.decode, "-npl", WORKS[work][2], "-c", 4096]
            flags = [*common, *sizes, "-fa", flash, "--output-format", "jsonl"]
            for record in benchlib.peer_records(args.peer / "llama-batched-bench", *flags):
                rates[work] = max(rates[work], record["speed_tg"])
    return rates


def race(args: argparse.Namespace, quant: str, gguf: Path | None) -> dict[str, Best]:
    best = {work: Best() for work in args.works}
    flags = [f"--model={args.model}", f"--quant={quant}", f"--threads={args.threads}", "--saved-state-size=0"]
    flags += args.flag
    with benchlib.daemon(*flags) as daemon:
        for _ in range(args.rounds):
            for work, b in best.items():
                b.ours, b.share = max((b.ours, b.share), time_ours(daemon, args, work))
            for work, rate in (time_peer(args, gguf, args.works) if gguf else {}).items():
                best[work].peer = max(best[work].peer, rate)
        print(f"\n{quant}, with a peak of {daemon.peak_bytes() / 2**30:.2f} GiB")
    print(f"{'work':12} {'tokens/s':>9} {'of ceiling':>11} {'llama.cpp':>10} {'ratio':>6}")
    for work, b in best.items():
        peer = f" {b.peer:10.1f} {b.ours / b.peer:6.2f}" if b.peer else ""
        print(f"{work:12} {b.ours:9.1f} {b.share:11.0%}{peer}", flush=True)
    return best


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a slice from make_checkpoint.py, or a real checkpoint")
    parser.add_argument("quants", nargs="+", metavar="QUANT[=GGUF]", help="as q8=model-Q8_0.gguf, or q4 alone")
    parser.add_argument("--peer", type=Path, help="the folder of llama.cpp's programs, built for this processor")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--flag", action="append", default=[], help="a further flag for kimid, as --flag=--isa=avx2")
    parser.add_argument("--chart", type=Path, help="draw the results into this SVG file")
    args = parser.parse_args()
    if any(("=" in quant) != bool(args.peer) for quant in args.quants) or (args.chart and not args.peer):
        parser.error("--peer goes with a GGUF file for each precision, and --chart needs both")
    return args


def main() -> None:
    args = parse_args()
    print(f"{args.model.name}, {args.threads} threads, {benchlib.processor()}")
    pairs = {}
    for quant, _, gguf in (quant.partition("=") for quant in args.quants):
        for work, best in race(args, quant, Path(gguf) if gguf else None).items():
            pairs[f"{work}, {quant}"] = (best.ours, best.peer)
    if args.chart:
        args.chart.write_text(draw_chart(f"Tokens a second on {args.model.name}, {args.threads} threads", pairs))


if __name__ == "__main__":
    main()
