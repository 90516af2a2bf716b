"""Starting, stopping and failing."""

import json
import re
import signal
import socket
import subprocess
import sys

import pytest

from logitd.cli import build_parser, main
from tests.support.server import FAULTS, ROOT, Server, events, reply_on, wait_until

PATH = "/v1/completions"
SLOW = {"prompt": "a", "cache_salt": "slow", "ignore_eos": True}


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--max-logprobs", "-2"], "--max-logprobs: Input should be greater than or equal to -1"),
        (["--port", "many"], "--port: Input should be a valid integer"),
        (["--dtype", "int4"], "--dtype: invalid choice"),
        (["--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["--api-key", ""], "--api-key: "),
        (["--host", "0.0.0.0"], "--api-key or --allow-unauthenticated"),
        (["--enable-weight-updates", "no/such/folder"], "--enable-weight-updates: "),
        (["one", "--model", "two"], "MODEL and --model differ"),
    ],
)
def test_a_bad_flag_is_one_line(flags, advice, capsys, monkeypatch):
    monkeypatch.delenv("LOGITD_API_KEY", raising=False)
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["serve", *flags]))
    [line] = capsys.readouterr().err.splitlines()
    assert stop.value.code and advice in line


def test_a_flag_that_takes_several_values_may_be_repeated():
    flags = ["--lora-modules", "a=x", "b=y", "--lora-modules", "c=z"]
    assert build_parser().parse_args(["serve", *flags]).lora_modules == ["a=x", "b=y", "c=z"]


def test_a_taken_port_is_reported_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "no/such/model", "--port", str(taken.getsockname()[1])]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "Address already in use" in line and "--port" in line


def test_a_missing_model_is_one_line(tmp_path):
    command = [sys.executable, "-m", "logitd", "serve", str(tmp_path / "absent"), "--port", "0"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "absent" in line


def test_the_reference_lists_every_flag(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["serve", "--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    assert len(flags) > 30 and flags <= set(re.findall(r"--[a-z-]+", (ROOT / "docs/api.md").read_text("utf-8")))


class TestFaults:
    """One server, which the last test kills."""

    @pytest.fixture(scope="class")
    @staticmethod
    def faulty(checkpoints):
        flags = ("--watchdog-timeout", 1.5, "--max-logprobs", 5, "--generation-config", "auto")
        with Server(checkpoints / "0", *flags, program=FAULTS) as server:
            yield server

    def test_flags_reach_the_front_end(self, faulty):
        assert "0 to 5" in faulty.refusal(PATH, prompt="a", logprobs=6)["message"]
        assert "whole vocabulary" in faulty.refusal(PATH, prompt="a", prompt_logprobs=-1)["message"]
        assert len({each["text"] for each in faulty.complete("a", n=4)["choices"]}) == 1

    def test_an_exception_fails_its_own_request_and_logs_no_text(self, faulty):
        body = {"prompt": "private words", "cache_salt": "raise"}
        with faulty.send(PATH, **SLOW, max_tokens=10) as neighbour:
            assert faulty.refusal(PATH, 500, **body)["code"] == "internal_error"
            [event] = faulty.stream(PATH, **body)
            assert event["error"]["type"] == "server_error"
            assert json.load(reply_on(neighbour))["usage"]["completion_tokens"] == 10
        assert "KeyError" in faulty.log and "private" not in faulty.log
        faulty.wait_until_idle()

    def test_a_busy_engine_is_healthy(self, faulty):
        with faulty.send(PATH, **SLOW, max_tokens=36, stream=True) as connection:
            stream = reply_on(connection)
            while stream.read1():
                assert faulty.http.get("/health").status_code == 200

    def test_a_stuck_step_turns_health_and_waiting_clients_to_503(self, faulty):
        assert faulty.refusal(PATH, 503, prompt="a", cache_salt="hang")["code"] == "engine_hung"
        assert faulty.http.get("/health").status_code == 503
        faulty.refusal(PATH, 503, prompt="a")
        faulty.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: faulty.http.get("/health").status_code == 200)
        faulty.wait_until_idle()

    def test_a_dead_engine_fails_its_clients_and_ends_the_process(self, faulty):
        with faulty.send(PATH, **SLOW, max_tokens=1000, stream=True) as connection:
            stream = reply_on(connection)
            assert faulty.refusal(PATH, 503, prompt="a", cache_salt="die")["code"] == "engine_dead"
            assert events(stream.read())[-1]["error"]["code"] == "engine_dead"
        assert faulty.process.wait(30) == 1


def test_sigterm_finishes_running_requests_up_to_the_deadline(checkpoints):
    flags = ("--shutdown-timeout", 3, "--no-enable-logprob")
    with Server(checkpoints / "0", *flags, program=FAULTS, env={"LOGITD_API_KEY": "one, two"}) as server:
        server.refusal(PATH, 401, prompt="a")
        server.key, server.http.headers["authorization"] = "one", "Bearer two"
        assert "--enable-logprob" in server.refusal(PATH, prompt="a", logprobs=0)["message"]

        with (
            server.send(PATH, prompt="a", cache_salt="hang", max_tokens=1) as short,
            server.send(PATH, **SLOW, max_tokens=8000, stream=True) as long,
        ):
            server.wait_for(open_requests=2)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: "with 2 requests still open" in server.log)
            server.process.send_signal(signal.SIGUSR1)
            assert json.load(reply_on(short))["usage"]["completion_tokens"] == 1
            assert events(reply_on(long).read())[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
