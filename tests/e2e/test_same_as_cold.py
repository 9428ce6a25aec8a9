"""Random work by several clients under tight caps. Whatever happened before, each result must be the same as cold.

Each client is a generator that yields when it has sent a request, so that the clients' requests overlap while the
choices still follow from the seed. KIMID_SEEDS=N runs more seeds.
"""

import os
import random
import signal

import numpy as np
import pytest
from harness import MODELS, PLACEHOLDER, Refused, floats, ids, image, random_ids

CLIENTS, ROUNDS, ACTIONS = 4, 3, 10
LONGEST = 200
LEAST_STATE = {"tiny-linear": "3M", "tiny-k3": "9M", "tiny-k31": "8M"}  # that the plan accepts for 512 positions
IMAGES = [image(name) for name in ("rgb.png", "baseline.jpg", "grey.png", "one-pixel.png")]


def as_input(log):
    """A log is a list of token ids and image files."""
    return {
        "tokens": [PLACEHOLDER if isinstance(item, bytes) else item for item in log],
        "images": [item for item in log if isinstance(item, bytes)],
    }


class Player:
    """Keeps its own account of its sessions, and notes each result for the comparison with cold."""

    def __init__(self, seed, image_lengths, results):
        self.rng, self.image_lengths, self.results = random.Random(seed), image_lengths, results
        self.client, self.logs = None, {}

    def call(self, op, **fields):
        number = self.client.send(op, **fields)
        yield
        return self.client.wait(number)

    def length(self, log):
        return sum(self.image_lengths.get(item, 1) for item in log)

    def new_input(self):
        # Few seeds, so that players share prefixes.
        added = random_ids(self.rng.randrange(3), self.rng.choice([1, 2, 5, 30, 70]))
        if self.image_lengths and self.rng.random() < 0.3:
            added.insert(self.rng.randrange(len(added) + 1), self.rng.choice(IMAGES))
        return added

    def prefix(self, session):
        log = self.logs[session]
        return log[: self.rng.choice([self.rng.randint(0, len(log)), max(len(log) - self.rng.randint(0, 4), 0)])]

    def note_eval(self, log, done):
        self.results.append(("eval", as_input(log), b"".join(event["data"] for event in done["events"])))

    def note_generation(self, log, seed, done):
        if count := len(ids(done["tokens"])):
            request = as_input(log) | {"seed": seed, "max_tokens": count, "ignore_eos": True, "logprobs": True}
            self.results.append(("generate", request, done["tokens"] + done["logprobs"]))

    def evaluate(self, session):
        added = self.new_input()
        done = yield from self.call("eval", session=session, **as_input(added))
        self.logs[session] = self.logs[session] + added
        self.note_eval(self.logs[session], done)

    def evaluate_alone(self, session):
        log = self.prefix(session) + self.new_input()
        self.note_eval(log, (yield from self.call("eval", **as_input(log))))

    def append(self, session):
        added = self.new_input()
        yield from self.call("session.append", session=session, **as_input(added))
        self.logs[session] = self.logs[session] + added

    def generate(self, session, cancel=False):
        added, seed, keep = self.new_input(), self.rng.getrandbits(32), self.rng.random() < 0.5
        fields = {"max_tokens": self.rng.randint(1, 12), "seed": seed, "ignore_eos": True, "logprobs": True}
        number = self.client.send("generate", session=session, **as_input(added), **fields)
        if self.rng.random() < 0.7:
            yield
        if cancel:
            self.client.send("cancel", target=number, keep=keep)
        try:
            done = self.client.wait(number)
        except Refused as refused:
            assert cancel and refused.code == "cancelled" and ("tokens" in refused.reply) == keep
            done = refused.reply
        if "tokens" in done:
            self.note_generation(self.logs[session] + added, seed, done)
            self.logs[session] = self.logs[session] + added + ids(done["tokens"])

    def cancel(self, session):
        yield from self.generate(session, cancel=True)

    def rollback(self, session):
        self.logs[session] = self.prefix(session)
        yield from self.call("session.rollback", session=session, length=self.length(self.logs[session]))

    def fork(self, session):
        log = self.prefix(session)
        done = yield from self.call("session.fork", session=session, length=self.length(log))
        self.logs[done["session"]] = log
        if len(self.logs) > 3:
            yield from self.call("session.delete", session=session)
            del self.logs[session]

    def play(self, client):
        self.client = client
        self.logs = self.logs or {client.create(): []}
        actions = [self.evaluate, self.generate] * 2 + [self.evaluate_alone, self.append, self.cancel]
        for _ in range(ACTIONS):
            session = self.rng.choice(list(self.logs))
            action = self.rng.choice([self.rollback, self.fork] + actions * (len(self.logs[session]) < LONGEST))
            yield from action(session)

    def check_logs(self, client):
        for session, log in self.logs.items():
            found = client.get(session)
            assert {"tokens": found["tokens"], "images": [span["data"] for span in found["images"]]} == as_input(log)


def interleave(plays):
    while plays:
        plays = [play for play in plays if next(play, "ended") != "ended"]


@pytest.mark.threads
@pytest.mark.parametrize("seed", range(int(os.environ.get("KIMID_SEEDS", 1))))
@pytest.mark.parametrize("model", MODELS)
def test_everything_is_the_same_as_cold(new_daemon, model, seed):
    rng, quant = random.Random(f"{model} {seed}"), ("none", "q8", "q4")[(MODELS.index(model) + seed) % 3]
    daemon = new_daemon(
        model, quant=quant, context=512, max_running=3, save_delay=0, state_memory=LEAST_STATE[model]
    ).start()
    client, image_lengths, results = daemon.client(), {}, []
    if model != "tiny-linear":
        image_lengths = {file: client.call("tokenize", **as_input([file]))["length"] for file in IMAGES}
    players = [Player(rng.getrandbits(32), image_lengths, results) for _ in range(CLIENTS)]
    for _ in range(ROUNDS):
        interleave([player.play(daemon.client(scope=str(index // 2))) for index, player in enumerate(players)])
        engine = daemon.client().call("status")["engine"]
        assert engine["reused"] > 0 and engine["state_used_bytes"] <= engine["state_limit_bytes"]
        daemon.restart(rng.choice([signal.SIGTERM, signal.SIGKILL]), threads=rng.randint(1, 2))
        for index, player in enumerate(players):
            player.check_logs(daemon.client(scope=str(index // 2)))

    cold = new_daemon(model, quant=quant, saved_state_size=0).start().client()
    for index, (op, request, found) in enumerate(results):
        if op == "eval":
            assert np.array_equal(cold.cold(**request)[0], floats(found)), request
        else:
            done = cold.call("generate", scope=str(index), **request)
            assert done["usage"]["reused"] == 0 and done["tokens"] + done["logprobs"] == found, request
    assert len(results) > 30
