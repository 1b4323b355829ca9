import hashlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from isotron import hashing
from isotron.hashing import cache_home, file_digest
from tests.support.damage import flip_bit


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    path = tmp_path / "large"
    path.write_bytes(random.Random(0).randbytes(2**17))
    return path


@pytest.fixture
def hashed(monkeypatch):
    paths = []
    computed = hashing._computed
    monkeypatch.setattr(hashing, "_computed", lambda path: paths.append(path) or computed(path))
    return paths


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_of_eight_that_ask_at_once_one_hashes(large, hashed):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(file_digest, [large] * 8)) == {sha256(large)}
    assert hashed == [large]


def test_a_write_is_noticed_though_it_keeps_the_size_and_the_time(large):
    for position in range(5):  # With no pause between them.
        flip_bit(large, position)
        assert file_digest(large) == sha256(large)


def test_a_file_that_takes_anothers_name_is_noticed(large):
    other = Path("other")
    other.write_bytes(large.read_bytes()[::-1])
    os.utime(other, ns=(0, large.stat().st_mtime_ns))
    before = file_digest(large)
    other.replace(large)
    assert file_digest(large) == sha256(large) != before


def test_a_damaged_memory_is_not_believed(large):
    file_digest(large)
    (entry,) = (path for path in (cache_home() / "digests").iterdir() if not path.suffix)
    for position in range(0, entry.stat().st_size, 3):
        flip_bit(entry, position, bit=position % 8)
        assert file_digest(large) == sha256(large)


def test_a_stale_digest_beside_a_file_that_cannot_be_replaced_costs_one_hash(large, hashed, monkeypatch):
    file_digest(large, is_remembered_beside=True)
    flip_bit(large, 0)
    write_text = Path.write_text

    def only_in_the_cache(path, text):
        if path.parent == large.parent:
            raise PermissionError
        write_text(path, text)

    monkeypatch.setattr(Path, "write_text", only_in_the_cache)
    assert {file_digest(large, is_remembered_beside=True) for _ in range(3)} == {sha256(large)}
    assert hashed == [large] * 2


def test_it_works_without_a_cache(large, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(large))  # No folder can be made in a file.
    assert file_digest(large) == sha256(large)


def test_a_small_file_leaves_nothing_behind(large):
    large.write_text("small")
    assert file_digest(large) == sha256(large)
    assert not cache_home().exists()
