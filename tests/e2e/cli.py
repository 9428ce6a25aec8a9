"""Running `kimi` in a pipe and on a terminal, and a daemon whose replies a test dictates."""

import contextlib
import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import tempfile
import termios
import threading
import time
from pathlib import Path

import msgpack
import zmq
from harness import KIMI, PATIENCE


class Kimi:
    def __init__(self, socket):
        self.socket = socket
        self.env = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
        self.env |= {"KIMI_SOCKET": str(socket), "TERM": "xterm"}

    def run(self, *arguments, stdin=b"", status=0, **options):
        command = [KIMI, *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, env=self.env, timeout=PATIENCE, **options)
        assert done.returncode == status and b"Sanitizer" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run("--json", *arguments, **options).stdout)

    def failure(self, *arguments, status=1, **options):
        return self.run(*arguments, status=status, **options).stderr.decode()

    def contents(self, session, role="user"):
        return [m["content"] for m in self.json("session", "show", session)["messages"] if m["role"] == role]

    @contextlib.contextmanager
    def terminal(self, *arguments):
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 100, 0, 0))
        command = ["setsid", "--ctty", KIMI, *map(str, arguments)]
        with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=self.env) as process:
            os.close(theirs)
            try:
                yield Terminal(ours, process)
            finally:
                process.kill()
                os.close(ours)


class Terminal:
    def __init__(self, fd, process):
        self.fd, self.process, self.shown, self.seen = fd, process, b"", 0

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def read(self):
        assert select.select([self.fd], [], [], PATIENCE)[0], self.shown
        with contextlib.suppress(OSError):  # a terminal's end of file is EIO
            self.shown += os.read(self.fd, 65536)
            return True
        return False

    def expect(self, text):
        while (at := self.shown.find(text.encode(), self.seen)) < 0:
            assert self.read(), self.shown
        self.seen = at + len(text.encode())

    def expect_prompt(self, number):
        """libedit draws its line before it takes the terminal, which until then would edit the keys itself."""
        self.expect("\x1b[?2004h")
        self.expect(f"{number}> ")
        deadline = time.monotonic() + PATIENCE
        while termios.tcgetattr(self.fd)[3] & termios.ICANON:
            assert time.monotonic() < deadline, self.shown
            time.sleep(0.002)

    def finish(self):
        while self.read():
            pass
        return self.process.wait(PATIENCE)


@contextlib.contextmanager
def scripted(*replies):
    """Yields a Kimi whose every `generate` gets these replies."""
    hello = {"type": "done", "protocol": 1, "state": "ready", "limits": {"frame_bytes": 1 << 20}}

    def serve(router):
        with router, contextlib.suppress(zmq.ContextTerminated):
            while True:
                sender, frame = router.recv_multipart()
                request = msgpack.unpackb(frame)
                for reply in {"hello": [hello], "generate": replies}.get(request["op"], []):
                    router.send_multipart([sender, msgpack.packb({"id": request["id"], "type": "event", **reply})])

    with tempfile.TemporaryDirectory(prefix="kimi") as folder:
        context, socket = zmq.Context(), Path(folder, "sock")
        router = context.socket(zmq.ROUTER)
        router.linger = 0
        router.bind(f"ipc://{socket}")
        threading.Thread(target=serve, args=[router]).start()
        try:
            yield Kimi(socket)
        finally:
            context.term()
