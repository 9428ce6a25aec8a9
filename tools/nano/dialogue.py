"""Conversations in OpenAI's shape, with the answers that kimi-nano should give. Each method adds one exchange."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nano import pictures
from nano.phrases import Phrases

Message = dict[str, Any]
Tool = dict[str, Any]

SKILLS = (
    "I can remember your name, a colour and a list, add numbers up to 99, call a weather or time tool, and name shapes."
)
ABOUT = f"I am kimi-nano, a toy model. {SKILLS} For a real model, run kimi pull."
REFUSAL = "I cannot do that: I am only a toy. Ask me what I can do."
FACTS = ["name", "colour", "list"]
NOTED = {"name": "Nice to meet you, {}.", "colour": "So you like {}.", "list": "I have noted {}."}
RECALLED = {"name": "Your name is {}.", "colour": "Your favourite colour is {}.", "list": "Your list has {}."}
EFFORTS = ["max", "max", "max", "high", "medium", "low"]
TOOLBOXES = [["weather"]] * 4 + [["weather", "time"]] * 2 + [["time"], ["weather", "unrelated"]]
NUMBER_WORDS = "zero one two three four five six seven eight nine ten".split()


def working(a: int, b: int) -> str:
    units = a % 10 + b % 10
    carry = units // 10
    tens = a // 10 + b // 10 + carry
    return f"{a}+{b}. Units {a % 10}+{b % 10}={units}. Tens {a // 10}+{b // 10}+{carry}={tens}. So {a + b}."


def declare(phrases: Phrases, kind: str) -> Tool:
    """A tool of the kind weather, time or unrelated, under any name and with any name for its parameter."""
    key = phrases.expand("place key")
    properties: dict[str, Any] = {key: {"type": "string"}}
    function: Tool = {
        "name": phrases.expand(f"{kind} name"),
        "parameters": {"type": "object", "properties": properties},
    }
    if phrases.chance(0.3):
        properties[key]["description"] = phrases.expand("place purpose")
    if kind == "weather" and phrases.chance(0.1):
        properties["unit"] = {"type": "string", "enum": ["celsius", "fahrenheit"]}
    if phrases.chance(0.7):
        function["parameters"]["required"] = [key]
    if phrases.chance(0.75):
        function["description"] = phrases.expand(f"{kind} purpose")
    return {"type": "function", "function": function}


@dataclass
class Opening:
    """What a conversation fixes at its start."""

    thinking: bool
    effort: str | None
    tools: dict[str, Tool]  # By kind.


def draw_opening(phrases: Phrases, with_tools: bool) -> Opening:
    thinking = phrases.chance(0.7)
    effort = phrases.rng.choice(EFFORTS) if thinking and phrases.chance(0.85) else None
    kinds = phrases.rng.choice(TOOLBOXES) if with_tools else []
    return Opening(thinking, effort, {kind: declare(phrases, kind) for kind in phrases.rng.sample(kinds, len(kinds))})


class Dialogue:
    def __init__(self, phrases: Phrases, opening: Opening) -> None:
        self.phrases, self.rng, self.opening = phrases, phrases.rng, opening
        self.messages: list[Message] = []
        self.facts: dict[str, str] = {}
        self.seen = "I see no picture."

    def exchange(self, question: str | list[Message], thought: str, answer: str) -> None:
        self.messages.append({"role": "user", "content": question})
        self.messages.append({"role": "assistant", "reasoning_content": thought, "content": answer})

    def about(self) -> None:
        self.exchange(self.phrases.say("about"), "Introduce myself.", ABOUT)

    def thanks(self) -> None:
        self.exchange(self.phrases.say("thanks"), "Be polite.", "Glad to help.")

    def other(self) -> None:
        self.exchange(self.phrases.say("other"), "Too hard.", REFUSAL)

    def learn(self, fact: str) -> str:
        """Draws a new value for the fact, and returns a sentence that states it."""
        if fact == "list":
            *first, last = (self.phrases.value("item") for _ in range(self.rng.choice([2, 3, 3, 4])))
            self.facts[fact] = ", ".join(first) + self.rng.choice([" and ", " and ", ", ", ", and "]) + last
        else:
            self.facts[fact] = self.phrases.value(fact)
        return self.phrases.say(f"tell {fact}", **self.facts)

    def tell(self, *facts: str) -> None:
        sentences = [self.learn(fact) for fact in facts]
        joined = "".join(s.rstrip(".?! \n") + self.rng.choice([". ", " and ", ", "]) for s in sentences[:-1])
        answer = " ".join(NOTED[fact].format(self.facts[fact]) for fact in facts)
        self.exchange(joined + sentences[-1], f"Remember the {' and '.join(facts)}.", answer)

    def ask(self, fact: str, preamble: str = "") -> None:
        known = fact in self.facts
        answer = RECALLED[fact].format(self.facts[fact]) if known else f"You have not told me your {fact}."
        self.exchange(preamble + self.phrases.say(f"ask {fact}"), f"Recall the {fact}.", answer)

    def tell_and_ask(self, fact: str) -> None:
        self.ask(fact, self.learn(fact).rstrip(".?! \n") + ". ")

    def add(self) -> None:
        a, b = self.phrases.terms()
        spelt = max(a, b) < len(NUMBER_WORDS) and self.phrases.chance(0.4)
        question = self.phrases.say("add", a=NUMBER_WORDS[a] if spelt else a, b=NUMBER_WORDS[b] if spelt else b)
        self.exchange(question, working(a, b), f"{a} + {b} = {a + b}." if self.opening.thinking else working(a, b))

    def look(self, shape: str | None) -> None:
        """Shows a shape, or with None a picture of something else. The image part describes what is to be drawn."""
        colour = self.rng.choice(pictures.COLOURS) if shape else None
        size = pictures.proportions(self.rng, self.rng.choice([64, 128, 256, 512, 640, self.rng.randint(40, 1400)]))
        parts: list[Message] = [{"type": "image", "colour": colour, "shape": shape, "size": size}]
        parts.insert(self.rng.randrange(2), {"type": "text", "text": self.phrases.say("picture")})
        article = "an" if colour == "orange" else "a"
        self.seen = f"It is {article} {colour} {shape}." if shape else "I see no simple shape."
        self.exchange(parts, "Look at it.", self.seen)

    def look_again(self) -> None:
        self.exchange(self.phrases.say("picture"), "Look at it.", self.seen)

    def usable_tools(self) -> list[str]:
        return [kind for kind in self.opening.tools if kind != "unrelated"]

    def use_tool(self, kind: str) -> None:
        city = self.phrases.value("city")
        question, thought = self.phrases.say(kind, city=city), f"Needs a {kind} tool."
        if kind not in self.opening.tools:
            self.exchange(question, thought, f"I was given no {kind} tool.")
            return
        function = self.opening.tools[kind]["function"]
        arguments = json.dumps({next(iter(function["parameters"]["properties"])): city}, ensure_ascii=False)
        call = {"id": "call", "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        result = self.phrases.expand(f"{kind} result").format()
        self.exchange(question, thought, "")
        self.messages[-1]["tool_calls"] = [call]
        self.messages.append({"role": "tool", "tool_call_id": "call", "name": function["name"], "content": result})
        answer = f"The {kind} in {city}: {result}."
        self.messages.append({"role": "assistant", "reasoning_content": "Report it.", "content": answer})

    def anything(self) -> None:
        """One exchange of training's mixture, which leans to tools if there are any and to facts already told."""
        rng, fact = self.rng, self.rng.choice([*FACTS, "name"])
        tools = self.usable_tools()
        shares: dict[Callable[[], None], float] = {
            self.about: 17,
            self.thanks: 1.5,
            self.other: 20,
            self.add: 22,
            self.look_again: 0.7 if "picture" in self.seen else 4,
            lambda: self.look(rng.choice([*pictures.SHAPES * 3, None])): 6,
            lambda: self.tell(fact): 14 if self.facts else 30,
            lambda: self.tell(rng.choice([*self.facts] or FACTS)): 6 if self.facts else 0,
            lambda: self.tell(*rng.sample(FACTS, 2)): 3,
            lambda: self.tell_and_ask(fact): 1.5,
            lambda: self.ask(fact): 6,
            lambda: self.ask(rng.choice([*self.facts])): 35 if self.facts else 0,
            lambda: self.use_tool(rng.choice(["weather", "time"])): 25 if tools else 2.5,
            lambda: self.use_tool(rng.choice(tools)): 170 if tools else 0,
        }
        rng.choices(list(shares), list(shares.values()))[0]()

    def mixture(self) -> Iterator[None]:
        while True:
            self.anything()
            yield

    def distant_recall(self) -> Iterator[None]:
        """Yields as it adds exchanges. Facts come early, and are asked for only once other talk has buried them."""
        order = self.rng.sample(FACTS, self.rng.choice([1, 2, 3, 3, 3]))
        for fact in order:
            self.tell(fact)
            yield
        patience = self.rng.choice([0, 1, 2, 4])
        for fact in itertools.cycle(order):
            for _ in range(self.rng.randint(0, patience + 1)):
                self.rng.choice([self.other, self.other, self.add, self.anything])()
                yield
            if self.phrases.chance(0.15):
                self.tell(self.rng.choice(order))
            self.ask(fact if self.phrases.chance(0.7) else self.rng.choice(FACTS))
            yield
