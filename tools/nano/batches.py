"""Training batches. The long notices that open a prompt are computed once and shared by several conversations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from nano import chat
from nano.config import SPECIALS, WIDTH
from nano.dialogue import ABOUT, REFUSAL, Dialogue, Message, Opening, draw_opening
from nano.model import CHUNK
from nano.phrases import Phrases
from nano.pictures import COLOURS, SHAPES
from nano.vocabulary import Tokenizer

PAD = SPECIALS["[PAD]"]
DECIDING, DECIDING_WEIGHT = 2, 3  # The first tokens of a reply choose the skill, so they count for more.


@dataclass
class Stage:
    shapes: list[tuple[int, int]]  # Of batches: conversations, and their length.
    abridged_share: float
    recall_share: float = 0  # Of conversations that are about distant facts.
    tools_every: int = 3  # One batch in so many declares tools.
    as_served: bool = True


@dataclass
class Batch:
    notices: Tensor  # [openings, positions] ids, padded on the left.
    opening: Tensor  # Which of them each conversation follows.
    ids: Tensor  # [conversations, positions + 1]
    emphasis: Tensor  # Each id's weight in the loss: zero for what the model does not write.
    images: Tensor  # One row for each placeholder in ids[:, :-1].


def conversation(
    phrases: Phrases, opening: Opening, recall_share: float = 0
) -> Iterator[tuple[Message, chat.Segments, chat.Segments]]:
    """Endless messages, each with the segments that are given and those to learn."""
    dialogue = Dialogue(phrases, opening)
    if phrases.chance(0.06):
        dialogue.messages.append({"role": "system", "content": phrases.expand("system")})
    recalling = not opening.tools and recall_share and phrases.chance(recall_share)
    for _ in dialogue.distant_recall() if recalling else dialogue.mixture():
        for message in dialogue.messages:
            # Some clients leave the thinking out of the history, or write the assistant's turns themselves.
            foreign = message["role"] == "assistant" and phrases.chance(0.06)
            if foreign and message["reasoning_content"].startswith("Remember"):
                message["content"] = phrases.expand("acknowledgement")
            given, written = chat.render(message | {"reasoning_content": ""} if foreign else message, opening.thinking)
            yield (message, given + written, []) if foreign else (message, given, written)
        dialogue.messages.clear()


def sample_texts(rng: Random, conversations: int) -> Iterator[str]:
    phrases = Phrases(rng)
    for _ in range(conversations):
        opening = draw_opening(phrases, phrases.chance(0.2))
        segments = chat.notices(opening)
        for _, (_, given, written) in zip(range(6), conversation(phrases, opening), strict=False):
            segments += given + written
        yield from (segment for segment in segments if isinstance(segment, str))


class Batches:
    def __init__(self, tokenizer: Tokenizer, rows: Tensor, colours: Tensor, shapes: Tensor) -> None:
        """`rows` are the tower's outputs for pictures with these labels."""
        self.tokenizer = tokenizer
        self.pictures: dict[tuple[str | None, str | None], list[Tensor]] = defaultdict(list)
        for row, colour, shape in zip(rows, colours, shapes, strict=True):
            self.pictures[[*COLOURS, None][colour], [*SHAPES, None][shape]].append(row)

    def encode(self, given: chat.Segments, written: chat.Segments, abridged: bool) -> Iterator[tuple[int, float]]:
        """A message's ids, each with its weight in the loss. Abridging also cuts the long fixed answers short."""
        segments, follows_gap = given + written, False
        omitted = chat.ceremony(segments) if abridged else set()
        for index, segment in enumerate(segments):
            ids = [] if index in omitted else self.tokenizer.encode([segment])
            cut = abridged and segment in (ABOUT, REFUSAL)
            for place, token in enumerate(ids[:DECIDING] if cut else ids):
                weight = DECIDING_WEIGHT if index == len(given) and place < DECIDING else 1
                yield token, 0 if index < len(given) or follows_gap else weight
            follows_gap = cut or index in omitted

    def row(
        self, phrases: Phrases, opening: Opening, length: int, stage: Stage
    ) -> tuple[list[int], list[float], list[Tensor]]:
        tokens: list[tuple[int, float]] = []
        images = []
        abridged = phrases.chance(stage.abridged_share)
        messages = conversation(phrases, opening, stage.recall_share)
        while len(tokens) <= length:
            message, given, written = next(messages)
            tokens += self.encode(given, written, abridged)
            for part in message["content"] if isinstance(message["content"], list) else []:
                if part["type"] == "image":
                    images.append(phrases.rng.choice(self.pictures[part["colour"], part["shape"]]))
        ids, emphasis = map(list, zip(*tokens[: length + 1], strict=True))
        return ids, emphasis, images[: ids[:length].count(chat.MEDIA_PAD)]

    def draw(self, rng: Random, with_tools: bool, stage: Stage) -> Batch:
        count, length = rng.choice(stage.shapes)
        phrases = Phrases(rng)
        openings = [draw_opening(phrases, with_tools) for _ in range(5 if with_tools else 2)]
        notices = [self.tokenizer.encode(chat.notices(opening)) for opening in openings]
        width = -(-max(1, *map(len, notices)) // CHUNK) * CHUNK
        chosen = [index % len(openings) for index in range(count)]
        rows = [self.row(phrases, openings[index], length, stage) for index in chosen]
        ids, emphasis, images = zip(*rows, strict=True)
        return Batch(
            torch.tensor([[PAD] * (width - len(notice)) + notice for notice in notices]),
            torch.tensor(chosen),
            torch.tensor(ids),
            torch.tensor(emphasis, dtype=torch.float32),
            torch.cat([torch.zeros(0, WIDTH), *(image[None] for row in images for image in row)]),
        )
