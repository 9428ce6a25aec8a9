"""The vocabulary: the 256 bytes, and the commonest pieces of the training text as whole tokens.

A piece that is a token is emitted whole, and any other falls apart into bytes, since the steps between are missing.
So the model reads known words at a glance, and numbers and names character by character.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

import regex
import tiktoken

from nano.chat import Segments
from nano.config import FIRST_SPECIAL

UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PIECES = "|".join([
    r"[\p{Han}]+", f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}", f"{LEAD}{UPPER}+{LOWER}*{CONTRACTION}", r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+",
])  # fmt: skip
# A token of two characters that ends in a letter would form inside names.
NEVER_A_TOKEN = re.compile(r"\d+|.[^\W\d]|.", re.DOTALL)


def choose_tokens(texts: Iterable[str]) -> list[bytes]:
    split = regex.compile(PIECES, regex.VERSION1)
    counts = Counter(piece for text in texts for piece in split.findall(text) if not NEVER_A_TOKEN.fullmatch(piece))
    return [bytes([byte]) for byte in range(256)] + [p.encode() for p, _ in counts.most_common(FIRST_SPECIAL - 256)]


class Tokenizer:
    def __init__(self, tokens: list[bytes]) -> None:
        ranks = {token: rank for rank, token in enumerate(tokens)}
        self.encoding = tiktoken.Encoding("kimi-nano", pat_str=PIECES, mergeable_ranks=ranks, special_tokens={})

    def encode(self, segments: Segments) -> list[int]:
        ids = []
        for segment in segments:
            if isinstance(segment, int):
                ids.append(segment)
            else:
                ids += self.encoding.encode_ordinary(segment)
        return ids
