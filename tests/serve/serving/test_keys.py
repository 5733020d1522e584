import subprocess

import httpx
import pytest

from ap2serve.errors import OptionError
from ap2serve.serving.keys import read_keys
from tests.serve.helpers import AP2, serving

KEY = "k7Qw9ZpL2xVb"


def test_only_the_keys_get_in(tmp_path):
    (tmp_path / "keys").write_text(f"# our keys\n{KEY}  # staging\n\n\twith#hash\t#old\n")
    with serving("--api-key-file", tmp_path / "keys", AP2_API_KEY="one, two # spare\n") as server:
        words = [KEY, "with#hash", "one", "two", "#", "staging", "our", "with", "old", "spare", ""]
        admitted = [
            word
            for word in words
            if httpx.get(f"{server.url}/models", headers={"X-API-Key": word}, trust_env=False).is_success
        ]
        assert admitted == words[:4]
        assert [event["keys"] for event in server.events("API keys are required")] == [4]
        assert KEY not in str(server.log())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_gives_the_same_keys_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "keys").write_text(f"{KEY} # café … word\n other \n", encoding, newline=newline)
    assert read_keys((), tmp_path / "keys") == (KEY, "other")


@pytest.mark.parametrize(
    "line", [f"Bearer {KEY}", f"{KEY} staging", f"{KEY},other", f"key = {KEY}", f"{KEY}\t// old", f"“{KEY}”"]
)
def test_any_other_line_is_refused_by_its_number(tmp_path, line):
    (tmp_path / "keys").write_text(f"# ours\ngood\n{line}\n", "utf-8")
    with pytest.raises(OptionError, match="Line 3 of") as refusal:
        read_keys((), tmp_path / "keys")
    assert KEY not in str(refusal.value)


def test_a_source_without_a_key_is_refused(tmp_path):
    (tmp_path / "keys").write_text("# none yet\n")
    for given, file in [((), tmp_path / "keys"), ((" , ",), None), (("",), None)]:
        with pytest.raises(OptionError, match="holds no key"):
            read_keys(given, file)


def test_words_in_the_variable_are_refused_too():
    result = subprocess.run(
        [*AP2, "serve", "--port", "0"],
        env={"AP2_API_KEY": f"Bearer {KEY}"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, "Entry 1 of" in result.stderr, KEY in result.stderr) == (1, True, False)


def test_an_open_server_says_so(server):
    assert [event["level"] for event in server.events("no API key is required")] == ["info"]


def test_an_open_server_beyond_loopback_and_empty_variables_give_warnings(tmp_path):
    # With no model it ends before it listens, so nothing is ever open to the network.
    command = [*AP2, "serve", "--port", "0", "--host", "0.0.0.0", "--log-level", "warning"]
    variables = {"AP2_API_KEY": "", "AP2_API_KEY_FILE": "", "AP2_MODELS": str(tmp_path)}
    log = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60).stderr
    assert "Anyone who can reach 0.0.0.0" in log
    assert log.count("is set, but empty") == 2
