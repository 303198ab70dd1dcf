import asyncio

import pytest

from distmono.core.errors import InputError
from distmono.serving.gate import Gate, digest
from distmono.serving.lifetime import url_of
from distmono.serving.settings import ServiceSettings


def answer(client, app=None, headers=(), token=None, **settings):
    """Call the gate directly: no socket is opened, whatever `client` says."""
    sent = []

    async def agree(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    async def send(message):
        sent.append(message)

    gate = Gate(
        app or agree,
        ServiceSettings(model="", **settings),
        token and digest(token),
        lambda *_: None,
    )
    scope = {"type": "http", "method": "GET", "path": "/v1/model", "client": (client, 1)}
    scope["headers"] = [(name.encode(), text.encode()) for name, text in dict(headers).items()]
    asyncio.run(gate(scope, None, send))
    return sent


@pytest.mark.parametrize(
    ("client", "anonymous", "status"),
    [
        ("127.0.0.1", False, 200),
        ("::1", False, 200),
        ("192.0.2.1", False, 403),
        ("192.0.2.1", True, 200),
    ],
)
def test_without_a_token_only_this_machine_is_answered(client, anonymous, status):
    assert answer(client, allow_anonymous=anonymous)[0]["status"] == status


@pytest.mark.parametrize(
    ("headers", "local", "anonymous"),
    [
        ({"host": "127.0.0.1:8000"}, 200, 200),
        ({"host": "[::1]:8000"}, 200, 200),
        ({"host": "LocalHost:8000", "origin": "http://localhost:8888"}, 200, 200),
        ({"host": "site.example:8000"}, 403, 200),
        ({"host": "site.example:8000", "origin": "http://site.example:8000"}, 403, 200),
        ({"host": "127.0.0.1.site.example"}, 403, 200),
        ({"host": "[::1"}, 403, 200),
        ({"host": "localhost", "origin": "https://site.example"}, 403, 403),
        ({"host": "localhost", "origin": "http://localhost.site.example"}, 403, 403),
        ({"host": "localhost", "origin": "null"}, 403, 403),
    ],
)
def test_without_a_token_no_other_sites_page_is_answered(headers, local, anonymous):
    def status(headers, **settings):
        return answer("127.0.0.1", headers=headers, **settings)[0]["status"]

    assert status(headers) == local
    assert status(headers, allow_anonymous=True) == anonymous
    assert status(headers | {"authorization": "Bearer word"}, token=b"word") == 200


def test_replicas_in_other_folders_get_the_models_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ServiceSettings.of(model="model").model == str(tmp_path / "model")
    assert ServiceSettings.of(model="s3://runs/model").model == "s3://runs/model"


def test_a_failure_shows_the_client_nothing_of_its_cause():
    async def fail(scope, receive, send):
        raise KeyError("a secret")

    start, body = answer("127.0.0.1", fail)
    assert start["status"] == 500
    assert b"secret" not in body["body"]


def test_the_url_is_one_that_this_machine_can_reach():
    head, here = "192.0.2.1", "192.0.2.2"
    assert url_of("0.0.0.0", 80, head, here) == url_of(head, 80, head, here) == f"http://{head}:80"
    assert url_of("::1", 80, head, head) == "http://[::1]:80"
    with pytest.raises(InputError, match=r"--host 0\.0\.0\.0"):
        url_of("127.0.0.1", 80, head, here)
