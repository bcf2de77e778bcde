import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from data.data_support import read_splits, write_files

from heldout import HeldoutError
from heldout.data import hub


def test_a_hub_data_set_keeps_its_own_splits():
    for name in ("train", "validation", "test"):
        write_files({f"set/{name}.jsonl": json.dumps({"n": 1, "content": f"{name} text"})})
    found = read_splits(name="hub", dataset="set")
    assert found == {name: f"{name} text\n" for name in ("train", "validation", "test")}
    write_files({"one/train.csv": "a,b\n" + "left,right\n" * 10})
    assert read_splits(name="hub", dataset="one", column="b")["validation"] == "right\n"
    with pytest.raises(HeldoutError, match="cannot be reached"):
        read_splits(name="hub", dataset="nobody/nothing")


def test_small_data_sets_are_told_apart_where_datasets_would_keep_them_in_memory(monkeypatch):
    monkeypatch.setattr("datasets.config.IN_MEMORY_MAX_SIZE", 1e9)
    for name in "first", "second":
        write_files({f"{name}/train.csv": "text\n" + f"{name}\n" * 10})
        assert read_splits(name="hub", dataset=name)["validation"] == f"{name}\n"


@pytest.fixture
def is_reachable(monkeypatch):
    """Asks a Hub on this machine, at the port that it is given."""
    from huggingface_hub import constants

    def ask(port, seconds):
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "_SECONDS_TO_ANSWER", seconds)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        return hub.is_reachable.__wrapped__()

    return ask


def test_a_busy_hub_is_left_to_its_clients_retries(is_reachable):
    class Busy(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert is_reachable(server.server_port, seconds=30)


def test_a_hub_that_refuses_or_never_answers_is_unreachable(is_reachable):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        assert not is_reachable(server.getsockname()[1], seconds=30)
        server.listen()
        assert not is_reachable(server.getsockname()[1], seconds=0.2)
