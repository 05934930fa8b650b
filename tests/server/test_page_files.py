"""How the chat page's files are served. test_page.py runs the page in a browser."""

import mimetypes
import re
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from taut.lm.server import page

FILES = [path for path in Path(page.__file__).parent.iterdir() if path.is_file() and path.suffix != ".py"]


@pytest.fixture
def client():
    app = FastAPI()
    page.add_page(app)
    return TestClient(app)


def test_every_file_has_its_type_whatever_the_system_says(client, monkeypatch):
    mimetypes.init()
    for suffix in (".js", ".css"):
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")  # Some Windows registries say so.
    types = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
    for path in FILES:
        response = client.get("/" if path.name == "index.html" else f"/page/{path.name}")
        assert response.content == path.read_bytes()
        assert response.headers["content-type"].partition(";")[0] == types[path.suffix]
        assert response.headers["x-content-type-options"] == "nosniff"


def test_the_policy_allows_only_the_servers_own_files(client):
    rules = dict(rule.split(" ", 1) for rule in client.head("/").headers["content-security-policy"].split("; "))
    assert rules.pop("require-trusted-types-for") == "'script'"
    assert rules["default-src"] == rules["frame-ancestors"] == rules["trusted-types"] == "'none'"
    assert {*rules.values()} == {"'none'", "'self'"}


def test_no_script_parses_a_string_as_markup():
    """Not every browser enforces the policy's rule against it."""
    sinks = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|DOMParser|ContextualFragment|document\.write|\beval\(")
    assert [path.name for path in FILES if sinks.search(path.read_text("utf-8"))] == []


@pytest.mark.parametrize("name", ["__init__.py", "..%2Fapp.py", "..%5Capp.py", "missing.js"])
def test_no_other_file_is_served(client, name):
    assert client.get(f"/page/{name}").status_code == 404


def test_a_browser_checks_its_copy_of_a_file(client):
    headers = client.get("/page/main.js").headers
    assert headers["cache-control"] == "no-cache"
    assert client.get("/page/main.js", headers={"If-None-Match": headers["etag"]}).status_code == 304
    assert client.get("/page/dom.js", headers={"If-None-Match": headers["etag"]}).status_code == 200
