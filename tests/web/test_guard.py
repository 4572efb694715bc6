"""Who may talk to a local server."""

import pytest
from fastapi.testclient import TestClient

from cnncli import UserError
from cnncli.runtime.web.app import new_app
from cnncli.runtime.web.server import Server, token_for


@pytest.fixture
def client_for(tmp_path):
    (tmp_path / "index.html").write_text("the page")
    return lambda token=None, public=(): TestClient(
        new_app("test", tmp_path, token, public), base_url="http://127.0.0.1:8001"
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"host": "localhost:9000", "origin": "http://localhost:9000"}, 200),  # through a tunnel
        ({"host": "[::1]:8001"}, 200),
        ({"host": "other.example"}, 403),
        ({"host": "127.0.0.1.other.example:8001"}, 403),
        ({"host": "localhost:port"}, 400),
        ({"origin": "http://other.example"}, 403),
        ({"origin": "http://127.0.0.1:9000"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(client_for, headers, status):
    response = client_for().get("/", headers=headers)
    assert response.status_code == status
    assert ("the page" in response.text) == (status == 200)


def test_a_token_comes_as_a_header_or_once_in_the_address(client_for):
    client = client_for("sesame")
    assert client.get("/").status_code == client.get("/shared/style.css").status_code == 401
    assert client.get("/?token=wröng").status_code == 401
    assert client.get("/", headers={"authorization": "Bearer sesame", "host": "lab.example"}).status_code == 200
    opened = client.get("/?token=sesame")
    assert opened.text == "the page" and "sesame" not in str(opened.url)
    assert client.get("/shared/style.css").status_code == 200
    assert client.get("/", headers={"origin": "http://other.example"}).status_code == 403


def test_a_public_path_alone_needs_no_token(client_for):
    client = client_for("sesame", public=["/shared/icon.svg"])
    assert [client.get(path).status_code for path in ("/shared/icon.svg", "/shared/style.css")] == [200, 401]


def test_only_loopback_goes_without_a_token(monkeypatch):
    monkeypatch.delenv("CNN_TOKEN", raising=False)
    assert [token_for(host) for host in ("127.0.0.1", "localhost", "::1")] == [None] * 3
    assert len({token_for(host) for host in ("0.0.0.0", "", "::", "lab.example")} - {None}) == 4
    monkeypatch.setenv("CNN_TOKEN", "sesame")
    assert token_for("127.0.0.1") == "sesame"


def test_a_taken_port_is_a_clear_error():
    first = Server()
    assert first.url == f"http://127.0.0.1:{first.port}/"
    with pytest.raises(UserError, match="another --port"):
        Server(port=first.port)
