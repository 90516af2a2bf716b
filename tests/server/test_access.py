import httpx
import pytest

from logitd.server.access import OPEN_PATHS

BODY = {"prompt": "a", "max_tokens": 0}


@pytest.fixture
def stranger(guarded):
    with httpx.Client(base_url=guarded.url, trust_env=False) as client:
        yield client


def test_no_route_escapes_the_key(guarded, stranger):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    assert {"/metrics", "/pause", "/tokenize", "/inference/v1/generate"} < set(paths)
    attempts = [
        {},
        *({"authorization": value} for value in ("Bearer", "Bearer first", "first-key", "Basic first-key")),
        *({"host": value} for value in ("x/health?", "x/health#", "localhost/?")),
    ]
    for path in {*paths, "/openapi.json", "/health/", "/v1/models/", "/unknown", "/static/x"} - set(OPEN_PATHS):
        for method in ("GET", "POST", "OPTIONS"):
            for headers in attempts:
                reply = stranger.request(method, path, headers=headers)
                assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    assert {stranger.get(path).status_code for path in OPEN_PATHS} == {200}


def test_each_key_has_its_own_cache(stranger):
    def cached(key):
        body = {"prompt": [9] * 30, "max_tokens": 1}
        reply = stranger.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached("first-key") == cached("second-key") == 0
    assert cached("second-key") >= 29


def test_listed_origins_get_cors_and_others_do_not(stranger):
    def allowed(origin):
        asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        reply = stranger.options("/v1/completions", headers={"origin": origin, **asks})
        return reply.headers.get("access-control-allow-origin")

    assert allowed("https://app.example") == "https://app.example"
    assert allowed("https://other.example") is None


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"host": host}, 200) for host in ("localhost", "LOCALHOST:1", "0.0.0.0:80", "[::1]:8000", "192.0.2.1")),
        *(({"host": host}, 403) for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80")),
        *(({"origin": origin}, 403) for origin in ("https://evil.example", "null", "http://127.0.0.1:1")),
        ({"host": "localhost:5", "origin": "http://localhost:5"}, 200),
        ({"authorization": "Bearer anything"}, 200),
    ],
    ids=str,
)
def test_a_keyless_server_keeps_foreign_pages_out(server, headers, status):
    reply = server.http.post("/v1/completions", json=BODY, headers=headers)
    assert reply.status_code == status and "access-control-allow-origin" not in reply.headers
