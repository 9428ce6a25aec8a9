#!/usr/bin/env python3
"""Times operations on a session's log through the socket, among few sessions and among many. No weight is used.

bench_store.py [FLAG...]      flags for kimid; the default model will do
"""

import statistics
import sys
import time
from typing import Any

import numpy as np
from benchlib import Client, daemon

CROWDS = (1, 1_000, 10_000)
REPEATS = 50


def timed(client: Client, op: str, **fields: Any) -> tuple[float, dict[str, Any]]:
    started = time.perf_counter()
    done = client.call(op, **fields)
    return (done["at"] - started) * 1000, done


def measure(client: Client, session: str) -> dict[str, float]:
    times: dict[str, list[float]] = {"fork": [], "append": [], "rollback": [], "get": [], "delete": []}
    for _ in range(REPEATS):
        took, fork = timed(client, "session.fork", session=session)
        times["fork"].append(took)
        for op, fields in (
            ("append", {"tokens": [1] * 50}),
            ("rollback", {"length": 4000}),
            ("get", {}),
            ("delete", {}),
        ):
            times[op].append(timed(client, f"session.{op}", session=fork["session"], **fields)[0])
    return {op: statistics.median(samples) for op, samples in times.items()}


def main() -> None:
    with daemon(*sys.argv[1:]) as d:
        session, rng, count = d.client.call("session.create")["session"], np.random.default_rng(1), 1
        for _ in range(40):
            d.client.call("session.append", session=session, tokens=d.random_ids(rng, 200))
        print("median milliseconds, for a session of 8,000 tokens in 40 parts")
        for crowd in CROWDS:
            for _ in range(count, crowd):
                d.client.call("session.fork", session=session, length=500)
            count = crowd
            print(f"among {crowd:6}:", *(f"{op} {ms:.2f}" for op, ms in measure(d.client, session).items()), sep="  ")


if __name__ == "__main__":
    main()
