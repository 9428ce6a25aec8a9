"""What `kimi bench` computes. No speed is asserted."""

import math

import numpy as np
import pytest
from cli import Kimi


@pytest.fixture
def daemon(new_daemon):
    return new_daemon("tiny-linear", profile="true").start()


def test_every_work_is_timed_and_profiled(daemon):
    report = Kimi(daemon.socket).json(
        "bench", "--prompt=20", "--decode=8", "--depth=0,70", "--streams=1,3", "--rounds=1"
    )
    works = [("prompt", 1), ("decode", 1), ("decode", 3)]
    assert [(r["depth"], r["work"], r["streams"]) for r in report["results"]] == [
        (d, *w) for d in (0, 70) for w in works
    ]
    for result in report["results"]:
        assert 0 < result["tokens_per_second"] < math.inf
        assert result["profile"]["kda"] > 0 and result["profile"]["gelu"] == 0


def test_perplexity_follows_from_the_logits(daemon, tmp_path):
    text = "The quick brown fox jumps over the lazy dog.\nAnd then it sleeps."
    client = daemon.client()
    ids = Kimi(daemon.socket).json("tokenize", text)["tokens"]
    surprises = []
    for first in range(0, len(ids) - 1, 9):
        window = ids[first : first + 10]
        events = client.call("eval", tokens=window, rows=list(range(len(window) - 1)))["events"]
        logits = np.frombuffer(b"".join(event["data"] for event in events), "<f4").reshape(-1, 1024).astype(float)
        surprises += list(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), window[1:]])
    (tmp_path / "text").write_text("\ufeff" + text.replace("\n", "\r\n"), encoding="utf-8")
    report = Kimi(daemon.socket).json("bench", "--perplexity", tmp_path / "text", "--window=10")
    assert report["tokens"] == len(ids) - 1
    assert report["perplexity"] == pytest.approx(math.exp(np.mean(surprises)), rel=1e-5)


def test_mistakes_are_named(daemon, tmp_path):
    kimi = Kimi(daemon.socket)
    (tmp_path / "empty").touch()
    assert "--streams takes" in kimi.failure("bench", "--streams=1,0")
    assert "has 0 tokens" in kimi.failure("bench", "--perplexity", tmp_path / "empty")
