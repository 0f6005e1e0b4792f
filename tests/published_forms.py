"""Files in the forms in which weights are published, small networks to fill them, and a loopback server for them."""

import hashlib
import io
import os
import sys
import tempfile
import threading
import types
import warnings
import zipfile
from collections import OrderedDict, defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, file_download, hf_hub_url
from torch import nn
from torch.jit._trace import trace  # TorchScript is no longer public, but its files are still around

from fire_train.config.networks import LamaOptions
from fire_train.networks.restorer import scratch_restorer
from fire_train.weights.published import PUBLISHED


def write_plain(tensors, path):
    """DRUNet's, SCUNet's and DnCNN's form, here in the format before torch 1.6."""
    torch.save(OrderedDict(tensors), path, _use_new_zipfile_serialization=False)
    return path


def write_params(tensors, path):
    """Restormer's and SwinIR's form."""
    torch.save({"params": OrderedDict(tensors)}, path)
    return path


def write_lightning_checkpoint(tensors, path, **options):
    """big-lama's best.ckpt: the generator among other networks, with objects of classes that cannot be imported."""
    gone = types.ModuleType("lama_training_only")
    gone.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": gone.__name__})
    gone.DictConfig = type("DictConfig", (), {"__module__": gone.__name__})
    settings, section = gone.DictConfig(), gone.DictConfig()
    vars(settings).update(_content={"generator": section}, _parent=None, ref_type=Any, key_type=str)
    vars(section).update(_content={"ngf": 64}, _parent=settings, cache=defaultdict(dict, env={}), flags={"struct"})
    others = ["discriminator.model0.0.weight", "loss_resnet_pl.impl.conv1.weight", "val_evaluator.scores.fid.weight"]
    state = OrderedDict((f"generator.{key}", tensor) for key, tensor in tensors.items())
    state.update((key, torch.ones(4, 3)) for key in others)
    checkpoint = {
        "epoch": 39,
        "pytorch-lightning_version": "1.2.9",
        "callbacks": {gone.ModelCheckpoint: {"best_model_score": torch.tensor(0.9), "dirpath": "models"}},
        "optimizer_states": [{"state": {0: {"step": 9, "exp_avg": torch.ones(5)}}, "param_groups": [{"lr": 1e-3}]}],
        "state_dict": state,
        "hyper_parameters": settings,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, gone.__name__, gone)
        torch.save(checkpoint, path, **options)
    return path


def write_lama_zip(tensors, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        archive.writestr("big-lama/config.yaml", "generator:\n  kind: ffc_resnet\n")
        archive.writestr("big-lama/models/best.ckpt", write_lightning_checkpoint(tensors, io.BytesIO()).getvalue())
    return path


class _Holder(nn.Module):
    def forward(self, x):
        return x + 1


def write_torchscript(tensors, path, prefix="model.generator."):
    """big-lama.pt: a traced module whose submodules hold the tensors."""
    root = _Holder()
    for key, tensor in tensors.items():
        *parents, name = (prefix + key).split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, _Holder())
            module = getattr(module, parent)
        if name in ("weight", "bias"):
            module.register_parameter(name, nn.Parameter(tensor))
        else:
            module.register_buffer(name, tensor)
    with warnings.catch_warnings(action="ignore"):
        trace(root, torch.zeros(1), check_trace=False).save(str(path))
    return path


def small_network(name, seed=0):
    """deepinv's class for a published name other than big_lama, small and random, in evaluation mode."""
    from deepinv import models

    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        if name == "restormer":
            sizes = {"dim": 8, "num_blocks": (1, 1, 1, 2), "num_refinement_blocks": 1}
            network = models.Restormer(**sizes, LayerNorm_type="WithBias", pretrained=None)
        elif name == "drunet":
            network = models.DRUNet(nc=(8, 16, 16, 32), nb=2, pretrained=None)
        elif name == "scunet":  # its heads of 32 channels fix the width
            network = models.SCUNet(config=(2, 1, 1, 1, 1, 1, 2), pretrained=None)
        else:
            sizes = {"img_size": 16, "window_size": 8, "embed_dim": 12, "depths": (2, 2), "num_heads": (2, 2)}
            scale = {"swinir_x2": 2, "swinir_x3": 3}[name]
            network = models.SwinIR(**sizes, mlp_ratio=2, upscale=scale, upsampler="pixelshuffle", pretrained=None)
    return network.eval()


def small_weights(name, seed=0):
    return dict(small_network(name, seed).state_dict())


def small_lama():
    return scratch_restorer(LamaOptions(width=8, blocks=1), 0).tensors()


def publish(folder, name, tensors=None):
    """Write weights, small random ones by default, in the form and at the place where `serving(folder)` has `name`."""
    path = Path(folder, urlsplit(PUBLISHED[name].url).path.lstrip("/"))
    path.parent.mkdir(parents=True, exist_ok=True)
    write = {"big_lama": write_lama_zip, "drunet": write_plain, "scunet": write_plain}.get(name, write_params)
    return write(small_weights(name) if tensors is None else tensors, path)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path, sends_body = self.server, unquote(urlsplit(self.path).path), self.command == "GET"
        server.requests += [path] * sends_body
        file = server.folder / path.lstrip("/")
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.send_error(401)
        if not file.is_file():
            return self.send_error(404)
        faults = server.faults[self.command]
        content, start = faults.pop(0) if faults else file.read_bytes(), 0
        if isinstance(content, int):
            self.send_response(content)
            self.send_header("Retry-After", str(server.retry_after))
            return self.end_headers()
        version = f'"{hashlib.sha256(content).hexdigest()}"'
        if server.resumes and self.headers["Range"] and self.headers["If-Range"] in (version, None):
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        self.send_response(206 if start else 200)
        self.send_header("ETag", version)
        if server.is_hub:
            self.send_header("X-Repo-Commit", version[1:41])
        if server.states_length:
            self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        if sends_body:
            body = content[start:][: server.drops.pop(0) if server.drops else None]
            server.sent += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@contextmanager
def serving(folder):
    """Serve `folder` as Hugging Face and GitHub, with empty caches, to this process and its children.

    The server has `url`, `requests` (the paths got), `sent` (bytes), and two things to fill for the next replies:
    `drops`, the numbers of bytes after which they break off, and `faults[method]`, their statuses or wrong bodies.
    Checksums are off, since the files are not the published ones.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, tempfile.TemporaryDirectory() as cache:
        server.folder, server.url = Path(folder), f"http://127.0.0.1:{server.server_port}"
        server.requests, server.sent, server.drops, server.resumes, server.states_length = [], 0, [], True, True
        server.faults, server.retry_after, server.token, server.is_hub = {"GET": [], "HEAD": []}, 0, None, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub = {"HF_HUB_CACHE": f"{cache}/hub", "HF_TOKEN_PATH": f"{cache}/token", "HF_HUB_DISABLE_TELEMETRY": "1"}
        mirrors = {"HF_ENDPOINT": server.url, "FIRE_TRAIN_GITHUB_URL": server.url, "no_proxy": "127.0.0.1"}
        ours = {"FIRE_TRAIN_CACHE": cache, "FIRE_TRAIN_CHECKSUMS": "off", "HF_TOKEN": "", "HF_HUB_OFFLINE": ""}
        waits = {"HF_HUB_ETAG_TIMEOUT": 60, "HF_HUB_DOWNLOAD_TIMEOUT": 60}  # whatever the user's own mirror needs
        template = {"HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}"}
        try:
            with (
                mock.patch.dict(os.environ, mirrors | hub | ours | {name: str(s) for name, s in waits.items()}),
                mock.patch.multiple(constants, **hub, **waits, **template, ENDPOINT=server.url, HF_HUB_OFFLINE=False),
                mock.patch.multiple(file_download, **template, create=True),  # older releases keep a copy there
            ):
                assert hf_hub_url("a/b", "c").startswith(server.url), "the tests would reach the real Hub"
                yield server
        finally:
            server.shutdown()
