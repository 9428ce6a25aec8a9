"""K3's chat format, as far as training uses it. A prompt is a list of segments, each encoded alone."""

from __future__ import annotations

import json

from nano.config import SPECIALS
from nano.dialogue import Message, Opening, Tool

Segments = list[int | str]  # Control ids and text.
OPEN, CLOSE, SEP, END = (SPECIALS[f"<|{name}|>"] for name in ("open", "close", "sep", "end_of_msg"))
MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_PAD, MEDIA_END = (
    SPECIALS[f"<|media_{name}|>"] for name in ("begin", "content", "pad", "end")
)
TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)


def start(tag: str, **attributes: str) -> Segments:
    return [OPEN, tag, *(s for key, value in attributes.items() for s in (f" {key}", '="', value, '"')), SEP]


def element(tag: str, inside: Segments, **attributes: str) -> Segments:
    return [*start(tag, **attributes), *inside, CLOSE, tag, SEP]


def notices(opening: Opening) -> Segments:
    """What stands before the first message."""
    tools, effort = list(opening.tools.values()), opening.effort
    declared = json.dumps(tools, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
    texts = {"tool-declare": tools and TOOLS.format(declared), "thinking-effort": effort and EFFORT.format(effort)}
    return [
        segment
        for kind, text in texts.items()
        if text
        for segment in (*element("message", [str(text)], role="system", type=kind), END)
    ]


def part(content: Message) -> Segments:
    if content["type"] == "text":
        return [content["text"]]
    return [MEDIA_BEGIN, "image {}x{}".format(*content["size"]), MEDIA_CONTENT, MEDIA_PAD, MEDIA_END]


def call(function: Tool) -> Segments:
    ((key, value),) = json.loads(function["arguments"]).items()
    argument = element("argument", [value], key=key, type="string")
    return element("tools", element("call", argument, tool=function["name"], index="1"))


def render(message: Message, thinking: bool) -> tuple[Segments, Segments]:
    """A message in two parts: what the daemon writes, and what the model does."""
    role, content = message["role"], message["content"]
    body: Segments = [content] if isinstance(content, str) else [segment for item in content for segment in part(item)]
    if role != "assistant":
        attributes = {"tool": message["name"], "index": "1"} if role == "tool" else {}
        return [*element("message", body, role=role, **attributes), END], []
    thought = element("think", [message["reasoning_content"]]) if thinking else []
    calls = call(message["tool_calls"][0]["function"]) if "tool_calls" in message else []
    whole = [*element("message", thought + element("response", body) + calls, role=role), END]
    given = len(start("message", role=role) + start("think"))
    return whole[:given], whole[given:]


def ceremony(segments: Segments) -> set[int]:
    """The places of markup that says nothing. Without it, a batch holds half as many exchanges again."""
    places = {index for index, segment in enumerate(segments) if segment in (OPEN, END)}
    places |= {index + step for index, segment in enumerate(segments) if segment == CLOSE for step in (1, 2)}
    opening = start("message", role="assistant")
    if segments[: len(opening)] == opening:
        return places | {*range(len(opening)), len(segments) - 4}
    return places | set(range(opening.index("assistant")))
