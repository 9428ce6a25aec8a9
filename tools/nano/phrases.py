"""Draws sentences and values: those of training, or those kept apart for measuring."""

from __future__ import annotations

import re
import string
from pathlib import Path
from random import Random

from nano.pictures import COLOURS

Sections = dict[str, list[str]]
CHOICE = re.compile(r"\(([^()]*)\)")
REFERENCE = re.compile(r"<([a-z ]+)>")
MADE_UP = re.compile(r"\{(word|Word|number|big|clock)\}")
ONSETS = [*"bcdfghjklmnprstvwyz", *"bcdlmnprst", *"ch sh th br cr gr tr st pl fl bl sp sw qu x ph kr dr".split()]
VOWELS = [*"aeiou" * 5, *"y ee oo ai ou ia ie ea au io ue".split()]
CODAS = [""] * 22 + [*"nrlsmtnrlsdkgpxhcbfvzw", *"ng ll ss tt nn rt nd ck st pp rr mm".split()]
FILLERS = """just really actually maybe also still then now so well kindly exactly quickly again even perhaps simply
    ever always here there that it of to for me you I a the is do some any think happen like if out up back
    over""".split()
SMALL_WORDS = set("the a is do did of that to me it on for at can could would will tell know have was this".split())


def read_sections(name: str) -> Sections:
    sections: Sections = {}
    for line in Path(__file__).with_name(name).read_text("utf-8").splitlines():
        if line.startswith("["):
            lines = sections[line.strip("[]")] = []
        elif line and not line.startswith("#"):
            lines.append(line)
    return sections


TRAINING, UNSEEN = read_sections("phrasings.txt"), read_sections("unseen.txt")
UNSEEN_VALUES = {
    word.lower()
    for kind in ("name", "colour", "item", "city", "sky")
    for word in re.findall(r"\w+", " ".join(UNSEEN[kind]))
}


def skeleton(sentence: str) -> str:
    """A sentence without what does not make it another phrasing: case, spacing and punctuation."""
    return re.sub(r"[^a-z+]", "", sentence.lower())


UNSEEN_SKELETONS = {skeleton(line) for lines in UNSEEN.values() for line in lines}


class Phrases:
    """The phrasings and values of training, typed as carelessly as people do."""

    sections = TRAINING

    def __init__(self, rng: Random) -> None:
        self.rng = rng

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def expand(self, section: str) -> str:
        """One line of a section with every choice made. The values to be read are still {fields}."""
        lines = self.sections[section]
        text, choices = self.rng.choice(lines), 1
        while choices:
            text, choices = CHOICE.subn(lambda match: self.rng.choice(match[1].split("|")), text)
        text = REFERENCE.sub(lambda match: self.expand(match[1]), text)
        return MADE_UP.sub(lambda match: self.made_up(match[1]), text)

    def made_up(self, kind: str) -> str:
        if kind == "number":
            return str(self.rng.randrange(self.rng.choice([10, 40, 100])))
        if kind == "big":
            return str(self.rng.randrange(100, self.rng.choice([1000, 3000, 100_000])))
        if kind == "clock":
            return f"{self.rng.randrange(24)}:{self.rng.randrange(60):02}"
        return self.word().capitalize() if kind == "Word" else self.word()

    def word(self) -> str:
        """A word that means nothing, so that the only way to repeat it is to copy its letters."""
        pick = self.rng.choice
        while True:
            word = "".join(pick(ONSETS) + pick(VOWELS) + pick(CODAS) for _ in range(pick([1, 1, 2, 2, 2, 3])))
            if self.chance(0.2):
                word = pick(VOWELS) + word
            if self.chance(0.1):
                word = "".join(self.rng.choices(string.ascii_lowercase + "éüñöá", k=len(word)))
            if 2 < len(word) < 12 and word not in UNSEEN_VALUES:
                return word

    def value(self, kind: str) -> str:
        """A name, city, colour or item."""
        if kind == "colour" and self.chance(0.35):
            return self.rng.choice(["", "", "", "dark ", "light "]) + self.rng.choice([*COLOURS, "pink", "brown"])
        if self.chance(0.3 if kind == "item" else 0.04):
            words = [self.expand("noun")]
        else:
            words = [self.word() for _ in range(2 if self.chance(0.15 if kind == "city" else 0.05) else 1)]
        capitals = self.chance(0.8 if kind in ("name", "city") else 0.08)
        return " ".join(words).title() if capitals else " ".join(words)

    def terms(self) -> tuple[int, int]:
        """Two numbers to add. A tenth of the pairs, in both orders, are for measuring only."""
        while True:
            a, b = (self.rng.randrange(self.rng.choice([10, 100, 100, 100, 100])) for _ in range(2))
            if (max(a, b) > 9 and Random(min(a, b) * 100 + max(a, b)).random() < 0.1) != (self.sections is TRAINING):
                return a, b

    def say(self, section: str, **values: object) -> str:
        while True:
            text = self.expand(section).strip()
            if self.chance(0.2):
                text = f"{self.expand('opener')} {text}"
            if self.chance(0.07):
                text = f"{text.rstrip('.?!')}{self.rng.choice([',', '.', ''])} {self.expand('closer')}"
            text = self.careless(text)
            if skeleton(text) not in UNSEEN_SKELETONS:
                return text.format(**values)

    def careless(self, text: str) -> str:
        words = text.split()
        if len(words) > 2:
            self.disturb(words)
        text = " ".join(words)
        if self.chance(0.4):
            text = text.rstrip(".?!") + self.rng.choice(["", "", "", "", "", "", ".", "?", "!", "??", " ?", "\n", " "])
        if self.chance(0.25):
            return text.lower()
        return re.sub(r"(^|[.!?] )[a-z]", lambda match: match[0].upper(), text) if self.chance(0.85) else text

    def disturb(self, words: list[str]) -> None:
        """Adds, drops, swaps and mistypes words, so that the model leans on no single one."""
        for _ in range(self.rng.choice([0, 0, 0, 1, 1, 2])):
            at = self.rng.randrange(len(words))
            if "{" not in words[at] and "{" not in words[at - 1 if at else 0]:
                words.insert(at, self.word() if self.chance(0.4) else self.rng.choice(FILLERS))
        at = self.rng.randrange(len(words))
        word = words[at]
        if word in SMALL_WORDS and self.chance(0.5):
            words[at : at + 1] = self.rng.choice([[], [self.rng.choice(FILLERS)]])
        elif at and (words[at - 1] + word).isalpha() and self.chance(0.15):
            words[at - 1 : at + 1] = word, words[at - 1]
        elif word.isalpha() and len(word) > 2 and self.chance(0.12):
            i = self.rng.randrange(len(word) - 1)
            swapped, dropped = word[:i] + word[i + 1] + word[i] + word[i + 2 :], word[:i] + word[i + 1 :]
            words[at] = self.rng.choice([swapped, dropped, word[: i + 1] + word[i:], word.upper(), word.capitalize()])


class UnseenPhrases(Phrases):
    """Phrasings and values that training never draws."""

    sections = TRAINING | UNSEEN

    def value(self, kind: str) -> str:
        return self.expand(kind)

    def say(self, section: str, **values: object) -> str:
        return self.expand(section).format(**values)
