import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from fire_train.data import open_data, shards


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRE_TRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shards, "PAUSES", (0, 0, 0))
    return tmp_path / "cache"


@pytest.fixture
def photos(tmp_path):
    """20 images whose red is the row, whose green is the column and whose blue is the image's number."""
    (folder := tmp_path / "photos").mkdir()
    for number in range(20):
        rows, columns = np.indices((24, 30))
        pixels = np.dstack([rows, columns, np.full_like(rows, number)]).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:02}.png")
    return folder


@pytest.fixture
def opened():
    def opened(*sources, **options):
        return open_data(
            list(map(str, sources)), **{"patch_size": 8, "validation_images": 0, "white_level": None} | options
        )

    return opened


@pytest.fixture
def draw():
    """The batches of some steps, as one tensor of steps x samples x H x W x 3."""

    def draw(data, steps=range(5), share=range(8), workers=0, seed=0):
        return torch.stack(list(data.loader(seed, steps, 8, share, workers, False)))

    return draw


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path` on loopback. `limit(start)` is how many bytes of a reply are sent before it drops."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / self.path[1:].partition("?")[0]
            http.requests.append(path.name)
            if not path.is_file():
                return self.send_error(404)
            data = path.read_bytes()
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if http.ranges else 0
            if start >= len(data):
                return self.send_error(416)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(data) - start))
            self.end_headers()
            self.wfile.write(data[start:][: http.limit(start)])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.url, http.requests, http.ranges = f"http://127.0.0.1:{http.server_port}", [], True
        http.limit = lambda start: None
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()
