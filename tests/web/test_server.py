import io
import re
import socket
from pathlib import Path

import pytest
from PIL import Image

import kshot_jax as ks
from kshot_jax.web import responses
from kshot_jax.web.routes import STATIC_DIRECTORY
from kshot_jax.web.server import open_listener

BASE_URL = "http://127.0.0.1:8123"
EDIT = {"action": "add-class", "name": "intruder", "client": "a", "id": "1"}


def test_create_app_answers_only_its_own_page(app):
    # The test client calls the app directly, so none of these hosts is contacted.
    for path, base_url, headers in [
        ("/api/edits", BASE_URL, {}),
        ("/secreT/api/edits", BASE_URL, {}),
        ("/sécret/api/edits", BASE_URL, {}),
        ("/secret/api/edits", "http://other.test:8123", {}),
        ("/secret/api/edits", BASE_URL, {"Origin": "http://127.0.0.1:8124"}),
        ("/secret/api/edits", BASE_URL, {"Origin": "null"}),
    ]:
        response = app.client.post(path, json=EDIT, base_url=base_url, headers=headers)
        assert response.status_code == 403
        assert "secret" not in response.text
    assert app.count_labels() == {}


def test_create_app_requires_json_bodies(app):
    assert app.client.post("/secret/api/edits", data="{}", base_url=BASE_URL).status_code == 415


def test_create_app_sets_a_content_security_policy(app):
    assert "default-src 'self'" in app.get("").headers["Content-Security-Policy"]


def test_get_image_serves_only_the_collection(app):
    assert Image.open(io.BytesIO(app.get(f"images/{app.list_ids('red')[0]}/full").data)).size == (8, 8)
    for path in ("images/photos/small", "images/..%2Fm.kshot/full", "static/..%2Fserver.py", "static/../server.py"):
        assert app.get(path).status_code == 404


def test_get_routes_leave_the_snapshot_unchanged(app):
    app.label_first(red=1)
    app.wait_until_analyzed()
    snapshot = app.snapshot
    for view in ("suggested", "unknown", "suspects", "audit", "class"):
        app.get_state(view, name="red")
    app.get(f"api/nearest-labelled/{app.list_ids('red')[1]}")
    assert app.snapshot is snapshot


def test_open_listener_reuses_the_models_port(tmp_path):
    with open_listener(0, tmp_path / "m.kshot") as listener:
        port = listener.getsockname()[1]
    with open_listener(0, tmp_path / "m.kshot") as first, open_listener(0, tmp_path / "m.kshot") as second:
        assert first.getsockname()[1] == port
        assert second.getsockname()[1] != port


def test_open_listener_names_a_port_that_is_in_use():
    with socket.create_server(("127.0.0.1", 0)) as occupant, pytest.raises(ks.InputError, match="Cannot listen on"):
        open_listener(occupant.getsockname()[1], Path("m.kshot"))


def test_responses_have_the_fields_that_the_client_declares():
    source = (STATIC_DIRECTORY / "types.d.ts").read_text()
    interfaces = re.findall(r"interface (\w+)(?: extends (\w+))? \{(.*?)\n\}", source, re.DOTALL)
    declared = {}
    for name, base, body in interfaces:
        declared[name] = {*declared.get(base, ()), *re.findall(r"^  (\w+)\??:", body, re.MULTILINE)}
    expected = {name: value.__required_keys__ for name, value in vars(responses).items() if isinstance(value, type)}
    assert {name: declared.get(name) for name in expected} == expected
