"""What the Ray Serve router answers by itself. uvicorn stands in front of it, as it does in Ray's proxy."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.server import ROOT, reply_on

PROGRAM = """
import sys

import uvicorn
from starlette.routing import request_response

from logitd.cluster.serve import Router
from logitd.server.settings import ServerSettings

router = Router(None, 512, ServerSettings(client_timeout=0.2))
uvicorn.run(request_response(router), fd=int(sys.argv[1]), lifespan="off")
"""


@pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")
def test_a_stalled_body_gets_408():
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", PROGRAM, str(listener.fileno())]
        with subprocess.Popen(command, cwd=ROOT, env=env, pass_fds=[listener.fileno()]) as process:
            try:
                with socket.create_connection(listener.getsockname(), timeout=60) as connection:
                    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
                    assert reply_on(connection).status == 408
            finally:
                process.kill()
