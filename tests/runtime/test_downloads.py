import os
import subprocess
import sys
import time

import pytest
from published_forms import serving

from fire_train.errors import FireTrainError
from fire_train.runtime import downloads
from fire_train.runtime.downloads import cached_path, fetch, hub_url

CONTENT = bytes(range(256)) * 9000
INSTEAD = "Give a local file."


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "PAUSES", (0, 0))
    (tmp_path / "w.bin").write_bytes(CONTENT)
    with serving(tmp_path) as server:
        yield server


def get(server, name="w.bin", size=None):
    return fetch(f"{server.url}/{name}", title="the weights", size=size, instead=INSTEAD)


def test_a_file_is_announced_and_fetched_once(server, capsys):
    assert get(server).read_bytes() == CONTENT
    assert "the weights (2.3 MB)" in capsys.readouterr().err
    assert get(server).name == "w.bin"
    assert server.requests == ["/w.bin"]
    assert capsys.readouterr().err == ""


def test_dropped_connections_continue_where_they_stopped(server):
    server.drops = [400_000] * 4
    assert get(server).read_bytes() == CONTENT
    assert len(server.requests) == 5
    assert server.sent < 1.15 * len(CONTENT)


def test_a_server_without_ranges_starts_again(server):
    server.drops, server.resumes = [400_000], False
    assert get(server).read_bytes() == CONTENT


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_run_continues_only_the_same_version(server, tmp_path, changed):
    server.drops = [1_000_000, 0, 0]
    with pytest.raises(FireTrainError, match="connection was lost"):
        get(server)
    assert not cached_path(f"{server.url}/w.bin").exists()
    if changed:
        (tmp_path / "w.bin").write_bytes(CONTENT[::-1])
        os.utime(tmp_path / "w.bin", (1, 1))
    assert get(server).read_bytes() == (CONTENT[::-1] if changed else CONTENT)
    assert (server.sent > 1.2 * len(CONTENT)) == changed


def test_the_known_size_catches_a_cut_that_the_server_does_not_mark(server):
    server.drops, server.states_length = [1_000_000], False
    assert get(server, size=len(CONTENT)).read_bytes() == CONTENT


def test_a_missing_file_names_itself_its_address_and_the_way_out(server):
    with pytest.raises(FireTrainError) as caught:
        get(server, "gone.pth")
    message = str(caught.value)
    assert "404" in message and f"{server.url}/gone.pth" in message and message.endswith(INSTEAD)
    assert len(message.splitlines()) == 3 and len(server.requests) == 1


@pytest.mark.parametrize("page", [b"\n<!DOCTYPE html><p>Sign in", b"version https://git-lfs.github.com/spec/v1", b""])
def test_a_page_or_placeholder_is_not_kept(server, tmp_path, page):
    (tmp_path / "w.bin").write_bytes(page)
    with pytest.raises(FireTrainError, match="web page"):
        get(server)
    (tmp_path / "w.bin").write_bytes(CONTENT)
    assert get(server).read_bytes() == CONTENT


def test_without_a_server_the_failure_is_quick(server, monkeypatch):
    monkeypatch.setattr(downloads, "PAUSES", (30,))
    server.shutdown()
    server.server_close()
    started = time.monotonic()
    with pytest.raises(FireTrainError, match="cannot be reached"):
        get(server)
    assert time.monotonic() - started < 10


def test_an_unwritable_cache_is_named(server, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRE_TRAIN_CACHE", str(tmp_path / "w.bin"))
        with pytest.raises(FireTrainError, match="cannot write in"):
            get(server)


def test_a_mirrored_file_stays_cached_under_another_mirror(server, tmp_path):
    (tmp_path / "a/b/resolve/main").mkdir(parents=True)
    (tmp_path / "a/b/resolve/main/w.bin").write_bytes(CONTENT)
    first = fetch(hub_url("a/b", "w.bin"), title="w", size=None, instead=INSTEAD)
    os.environ["HF_ENDPOINT"] += "/other/"  # `serving` restores it
    assert fetch(hub_url("a/b", "w.bin"), title="w", size=None, instead=INSTEAD) == first
    assert server.requests == ["/a/b/resolve/main/w.bin"]


def test_processes_share_one_download_and_need_no_torch(server):
    code = (
        "import sys, fire_train.weights.published as p;"
        f"assert p.fetch('{server.url}/w.bin', title='w', size=None, instead='').stat().st_size == {len(CONTENT)};"
        "assert 'torch' not in sys.modules"
    )
    jobs = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert server.requests == ["/w.bin"]
