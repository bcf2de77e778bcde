import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pytest
from pyarrow import parquet

from heldout import HeldoutError
from heldout.data import hub, named
from heldout.data.corpus import prepare
from heldout.data.settings import DataSettings, TokenizerSettings
from heldout.support.files import sha256

CONTENT = b" \n = Title = \n \n Some words . \n"


@pytest.fixture
def faults():
    """How the server fails its next requests, in order. It serves files once none is left."""
    return []


@pytest.fixture
def url(tmp_path, faults, monkeypatch):
    over = threading.Event()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop(0) if faults else None
            if fault == "busy":
                self.send_error(503)
            elif fault == "endless":
                with suppress(ConnectionError):
                    self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                    for _ in range(100):
                        self.wfile.write(bytes(1 << 20))
            elif fault in ("cut short", "silent"):
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\nthe start")
                over.wait(None if fault == "silent" else 0)
            else:
                over.wait(6 if fault == "stall" else 0)
                super().do_GET()

    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    (tmp_path / "site").mkdir()
    handler = partial(Handler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/file"
        over.set()
        server.shutdown()


@pytest.fixture
def add_corpus(monkeypatch, own_cache):
    def corpus_at(url, hub_configuration=None):
        urls = (url,) if url else ()
        official = named.CorpusFile("toy/train.txt", sha256(CONTENT), urls, hub_configuration)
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


@pytest.mark.parametrize(
    "fault", ["busy", "cut short", "silent", pytest.param("stall", marks=pytest.mark.slow)]
)
def test_a_download_outlasts_a_passing_fault(url, faults, add_corpus, monkeypatch, fault):
    if fault == "silent":
        monkeypatch.setattr(named, "_SECONDS_OF_SILENCE", 0.3)
    Path("site/file").write_bytes(CONTENT)
    target = add_corpus(url)
    faults.append(fault)
    assert named.read_split("toy", "train") == CONTENT
    assert not faults
    assert [each.name for each in target.parent.glob("[!.]*")] == ["train.txt"]


@pytest.mark.parametrize("fault", ["busy", "silent"])
def test_a_server_that_keeps_failing_is_given_up_on(url, faults, add_corpus, monkeypatch, fault):
    monkeypatch.setattr(named, "_SECONDS_OF_SILENCE", 0.05)
    target = add_corpus(url)
    faults.extend([fault] * 9)
    with pytest.raises(named.Unavailable, match="HELDOUT_DATA"):
        named.locate("toy", "train")
    assert not target.exists()


def test_an_endless_download_stops(url, faults, add_corpus, monkeypatch):
    monkeypatch.setattr(named, "_MAX_DOWNLOAD_BYTES", 3_000_000)
    target = add_corpus(url)
    faults.append("endless")
    with pytest.raises(named.Unavailable, match="larger"):
        named.locate("toy", "train")
    assert not list(target.parent.glob("[!.]*"))


def test_an_archive_that_unpacks_to_too_much_stops(url, add_corpus, monkeypatch):
    monkeypatch.setattr(named, "_MAX_DOWNLOAD_BYTES", 10_000)
    add_corpus(url + ".zip")
    with zipfile.ZipFile("site/file.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.txt", bytes(100_000))
    with pytest.raises(named.Unavailable, match="larger"):
        named.locate("toy", "train")


def test_ranks_that_start_together_download_once(url, faults, add_corpus):
    Path("site/file").write_bytes(CONTENT)
    add_corpus(url)
    faults.extend([None] * 4)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: named.read_split("toy", "train"), range(4))) == {CONTENT}
    assert len(faults) == 3


def test_the_hubs_rows_give_back_the_official_file(add_corpus, monkeypatch):
    rows = ["", " = Title = \n", "", " Some words . \n"]
    assert named.hub_rows(CONTENT.decode()) == rows
    Path("wikitext").mkdir()
    parquet.write_table(pyarrow.table({"text": rows}), "wikitext/train.parquet")
    monkeypatch.setattr(hub, "is_reachable", lambda: True)
    monkeypatch.setattr(hub, "load", lambda *_, load=hub.load: load("wikitext", None))
    add_corpus(None, "wikitext-2-v1")
    assert named.read_split("toy", "train") == CONTENT


@pytest.mark.parametrize(("name", "split"), [("prose.txt", "train"), ("tinyshakespeare", "test")])
def test_a_corpus_or_split_that_does_not_exist_is_refused(name, split):
    with pytest.raises(HeldoutError, match=name):
        named.read_split(name, split)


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
    official = named.CorpusFile("toy/train.txt", sha256(CONTENT), (url, url + ".zip"))
    monkeypatch.setitem(named.CORPORA, "toy", {"train": official})
    Path("site/file.zip").write_bytes(b"no archive")
    with pytest.raises(named.Unavailable, match="not a zip"):
        named.locate("toy", "train")
    with zipfile.ZipFile("site/file.zip", "w") as archive:
        archive.writestr("data/train.txt", CONTENT)
    assert named.read_split("toy", "train") == CONTENT


@pytest.mark.corpora
def test_penn_treebank_has_its_published_counts():
    if not named.is_downloaded("ptb"):
        pytest.skip("HELDOUT_DATA has no ptb folder")
    corpus = prepare(DataSettings(name="ptb"), TokenizerSettings(kind="word"))
    sizes = [len(split.tokens(corpus.tokenizer)) for split in corpus.splits.values()]
    assert (sizes, corpus.tokenizer.size) == ([929_589, 73_760, 82_430], 10_000)


def test_text8_comes_from_its_archive_and_is_cut_in_three(url, monkeypatch, own_cache, cli):
    content = b" one line of lower case words without an end" * 10
    official = replace(named.CORPORA["text8"]["all"], sha256=sha256(content), urls=(url + ".zip",))
    monkeypatch.setitem(named.CORPORA, "text8", {"all": official})
    spans = {
        split: tuple(each * len(content) // 10**8 for each in span)
        for split, span in named._SPANS["text8"].items()
    }
    monkeypatch.setitem(named._SPANS, "text8", spans)
    with zipfile.ZipFile("site/file.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("text8", content)
    assert cli("train", "data=text8", "model=ngram", "out=run").code == 0
    splits = prepare(DataSettings(name="text8"), TokenizerSettings(kind="char")).splits.values()
    assert [e.read().encode() for e in splits] == [content[:396], content[396:418], content[418:]]
    assert cli("eval", "run", "--split", "test", "--json").json()["tokens"] == 22


@pytest.fixture
def small_wikitext_103(monkeypatch, own_cache):
    """Gives WikiText-103 the counts of CONTENT, which has 10 tokens of 6 types."""
    splits = named.CORPORA["wikitext-103"]
    small = {name: replace(e, tokens=10, types=e.types and 6) for name, e in splits.items()}
    monkeypatch.setitem(named.CORPORA, "wikitext-103", small)


def test_wikitext_103_is_rebuilt_from_the_hubs_rows(small_wikitext_103, monkeypatch, cli):
    Path("wikitext").mkdir()
    for split in ("train", "validation", "test"):
        rows = named.hub_rows(CONTENT.decode())
        parquet.write_table(pyarrow.table({"text": rows}), f"wikitext/{split}.parquet")

    def load(name, configuration, load=hub.load):
        assert (name, configuration) == ("Salesforce/wikitext", "wikitext-103-v1")
        return load("wikitext", None)

    monkeypatch.setattr(hub, "is_reachable", lambda: True)
    monkeypatch.setattr(hub, "load", load)
    assert cli("train", "data=wikitext-103", "model=ngram", "out=run").code == 0
    assert named.read_split("wikitext-103", "train") == CONTENT
    assert cli("eval", "run", "--split", "test", "--json").json()["tokens"] == 10


@pytest.mark.parametrize(
    ("content", "flaw"),
    [
        (CONTENT[2:], "has 9 words and line ends, and should have 10"),
        (CONTENT.replace(b"Some", b"words"), "has 5 distinct words, and should have 6"),
        (CONTENT.replace(b"Some", b"Other"), "a copy of toy/other.txt"),
        (b"\xff", "not UTF-8"),
    ],
)
def test_a_file_without_a_checksum_is_checked_by_its_counts(
    small_wikitext_103, monkeypatch, content, flaw
):
    other = named.CorpusFile("toy/other.txt", sha256(CONTENT.replace(b"Some", b"Other")))
    monkeypatch.setitem(named.CORPORA, "toy", {"train": other})
    monkeypatch.setenv("HELDOUT_DATA", "given")
    path = Path("given/wikitext-103/wiki.train.tokens")
    path.parent.mkdir(parents=True)
    path.write_bytes(CONTENT)
    assert named.locate("wikitext-103", "train") == path
    path.write_bytes(content)
    with pytest.raises(HeldoutError, match=flaw):
        named.locate("wikitext-103", "train")


@pytest.mark.corpora
def test_words_are_counted_as_the_wikitext_paper_counts_them():
    assert named._count_words(named.locate("wikitext-2", "train")) == (2_088_628, 33_278)
    for split in ("validation", "test"):  # WikiText-103 has the same articles
        tokens, _ = named._count_words(named.locate("wikitext-2", split))
        assert tokens == named.CORPORA["wikitext-103"][split].tokens
