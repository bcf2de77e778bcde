import socket
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from heldout import HeldoutError
from heldout.data import hub, named, web
from heldout.data.corpus import prepare
from heldout.data.settings import DataSettings
from heldout.data.tokenizers.vocabulary import TokenizerSettings
from heldout.support.files import sha256

CONTENT = b" \n = Title = \n \n Some words . \n"


@pytest.fixture
def url(tmp_path):
    (tmp_path / "site").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/file"
        server.shutdown()


@pytest.fixture
def add_corpus(monkeypatch, own_cache):
    def corpus_at(url, hub_configuration=None):
        official = named.CorpusFile("toy/train.txt", sha256(CONTENT), url, hub_configuration)
        monkeypatch.setitem(named.CORPORA, "toy", {"train": official})
        return own_cache / "corpora/toy/train.txt"

    return corpus_at


def test_a_download_is_checked_cached_and_repaired(url, add_corpus):
    target = add_corpus(url, "unreachable, so the second source serves")
    Path("site/file").write_bytes(CONTENT[:-3])
    with pytest.raises(named.Unavailable, match=r"(?s)corrupt.*Put that file at .*toy/train.txt"):
        named.locate("toy", "train")
    assert not target.exists()
    Path("site/file").write_bytes(CONTENT)
    assert named.read_split("toy", "train") == CONTENT
    target.write_bytes(b"damaged")
    assert named.read_split("toy", "train") == CONTENT
    Path("site/file").unlink()
    assert named.read_split("toy", "train") == CONTENT


def test_a_server_that_never_answers_is_given_up_on(add_corpus, monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        add_corpus(f"http://127.0.0.1:{silent.getsockname()[1]}/file")
        with pytest.raises(named.Unavailable, match="HELDOUT_DATA"):
            named.locate("toy", "train")


def test_the_hubs_rows_give_back_the_official_file(add_corpus, monkeypatch):
    rows = ["", " = Title = \n", "", " Some words . \n"]
    assert named.hub_rows(CONTENT.decode()) == rows
    Path("wikitext").mkdir()
    parquet.write_table(pyarrow.table({"text": rows}), "wikitext/train.parquet")
    monkeypatch.setattr(hub, "is_reachable", lambda: True)
    monkeypatch.setattr(hub, "load", lambda *_, load=hub.load: load("wikitext", None))
    add_corpus(None, "wikitext-2-v1")
    assert named.read_split("toy", "train") == CONTENT


def test_a_provided_file_comes_first_and_must_be_official(add_corpus, monkeypatch):
    add_corpus(None)
    monkeypatch.setenv("HELDOUT_DATA", "given")
    Path("given/toy").mkdir(parents=True)
    Path("given/toy/train.txt").write_bytes(CONTENT)
    assert named.read_split("toy", "train") == CONTENT
    Path("given/toy/train.txt").write_bytes(CONTENT + b"!")
    with pytest.raises(HeldoutError, match="not the official file"):
        named.locate("toy", "train")


def test_a_zip_archive_is_the_second_source(url, monkeypatch, own_cache):
    official = named.CorpusFile("toy/train.txt", sha256(CONTENT), url + "-gone", archive=url)
    monkeypatch.setitem(named.CORPORA, "toy", {"train": official})
    Path("site/file").write_bytes(b"no archive")
    with pytest.raises(named.Unavailable, match="not a zip"):
        named.locate("toy", "train")
    with zipfile.ZipFile("site/file", "w") as archive:
        archive.writestr("data/train.txt", CONTENT)
    assert named.read_split("toy", "train") == CONTENT


@pytest.mark.corpora
def test_penn_treebank_has_its_published_counts():
    if not named.is_downloaded("ptb"):
        pytest.skip("HELDOUT_DATA has no ptb folder")
    corpus = prepare(DataSettings("ptb"), TokenizerSettings("word"))
    sizes = [len(split.tokens(corpus.tokenizer)) for split in corpus.splits.values()]
    assert (sizes, corpus.tokenizer.size) == ([929_589, 73_760, 82_430], 10_000)
