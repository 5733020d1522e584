import httpx
import pytest
from click.testing import CliRunner

from ap2serve.cli import main
from ap2serve.errors import OptionError
from ap2serve.http import server as http_server
from ap2serve.serving.keys import read_keys
from ap2serve.serving.service import Service
from tests.serve.helpers import serving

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


def test_an_open_server_says_so(server):
    assert [event["level"] for event in server.events("no API key is required")] == ["info"]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"AP2_API_KEY": ""}, "AP2_API_KEY is set but empty"),
        ({"AP2_API_KEY_FILE": "", "AP2_NO_AUTH": "1"}, "AP2_API_KEY_FILE is set but empty"),
        ({"AP2_API_KEY": f"Bearer {KEY}"}, "Entry 1 of"),
        ({"AP2_API_KEY": KEY, "AP2_NO_AUTH": "1"}, "one of them"),
    ],
)
def test_a_doubtful_variable_stops_the_server(monkeypatch, variables, cause):
    monkeypatch.setattr(http_server, "run_server", lambda settings: None)
    result = CliRunner().invoke(main, ["serve"], env=variables)
    assert (result.exit_code, cause in result.output, KEY in result.output) == (1, True, False)


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        (["--host", "0.0.0.0"], True),
        (["--host", ""], True),
        (["--host", "localhost"], False),
        (["--host", "0.0.0.0", "--no-auth"], False),
        (["--host", "0.0.0.0", "--api-key", KEY], False),
    ],
)
def test_own_models_go_beyond_loopback_only_with_a_key_or_on_request(monkeypatch, tmp_path, flags, refused):
    # The bundle is damaged and the socket never listens, so nothing is ever open to the network.
    (tmp_path / "manifest.json").write_text("{")
    monkeypatch.setattr(http_server, "_prepare_process", lambda settings: None)
    monkeypatch.setattr(http_server, "_start", Service)
    result = CliRunner().invoke(
        main, ["serve", "--port", "0", "--device=cpu", f"--models={tmp_path}", *flags]
    )
    assert ("is your own model" if refused else "is not JSON") in result.output
