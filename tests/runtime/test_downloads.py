import hashlib
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from published_forms import serving

from fire_train.errors import FireTrainError
from fire_train.runtime import downloads
from fire_train.runtime.downloads import cached_path, fetch
from fire_train.runtime.hub import hub_url

CONTENT = bytes(range(256)) * 9000
INSTEAD = "Give a local file."


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "PAUSES", (0, 0))
    (tmp_path / "w.bin").write_bytes(CONTENT)
    (tmp_path / "a/b/resolve/main").mkdir(parents=True)
    (tmp_path / "a/b/resolve/main/w.bin").symlink_to(tmp_path / "w.bin")
    with serving(tmp_path) as server:
        del os.environ["FIRE_TRAIN_CHECKSUMS"]  # `serving` restores the environment
        yield server


@pytest.fixture(params=["a web server", "the Hub"])
def checked(server, request):
    url = hub_url("a/b", "w.bin") if request.param == "the Hub" else f"{server.url}/w.bin"
    return lambda: fetch(url, title="w", size=None, instead=INSTEAD, sha256=hashlib.sha256(CONTENT).hexdigest())


def from_hub():
    return fetch(hub_url("a/b", "w.bin"), title="w", size=None, instead=INSTEAD)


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


@pytest.mark.parametrize("page", [b"\n<!DOCTYPE html>", b"version https://git-lfs.github.com/", b'{"error": 1}', b""])
def test_a_page_or_placeholder_is_not_kept(server, tmp_path, page):
    (tmp_path / "w.bin").write_bytes(page)
    with pytest.raises(FireTrainError, match="web page"):
        get(server)
    (tmp_path / "w.bin").write_bytes(CONTENT)
    assert get(server).read_bytes() == CONTENT


def test_without_a_server_the_failure_is_quick(server, checked, monkeypatch):
    monkeypatch.setattr(downloads, "PAUSES", (30,))
    server.shutdown()
    server.server_close()
    started = time.monotonic()
    with pytest.raises(FireTrainError, match="cannot be reached"):
        checked()
    assert time.monotonic() - started < 10


def test_an_unwritable_cache_is_named(server, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRE_TRAIN_CACHE", str(tmp_path / "w.bin"))
        with pytest.raises(FireTrainError, match="cannot write in"):
            get(server)


@pytest.mark.parametrize("fault", [429, 503, b'{"error": "busy"}', CONTENT[::-1]], ids=["429", "503", "json", "other"])
def test_a_busy_server_and_a_wrong_body_are_survived(server, checked, fault):
    server.faults = {"GET": [fault], "HEAD": [fault] * isinstance(fault, int)}
    assert checked().read_bytes() == CONTENT
    assert not server.faults["GET"]
    server.requests.clear()
    assert checked().read_bytes() == CONTENT
    assert not server.requests


def test_the_wait_is_as_long_as_the_server_asks(server, checked, monkeypatch):
    waits = []
    monkeypatch.setattr(downloads, "time", type("Clock", (), {"sleep": waits.append}))
    server.faults, server.retry_after = {"GET": [503], "HEAD": []}, 42
    assert checked().read_bytes() == CONTENT
    assert waits == [42]


def test_a_file_with_another_checksum_is_used_only_when_asked(server, checked, tmp_path):
    (tmp_path / "w.bin").write_bytes(other := CONTENT[::-1])
    for _ in range(2):
        with pytest.raises(FireTrainError, match=rf"(?s){hashlib.sha256(other).hexdigest()}.*FIRE_TRAIN_CHECKSUMS=off"):
            checked()
    os.environ["FIRE_TRAIN_CHECKSUMS"], sent = "off", server.sent
    assert checked().read_bytes() == other
    assert server.sent <= sent + 1


def test_the_hubs_cache_is_shared_and_needs_no_server(server):
    theirs = hf_hub_download("a/b", "w.bin")
    server.token = "which nobody has"
    assert str(from_hub()) == theirs
    assert len(server.requests) == 1


def test_the_hubs_token_and_offline_mode_are_obeyed(server, monkeypatch):
    server.token = "hf_mine"
    with pytest.raises(FireTrainError, match="HF_TOKEN"):
        from_hub()
    os.environ["HF_TOKEN"] = server.token
    with monkeypatch.context() as patch, pytest.raises(FireTrainError, match="HF_HUB_OFFLINE"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        from_hub()
    assert not server.requests
    assert from_hub().read_bytes() == CONTENT


@pytest.mark.parametrize("timeout", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_the_endless_timeout_that_guides_to_mirrors_recommend_is_usable(server, timeout):
    code = "from fire_train.runtime.downloads import fetch_latest; print(fetch_latest('hf://a/b/w.bin'), end='')"
    path = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, timeout: "1500000000"}, text=True)
    assert Path(path).read_bytes() == CONTENT


def test_an_hf_address_gives_the_latest_version_or_else_the_cached_one(server, tmp_path):
    latest = partial(downloads.fetch_latest.__wrapped__, "hf://a/b/w.bin")
    assert latest().read_bytes() == latest().read_bytes() == CONTENT
    (tmp_path / "w.bin").write_bytes(CONTENT[::-1])
    assert latest().read_bytes() == CONTENT[::-1]
    server.faults["HEAD"] = [503] * 3
    assert latest().read_bytes() == CONTENT[::-1]
    assert len(server.requests) == 2
    with pytest.raises(FireTrainError, match=r"hf://a/b/gone: .*404"):
        downloads.fetch_latest("hf://a/b/gone")


def test_a_plain_web_server_can_mirror_the_hub(server):
    server.is_hub = False
    assert from_hub().read_bytes() == from_hub().read_bytes() == CONTENT
    assert len(server.requests) == 1


@pytest.mark.parametrize(("kept", "requests"), [(CONTENT, 0), (b'{"error": "busy"}', 1)], ids=["whole", "json"])
def test_what_an_earlier_release_cached_is_used_unless_it_is_a_page(server, checked, kept, requests):
    for url in ("https://huggingface.co/a/b/resolve/main/w.bin", f"{server.url}/w.bin"):
        folder = Path(os.environ["FIRE_TRAIN_CACHE"], "downloads", hashlib.sha256(url.encode()).hexdigest()[:12])
        folder.mkdir(parents=True)
        (folder / "w.bin").write_bytes(kept)
    assert checked().read_bytes() == CONTENT
    assert len(server.requests) == requests


def test_processes_share_one_download_and_need_no_torch(server):
    code = (
        "import sys, fire_train.weights.published as p;"
        f"assert p.fetch('{server.url}/w.bin', title='w', size=None, instead='').stat().st_size == {len(CONTENT)};"
        "assert 'torch' not in sys.modules"
    )
    jobs = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert server.requests == ["/w.bin"]
