#!/usr/bin/env python3
"""Races the tokenizer against Python's tiktoken, checks that their ids are equal, and times the sampler."""

import argparse
import base64
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tiktoken

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = ROOT / "build/release/tools/bench_text"
FIXTURES = ROOT / "tests/fixtures/tiny-tokenizer"
MEGABYTE = 1_000_000
SLICE, RUN = 400_000, 25_000  # the model's encoder cuts text, and runs within it, after so many characters
ROUNDS = 5

PREFIX = r"[^\r\n\p{L}\p{N}]?"
CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{PREFIX}{CAPITAL}*{SMALL}+{CONTRACTION}",
        f"{PREFIX}{CAPITAL}+{SMALL}*{CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def mixed_text() -> str:
    """A megabyte of this project's prose and code, and of the test vectors' many scripts."""
    sources = [path.read_text() for kind in ("md", "c", "py") for path in sorted(ROOT.glob(f"[!b]*/**/*.{kind}"))]
    with (FIXTURES / "tokenizer.jsonl").open() as vectors:
        sources += ["\n".join(json.loads(line)["text"] for line in vectors)] * 10
    random.Random(0).shuffle(sources)
    data = "".join(sources).encode()
    return (data * (MEGABYTE // len(data) + 1))[:MEGABYTE].decode(errors="ignore")


def awkward_text() -> str:
    """Random characters of the classes that the pattern tells apart, and then every code point."""
    scraps = [*"aAsSǅªʰ\u0301\u0903ſ1²〇你々⺀\U00016ff0!.   \t\r\n\x1c\x85\u3000\u180e''", "'ll", "'RE", "'d"]
    every = (chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    return "".join(random.Random(0).choices(scraps, k=MEGABYTE)) + "".join(f"a{c}A{c}1{c} {c}\n" for c in every)


def race(name: str, text: str, folder: Path, encoding: tiktoken.Encoding, rounds: int) -> None:
    assert not re.search(rf"(?<!\S)\S{{{RUN}}}|(?<!\s)\s{{{RUN}}}", text), "runs are not cut here"
    loads, ours, theirs = [], [], []
    with tempfile.NamedTemporaryFile() as file:
        file.write(text.encode())
        file.flush()
        for _ in range(rounds):
            load, encode, *ids = subprocess.check_output([PROGRAM, folder, file.name]).split()
            loads.append(float(load))
            ours.append(float(encode))
            start = time.perf_counter()
            parts = [encoding.encode_ordinary(text[at : at + SLICE]) for at in range(0, len(text), SLICE)]
            theirs.append(time.perf_counter() - start)
    if list(map(int, ids)) != [token for part in parts for token in part]:
        sys.exit(f"{name}: the ids differ")
    print(
        f"{name}: {len(ids):,} equal ids; kimid {min(ours) * 1e3:.1f} ms, tiktoken {min(theirs) * 1e3:.1f} ms, "
        f"{min(theirs) / min(ours):.1f} times as fast; loading {min(loads) * 1e3:.0f} ms",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=FIXTURES, help="a checkpoint, or its tokenizer's files")
    parser.add_argument("--awkward", action="store_true", help="also compare on random text and on every code point")
    args = parser.parse_args()
    lines = map(bytes.split, (args.folder / "tiktoken.model").read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    encoding = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    race("text and code", mixed_text(), args.folder, encoding, ROUNDS)
    if args.awkward:
        race("awkward text", awkward_text(), args.folder, encoding, 1)
    subprocess.run([PROGRAM], check=True)


if __name__ == "__main__":
    main()
