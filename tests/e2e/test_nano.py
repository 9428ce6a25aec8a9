"""The toy model that comes with the daemon, and the tour that shows it."""

import functools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BUILD, PATIENCE, ROOT, user

sys.path.insert(0, str(ROOT / "tools"))
from nano import evaluate, phrases  # noqa: E402

TOUR = [ROOT / "tools" / "run"]
TOUR_OPTIONS = {"env": os.environ | {"KIMID_BUILD": str(BUILD)}, "stdin": subprocess.DEVNULL, "text": True}


@pytest.fixture
def nano(connect):
    return connect(ROOT / "models" / "kimi-nano")


def test_it_is_the_default_model_and_says_that_it_is_a_toy(new_daemon):
    client = new_daemon().start(model=None).client()
    assert client.call("hello")["model"] == "kimi-nano"
    done = client.call("generate", messages=[user("Hello")], temperature=0)
    assert done["finish"] == "stop"
    assert "toy" in done["message"]["content"] and "kimi pull" in done["message"]["content"]


def test_the_checkpoint_stays_small():
    assert sum(file.stat().st_size for file in (ROOT / "models" / "kimi-nano").iterdir()) <= 12e6


@pytest.mark.parametrize("skill", [skill for skill in evaluate.SKILLS if "exchanges" not in skill])
def test_each_skill_on_a_few_unseen_cases(nano, skill):
    assert evaluate.score(functools.partial(nano.call, "generate"), skill, count=10) >= 0.8


def test_training_never_spells_a_value_that_is_kept_for_measuring():
    words = set(re.findall(r"\w+", str(phrases.TRAINING).lower()))
    assert not words & phrases.UNSEEN_VALUES


def test_it_thinks_through_a_sum(nano):
    message = nano.call("generate", messages=[user("What is 58 + 67?")], temperature=0)["message"]
    assert "8+7=15" in message["reasoning_content"]
    assert message["content"] == "58 + 67 = 125."


def test_a_rollback_changes_what_it_remembers(nano):
    session = nano.create()

    def say(text):
        return nano.call("generate", session=session, messages=[user(text)], temperature=0)["message"]["content"]

    say("My name is Ada.")
    say("Call me Grace.")
    assert say("What is my name?") == "Your name is Grace."
    nano.call("session.rollback", session=session, turns=2)
    assert say("What is my name?") == "Your name is Ada."
    nano.call("session.rollback", session=session, turns=0)
    assert say("What is my name?") == "You have not told me your name."


def test_the_tour():
    tour = subprocess.run(TOUR, capture_output=True, timeout=PATIENCE, **TOUR_OPTIONS)
    assert tour.returncode == 0, tour.stdout + tour.stderr
    assert re.findall(r"Your name is (\w+)", tour.stdout) == ["Ada", "Grace", "Ada", "Grace"]
    assert re.search(r"[1-9]\d* reused", tour.stdout)
    for answer in ("= 132", "green triangle", "get_weather", "Lisbon: 21 C and sunny", "= 42", "= 75", "= 94"):
        assert answer in tour.stdout


def test_an_interrupted_tour_leaves_nothing_behind():
    with subprocess.Popen(TOUR, stdout=subprocess.PIPE, start_new_session=True, **TOUR_OPTIONS) as tour:
        next(line for line in tour.stdout if line.startswith("$ "))
        folder = Path(f"/proc/{tour.pid}/cwd").resolve()
        children = Path(f"/proc/{tour.pid}/task/{tour.pid}/children").read_text().split()
        os.killpg(tour.pid, signal.SIGINT)
        assert tour.wait(PATIENCE) == 130
    assert children and not any(Path("/proc", child).exists() for child in children)
    assert not folder.exists()


def test_the_tour_says_why_a_model_does_not_load(tmp_path):
    tour = subprocess.run([*TOUR, tmp_path], capture_output=True, timeout=PATIENCE, **TOUR_OPTIONS)
    assert tour.returncode == 1
    assert "config.json" in tour.stderr
