"""The daemon's side of systemd's protocols, with the test in the manager's place."""

import contextlib
import ctypes
import fcntl
import os
import select
import socket
import subprocess
import time
from pathlib import Path

import pytest
from harness import ENDLESS, KIMI, PATIENCE, user, wait_until

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000


class Unit:
    """Holds a daemon's sockets from one start to the next, and hears its notifications."""

    def __init__(self, daemon, stack):
        self.daemon, self.heard = daemon, []
        self.main, self.side, self.notices = (
            stack.enter_context(socket.socket(socket.AF_UNIX, kind))
            for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_DGRAM)
        )
        for listener, suffix in ((self.main, ""), (self.side, ".shm")):
            listener.bind(f"{daemon.socket}{suffix}")
            listener.listen()
        self.notices.bind(str(daemon.folder / "notify"))

    def start(self, *sockets, watchdog=0, **flags):
        fds = [listener.fileno() for listener in sockets or (self.side, self.main)]
        moves = " ".join(f"{100 + i}<&{fd}" for i, fd in enumerate(fds))
        places = " ".join(f"{3 + i}<&{100 + i}" for i in range(len(fds)))
        script = (
            f'exec {moves} {places}; export LISTEN_PID=$$ JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2); exec "$@"'
        )
        variables = {"LISTEN_FDS": str(len(fds)), "NOTIFY_SOCKET": self.notices.getsockname()}
        variables |= {"WATCHDOG_USEC": str(int(watchdog * 1e6))} if watchdog else {}
        self.daemon.flags |= {"socket": None, **flags}
        with self.daemon.log_file.open("w") as log:
            command = ["bash", "-c", script, "-", *self.daemon.command()]
            self.daemon.process = subprocess.Popen(command, stderr=log, pass_fds=fds, env=os.environ | variables)

    def hears(self, start, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while select.select([self.notices], [], [], max(0, deadline - time.monotonic()))[0]:
            lines = self.notices.recv(4096).decode().splitlines()
            self.heard += lines
            if any(line.startswith(start) for line in lines):
                return True
        return False

    def forget(self):
        self.hears("nothing", 0)
        self.heard = []

    def wait_for_exit(self):
        """Hears it out, since a full queue of notifications would hold it up."""
        wait_until(lambda: self.hears("nothing", 0) or self.daemon.process.poll() is not None)
        self.hears("nothing", 0)
        process, self.daemon.process = self.daemon.process, None
        return process.returncode

    def stop(self):
        self.daemon.process.terminate()
        assert self.wait_for_exit() == 0, self.daemon.log()


@pytest.fixture
def unit(new_daemon):
    with contextlib.ExitStack() as stack:
        yield Unit(new_daemon(), stack)


def read_each(folder, read):
    """Threads and descriptors may go while their folder is being read."""
    for entry in Path(folder).iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            yield int(entry.name), read(entry)


@contextlib.contextmanager
def frozen(daemon, thread_name):
    """Holds one thread of the daemon still, as a debugger does."""
    names = read_each(f"/proc/{daemon.process.pid}/task", lambda task: (task / "comm").read_text().strip())
    thread = next(number for number, name in names if name == thread_name)
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(PTRACE_SEIZE, thread, None, None) != 0:
        pytest.skip("ptrace is not allowed here")
    ptrace(PTRACE_INTERRUPT, thread, None, None)
    os.waitpid(thread, WAIT_FOR_THREADS)
    try:
        yield
    finally:
        ptrace(PTRACE_DETACH, thread, None, None)


def network_sockets(pid):
    owned = {target for _, target in read_each(f"/proc/{pid}/fd", os.readlink)}
    rows = [row for table in Path(f"/proc/{pid}/net").glob("[tu][cd]p*") for row in table.read_text().splitlines()[1:]]
    return [row for row in rows if f"socket:[{row.split()[9]}]" in owned]


def test_a_waiting_client_is_answered_and_readiness_waits_for_the_model(unit):
    daemon = unit.daemon
    unit.start(quant="q8")
    assert unit.hears("READY=1")
    unit.stop()
    (pack,) = daemon.flags["cache_dir"].rglob("*.pack")
    pack.unlink()

    client = daemon.client()
    waiting = client.send("generate", tokens=[1, 2, 3], max_tokens=2, ignore_eos=True)
    unit.forget()
    with open(f"{pack}.lock") as held:  # as by another daemon that is packing: the load cannot end
        fcntl.flock(held, fcntl.LOCK_EX)
        unit.start()
        assert unit.hears("STATUS=Loading tiny-k3: waiting") and unit.hears("EXTEND_TIMEOUT_USEC=")
        hello = client.call("hello")
        assert hello["state"] == "loading" and "shm" in hello["features"]
        assert "READY=1" not in unit.heard
    assert unit.hears("READY=1")
    assert client.call("hello")["state"] == "ready"
    assert client.wait(waiting)["usage"]["generated"] == 2
    assert network_sockets(daemon.process.pid) == []

    unit.stop()
    assert "STOPPING=1" in unit.heard
    assert daemon.socket.is_socket() and Path(f"{daemon.socket}.shm").is_socket()


@pytest.mark.threads
def test_the_watchdog_is_fed_while_idle_or_advancing_and_not_while_stuck(unit):
    unit.start(watchdog=0.1)
    assert unit.hears("READY=1") and unit.hears("WATCHDOG=1") and unit.hears("WATCHDOG=1")
    client = unit.daemon.client()
    with frozen(unit.daemon, "kimid-engine"):
        client.send("generate", **ENDLESS)
        wait_until(lambda: not unit.hears("WATCHDOG=1", 0.5))
        assert client.call("hello")["state"] == "ready"
    for _ in range(3):
        assert unit.hears("STATUS=Serving tiny-k3: 1 running") and unit.heard[-2] == "WATCHDOG=1"
    unit.stop()


@pytest.mark.threads
def test_it_exits_when_idle_but_not_under_a_client(unit):
    client = unit.daemon.client()
    unit.start(idle_exit=0.05, watchdog=0.04)
    client.call("generate", messages=[user("a secret")], max_tokens=2)
    assert not unit.hears("STOPPING=1", 0.5)
    client.close()
    assert unit.wait_for_exit() == 0
    log = unit.daemon.log()
    assert "<6>idle for" in log and "secret" not in log


def test_a_client_that_an_exiting_daemon_hangs_up_on_reaches_the_next(unit):
    command = [KIMI, "--socket", unit.daemon.socket, "tokenize", "hello"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as kimi:
        unit.main.settimeout(PATIENCE)
        greeted = False
        while not greeted:  # its first connection only probes
            with unit.main.accept()[0] as connection:
                greeted = connection.recv(1)
        unit.start()
        assert kimi.stdout.read().strip()
    assert kimi.returncode == 0
    unit.stop()


def test_a_client_waits_for_a_daemon_that_is_slow_to_start(unit):
    command = [KIMI, "--socket", unit.daemon.socket, "tokenize", "hello"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as kimi:
        with pytest.raises(subprocess.TimeoutExpired):
            kimi.wait(11)  # longer than any other round trip may take
        unit.start()
        assert kimi.stdout.read().strip()
    assert kimi.returncode == 0
    unit.stop()


def test_a_network_socket_is_refused(unit):
    with socket.socket() as unbound:
        unit.start(unit.main, unbound)
    assert unit.wait_for_exit() == 1
    assert unit.daemon.log().startswith("<3>cannot use inherited descriptor 4")


def test_a_job_resumes_without_a_client_and_holds_off_the_idle_exit(unit):
    def job(*arguments, **options):
        command = [KIMI, "--socket", unit.daemon.socket, "job", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=PATIENCE, **options).stdout

    unit.start(job_width=1)
    assert unit.hears("READY=1")
    with frozen(unit.daemon, "kimid-engine"):
        name = job("submit", "-", input='{"prompt": "Once", "max_tokens": 32}\n' * 16).strip()
        unit.daemon.process.terminate()
        assert unit.hears("STOPPING=1")
    assert unit.wait_for_exit() == 0

    unit.start(idle_exit=0.001, watchdog=0.02)
    assert unit.wait_for_exit() == 0

    unit.start(idle_exit=0)
    assert len(job("results", name).splitlines()) == 16
    unit.stop()
