import socket

import pytest

from tests.serve.helpers import assert_same_answer, serving

FALLBACK = "using stock uvicorn, which is slower under load"


def test_this_release_of_uvicorn_needs_no_fallback(server):
    assert not server.events(FALLBACK)


@pytest.mark.parametrize(
    "change",
    [
        "del impl.HttpToolsProtocol",
        "impl.HttpToolsProtocol.__init__ = lambda *a, init=impl.HttpToolsProtocol.__init__, **k: "
        "init(*a, **k) or delattr(a[0], 'timeout_keep_alive')",
    ],
    ids=["a class is gone", "an attribute is gone"],
)
def test_a_release_with_other_internals_still_serves(change, expected):
    with serving(fault=f"import uvicorn.protocols.http.httptools_impl as impl; {change}") as server:
        assert server.events(FALLBACK)
        assert_same_answer(server.predict(), expected[0])
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
            connection.sendall(b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * 66_000)
            assert connection.recv(12) == b"HTTP/1.1 400"
    assert server.process.returncode == 0
