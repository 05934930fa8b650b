"""Who may use the server, and what it logs of them."""

import re

import httpx
import pytest
from serving import pooled, served
from starlette.requests import Request

from taut.lm.server.access import check_caller
from taut.lm.server.errors import ApiError

LOOPBACK, LAN = "127.0.0.1", "192.168.1.5"


@pytest.mark.parametrize(
    ("address", "method", "host", "origin", "is_allowed"),
    [
        (LAN, "POST", f"{LAN}:8000", f"http://{LAN}:8000", True),
        (LAN, "POST", "[fd00::5]:8000", "http://[fd00::5]:8000", True),
        (LAN, "POST", "desk.local:8000", "http://desk.local:8000", True),
        (LAN, "POST", f"{LAN}:8000", f"http://{LAN}:3000", False),
        (LAN, "POST", f"{LAN}:8000", "https://site.example", False),
        (LAN, "POST", f"{LAN}:8000", "null", False),
        (LAN, "POST", "site.example:8000", "http://site.example:8000", False),
        (LAN, "GET", "llm.example", None, True),
        (LOOPBACK, "POST", "127.0.0.1:8000", "http://localhost:3000", True),
        (LOOPBACK, "POST", "site.example:8000", "http://site.example:8000", False),
        (LOOPBACK, "POST", "desk.local:8000", "http://desk.local:8000", False),
        (LOOPBACK, "POST", "127.0.0.1:8000", "app://obsidian.md", True),
        (LOOPBACK, "POST", "127.0.0.1:8000", "https://app", False),
        (LOOPBACK, "POST", "127.0.0.1:8000", "chrome-extension://abc", False),
        (LOOPBACK, "POST", "[", "http://[", False),
        (LOOPBACK, "GET", "site.example:8000", None, False),
        (LOOPBACK, "GET", "host.docker.internal:8000", None, True),
        (LOOPBACK, "POST", "proxied.example", None, True),
    ],
)
def test_without_a_key_only_local_pages_and_the_servers_own_are_let_in(address, method, host, origin, is_allowed):
    headers = [(b"host", host.encode())] + ([(b"origin", origin.encode())] if origin else [])
    try:
        check_caller(Request({"type": "http", "method": method, "headers": headers, "server": (address, 8000)}), None)
    except ApiError as refusal:
        assert refusal.status == 403 and not is_allowed
    else:
        assert is_allowed


def test_a_proxy_may_pass_on_a_public_name_only_for_the_status_of_a_single_model(prepared, original):
    released, others = ["/v1/models", f"/v1/models/{prepared.name}", "/metrics"], ["/api/tags", "/v1/responses/a"]

    def statuses(server, **headers):
        return [server.send(path, Host="llm.example", **headers)[0] for path in released + others]

    with pooled(prepared) as server:
        assert statuses(server) == [200, 200, 200, 403, 403]
        assert statuses(server, Origin="http://llm.example") == [403] * 5
    with pooled(prepared, original) as server:
        assert statuses(server) == [403] * 5


def test_a_desktop_app_passes_the_preflight_and_a_site_does_not(prepared):
    with pooled(prepared) as server:
        for origin, status in [
            ("vscode-webview://1a2b", 200),
            ("tauri://localhost", 200),
            ("https://app.example", 400),
        ]:
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert httpx.options(f"{server.url}/api/chat", headers=headers, trust_env=False).status_code == status


def test_each_request_is_one_line_without_its_text(prepared):
    with served(prepared, "--log", "--api-key", "s3cret", key="s3cret") as server:
        reply = server.chat("my secret", model="secret\nforged", extra_body={"secret": 1})
        assert server.send("/", Authorization="")[0] == 200
        assert [server.send(f"/page/{name}.js")[0] for name in ("main", "lost")] == [200, 404]
        server.send("/x%0A2027%20POST%1B?secret=1")
        server.send("/v1/completions", {"prompt": "a", "stop": {"secret": 1}})
        server.send("/v1/models", Authorization="Bearer secret")
    lines = [re.sub(r"=[\d.]+s?(?= total|$| tokens_per)", "=_", line[20:]) for line in server.log.splitlines()]
    counts = f"prompt={reply.usage.prompt_tokens} cached=0 generated={reply.usage.completion_tokens}"
    assert sorted(lines) == [
        "GET / 200 total=_",
        "GET /page/lost.js 404 total=_",
        "GET /v1/models 401 total=_",
        "GET /x%0A2027%20POST%1B 404 total=_",
        f"POST /v1/chat/completions 200 model=tiny {counts} first_token=_ tokens_per_s=_ total=_",
        "POST /v1/completions 400 total=_",
    ]
