"""What the benchmarks share: a private daemon, a client of its protocol, and llama.cpp's benchmark programs."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import zmq

BIN = Path(__file__).resolve().parent.parent / "build/release/bin"
SPECIAL_TOKENS = 256
Reply = dict[str, Any]


class Client:
    def __init__(self, socket: Path) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.RECONNECT_IVL, 10)
        self.socket.connect(f"ipc://{socket}")
        self.replies: dict[int, list[Reply]] = {}

    def send(self, op: str, **fields: Any) -> int:
        number = len(self.replies) + 1
        self.replies[number] = []
        self.socket.send(msgpack.packb({"id": number, "op": op, **fields}))
        return number

    def receive(self) -> Reply:
        """The next reply to any request, with the time of its arrival under "at"."""
        reply: Reply = msgpack.unpackb(self.socket.recv())
        reply["at"] = time.perf_counter()
        if reply["type"] == "error":
            sys.exit(f"kimid: {reply['code']}: {reply['message']}")
        self.replies[reply["id"]].append(reply)
        return reply

    def wait(self, number: int) -> Reply:
        """The request's `done`, with what came before it under "events"."""
        mine = self.replies[number]
        while not mine or mine[-1]["type"] == "event":
            self.receive()
        return {**mine[-1], "events": mine[:-1]}

    def call(self, op: str, **fields: Any) -> Reply:
        return self.wait(self.send(op, **fields))


@dataclass
class Daemon:
    process: subprocess.Popen[bytes]
    socket: Path
    client: Client
    hello: Reply
    start_seconds: float

    def random_ids(self, rng: np.random.Generator, count: int) -> list[int]:
        ids: list[int] = rng.integers(0, self.hello["limits"]["vocabulary"] - SPECIAL_TOKENS, count).tolist()
        return ids

    def peak_bytes(self) -> int:
        """Its highest resident size, mapped pages included."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024


@contextlib.contextmanager
def daemon(*flags: object, state_dir: Path | None = None, prefix: Sequence[str] = ()) -> Iterator[Daemon]:
    """Runs kimid on a socket of its own until the block ends. `prefix` goes before its command."""
    with tempfile.TemporaryDirectory(prefix="kimid-bench") as folder, open(f"{folder}/log", "w") as log:
        socket = Path(folder, "socket")
        own = ["--config=/dev/null", f"--socket={socket}", f"--state-dir={state_dir or Path(folder, 'state')}"]
        started = time.perf_counter()
        process = subprocess.Popen([*prefix, str(BIN / "kimid"), *own, *map(str, flags)], stderr=log)
        client = Client(socket)
        try:
            hello: Reply = {}
            while hello.get("state") != "ready":
                time.sleep(0.01)
                client.send("hello")
                while not client.socket.poll(100):
                    if process.poll() is not None:
                        sys.exit(Path(log.name).read_text())
                hello = client.receive()
            yield Daemon(process, socket, client, hello, time.perf_counter() - started)
        finally:
            client.socket.close()
            process.terminate()
            process.wait()


def token_times(done: Reply) -> list[float]:
    """When each generated token reached the client."""
    return [event["at"] for event in done["events"] for _ in range(len(event.get("tokens", b"")) // 4)]


def processor() -> str:
    info = Path("/proc/cpuinfo").read_text()
    return ", ".join(f"{key} {value}" for key, value in dict(
        re.findall(r"^(model name|cpu family|model)\s*: (.*)", info, re.MULTILINE)).items())  # fmt: skip


def peer_records(program: Path, *arguments: object) -> list[Reply]:
    """The JSON lines that one of llama.cpp's benchmark programs prints."""
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{program} failed:\n{done.stderr[-2000:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
