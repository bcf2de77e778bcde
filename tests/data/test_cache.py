import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from data.data_support import read_splits, write_files
from support import prose

from heldout.data import cache
from heldout.data.corpus import prepare
from heldout.data.settings import DataSettings, TokenizerSettings


def test_an_edit_that_keeps_size_and_date_is_seen():
    write_files({"a.txt": "a\n" * 10})
    before, stat = read_splits(path="a.txt"), os.stat("a.txt")
    write_files({"a.txt": "b\n" * 10})
    os.utime("a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (before["validation"], read_splits(path="a.txt")["validation"]) == ("a\n", "b\n")


def test_an_interrupted_build_is_not_trusted_and_two_jobs_build_once(own_cache):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("kind", "key", interrupted)
    builds = []
    with ThreadPoolExecutor(4) as pool:
        [folder] = set(pool.map(lambda _: cache.cached("kind", "key", builds.append), range(4)))
    assert len(builds) == 1
    assert not (folder / "half").exists()


def flip(path):
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:1] + bytes([content[1] ^ 1]) + content[2:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


# With 0, every file counts as large, and is hashed only if its size or times have changed.
@pytest.mark.parametrize(
    ("damage", "always_hashed"), [(Path.unlink, 0), (halve, 0), (flip, 0), (flip, 1 << 25)]
)
def test_a_damaged_cache_is_built_again(own_cache, monkeypatch, damage, always_hashed):
    def state():
        corpus = prepare(DataSettings(path="a.txt"), TokenizerSettings())
        return (
            corpus.train.tolist(),
            corpus.splits["validation"].read(),
            corpus.repeats("validation").tolist(),
        )

    monkeypatch.setattr(cache, "_ALWAYS_HASHED_BYTES", always_hashed)
    write_files({"a.txt": prose(100)})
    before = state()
    for path in [each for each in own_cache.glob("*/[!.]*/*") if each.stat().st_size]:
        time.sleep(0.01)  # the file system's clock ticks slowly
        damage(path)
        assert state() == before, path
