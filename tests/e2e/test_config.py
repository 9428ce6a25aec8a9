"""The configuration file."""

import json
import os
import re
import subprocess

import pytest
from harness import KIMID, ROOT

SAMPLE = (ROOT / "systemd/kimid.conf").read_text()


def kimid(*flags, **variables):
    inherited = {name: value for name, value in os.environ.items() if not re.match("XDG_|.*_DIRECTORY", name)}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    return subprocess.run([KIMID, *flags], capture_output=True, text=True, env=environment)


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return file


def plan(*flags, **variables):
    done = kimid("--plan", "--json", *flags, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_sample_has_every_key_with_its_default(tmp_path):
    settings = kimid("--help").stdout.split("\nModel:")[1]
    flags = dict(re.findall(r"^  --(\S+)(.*(?:\n {8}.*)?)", settings, re.MULTILINE))
    keys = dict(re.findall(r"^#([a-z-]+) = (.*)", SAMPLE, re.MULTILINE))
    assert keys.keys() == flags.keys()
    for name in keys.keys() - {"model"}:
        default = re.search(r"\(default ([^$ ]+)\)$", flags[name])
        assert not default or keys[name] == default[1], name
    file = write(tmp_path / "all.conf", re.sub(r"^#(?=[a-z])", "", SAMPLE, flags=re.MULTILINE))
    assert kimid("--check-config", "--config", file).stdout == f"{file} is valid\n"


@pytest.mark.parametrize(
    "text",
    [
        "quant = q4\nstate-memory = 64M\n",
        "\ufeffquant = q4\r\n\r\n  \r\nstate-memory = 64M",
        "quant = q4\rstate-memory = 64M\r",
        "; note\n\tQuant=Q4\t\nSTATE_MEMORY\t=  64m # note\n",
        "--quant = \"q4\" ; note\nstate-memory = '64M'\n",
    ],
)
def test_a_file_as_people_type_it_equals_the_flags(tmp_path, text):
    assert plan("--config", write(tmp_path / "k.conf", text)) == plan("--quant=q4", "--state-memory=64M") != plan()


def test_flags_win(tmp_path):
    file = write(tmp_path / "k.conf", "quant = q4\nstate-memory = 64M\n")
    assert plan("--quant=q8", "--config", file) == plan("--quant=q8", "--state-memory=64M")


def test_a_long_path_under_the_home_folder_is_kept_whole(tmp_path, checkpoint):
    model = tmp_path / ("x" * 200) / ("y" * 200) / "a #b; c=d"
    model.parent.mkdir(parents=True)
    model.symlink_to(checkpoint("tiny-linear"))
    write(tmp_path / ".config/kimid/kimid.conf", f'model = "~/{model.relative_to(tmp_path)}"')
    assert plan(HOME=tmp_path) == plan("--config=/dev/null", "--model", model) != plan("--config=/dev/null")


def test_the_default_file_follows_systemd_then_xdg_then_home(tmp_path):
    variables = {}
    for name, below in (("HOME", ".config/kimid"), ("XDG_CONFIG_HOME", "kimid"), ("CONFIGURATION_DIRECTORY", "")):
        variables[name] = tmp_path / name
        file = write(tmp_path / name / below / "kimid.conf", "")
        assert kimid("--check-config", **variables).stdout == f"{file} is valid\n"
    file.unlink()
    assert f"{file} does not exist" in kimid("--check-config", **variables).stdout
    assert kimid("--check-config", "--config", file).returncode == 2


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("\r\n# note\r\nmemroy = 8G", ':3: unknown key "memroy"; the nearest is "memory"'),
        ("effort = low", ':1: unknown key "effort"; the nearest is "thinking-effort"'),
        ("x" * 5000 + " = 1", ":1: unknown key"),
        ("plan = yes", ':1: unknown key "plan"'),
        ("threads = many", ':1: threads cannot be "many": expected a whole number'),
        ("model =", ":1: model cannot be"),
        ("threads = 1\nthreads = 2", ":2: threads was set on line 1 already"),
        ("threads: 2", ":1: expected key = value"),
        ("[kimid]", ":1: this file has no [sections]"),
        ('model = "a', ':1: the closing " is missing'),
        ('model = "a" b', ":1: only a comment may follow"),
        ("state-dir = $HOME/state", ":1: only ~/ is expanded"),
        ("state-dir = “/data”", ":1: the value is in curly quotes"),
        ("state-dir =\xa0/data", ":1: the line holds a no-break space"),
        ("threads = 2".encode("utf-16"), " holds NUL bytes, as UTF-16 does"),
        pytest.param("#" * 2_000_000, " is larger than the limit", id="huge"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, complaint):
    file = write(tmp_path / "k.conf", text)
    done = kimid("--check-config", "--config", file)
    assert done.returncode == 2 and f"{file}{complaint}" in done.stderr
