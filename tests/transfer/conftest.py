import socket

import pytest
from huggingface_hub import constants, hf_api
from mock_hub import TOKEN, MockHub

from taut.cli.app import app
from taut.transfer import planning
from taut.transfer.rates import Rates


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch, own_cache):
    """Give the test an empty store on a machine of known speed, and return the store's folder."""
    monkeypatch.setenv("TAUT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(planning, "measure_rates", lambda *_: Rates(1e9, 2e9, 1e7, 1e6, 1e5))
    return tmp_path / "home" / "models"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, original):
    """Start a Hub that has maker/Tiny-Chat, with an empty download cache. No other address can be reached."""
    hub, connect = MockHub(), socket.socket.connect
    hub.publish("maker/Tiny-Chat", original, card={"license": "apache-2.0"})
    hub.cache = tmp_path / "hf" / "hub"

    def connect_to_mock(own, address):
        assert address == hub.server_address
        return connect(own, address)

    monkeypatch.setattr(socket.socket, "connect", connect_to_mock)
    template = hub.url + constants.HUGGINGFACE_CO_URL_TEMPLATE.removeprefix(constants.ENDPOINT)
    settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(hub.cache)}
    settings |= {"HF_TOKEN_PATH": str(tmp_path / "token"), "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": hub.cache.parent, "HF_HUB_CACHE": hub.cache, "HF_TOKEN": TOKEN}
    for name, value in (environment | {"HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_XET": 1, "no_proxy": "*"}).items():
        monkeypatch.setenv(name, str(value))
    yield hub
    hub.close()


@pytest.fixture
def cli(capsys):
    """Run a command in this process, where the machine's speed and memory can be set. Return what it prints."""

    def run(*arguments):
        capsys.readouterr()
        app([*map(str, arguments)], standalone_mode=False)
        return capsys.readouterr()

    return run
