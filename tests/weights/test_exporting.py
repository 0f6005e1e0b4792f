"""A prior is of use without this package: in deepinv, in onnxruntime, and from the Hub."""

import deepinv
import numpy as np
import onnxruntime
import pytest
import torch
from published_forms import serving, write_params
from support import TINY, batch, degradation, refusal, run, tiny_bundle, tiny_prior

import fire_train
from fire_train.config.networks import LamaOptions, MemoryUNetOptions
from fire_train.networks.restorer import scratch_restorer
from fire_train.networks.stand_ins import in_standard_operations

SIZES = {"dim": 8, "num_blocks": [1] * 4, "num_refinement_blocks": 0, "heads": [1] * 4, "LayerNorm_type": "WithBias"}


def with_random_weights(options):
    restorer, generator = scratch_restorer(options, 0).eval(), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in restorer.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return restorer


def test_an_onnx_file_runs_at_any_size_in_gray_and_rgb(tmp_path):
    restorer = with_random_weights(MemoryUNetOptions(width=4, blocks=[1, 1]))
    fire_train.save_bundle(fire_train.Prior(restorer, degradation("noise")), tmp_path / "a.safetensors")
    run("export", tmp_path / "a.safetensors", f"out={tmp_path / 'a.onnx'}")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for x in (batch(1, 1, 7), batch(2, 33, 20), batch(2, 9, 12)[:, :1]):
        level = torch.linspace(0.02, 0.1, len(x))
        (result,) = session.run(None, {"image": x.contiguous().numpy(), "noise_level": level.numpy()})
        gray = x.shape[1] == 1
        expected = restorer.network(x.expand(-1, 3, -1, -1), level * 3**0.5 if gray else level).detach()
        expected = expected.mean(1, keepdim=True) if gray else expected
        assert (expected - x).abs().max() > 1e-3
        np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("size", [(16, 24), (24, 40)])
def test_what_is_traced_for_restormer_and_lama_gives_their_results(size):
    x = batch(2, *size)
    for restorer, side in (
        (tiny_prior().restorer, []),
        (with_random_weights(LamaOptions(width=8, blocks=1)), [(x[:, :1] > 0.4).float()]),
    ):
        stand_in = in_standard_operations(restorer)[0].eval()
        torch.testing.assert_close(stand_in(x, *side), restorer.network(x, *side), atol=1e-4, rtol=0)


def test_weights_leave_in_the_form_that_they_came_in(photos, tmp_path):
    tensors = {f"module.{key}": tensor for key, tensor in tiny_prior().restorer.tensors().items()}
    write_params(tensors, tmp_path / "in.pth")
    run(*TINY, f"data={photos}", f"init={tmp_path / 'in.pth'}", "steps=1", "validate=false", f"out={tmp_path / 'run'}")
    for form in ("original", "plain", "deepinv"):
        run("export", tmp_path / "run", f"form={form}", f"out={tmp_path / form}.pth")
    assert torch.load(tmp_path / "original.pth")["params"].keys() == tensors.keys()
    assert torch.load(tmp_path / "plain.pth").keys() == tiny_prior().restorer.tensors().keys()
    theirs, x = deepinv.models.Restormer(**SIZES, pretrained=str(tmp_path / "deepinv.pth")), batch()
    torch.testing.assert_close(theirs(x), fire_train.load_bundle(tmp_path / "run").as_denoiser()(x), atol=1e-5, rtol=0)


def test_kairs_dncnn_loads_in_deepinvs(testdata, tmp_path):
    run("import", testdata / "weights/dncnn_color_blind.pth", "degradation=noise", f"out={tmp_path / 'a.safetensors'}")
    run("export", tmp_path / "a.safetensors", "form=deepinv", f"out={tmp_path / 'a.pth'}")
    ours, x = fire_train.load_bundle(tmp_path / "a.safetensors").as_denoiser(), batch()
    torch.testing.assert_close(deepinv.models.DnCNN(pretrained=str(tmp_path / "a.pth"))(x), ours(x), atol=1e-5, rtol=0)


def test_an_unknown_kind_of_file_is_refused(tmp_path, capsys):
    assert ".onnx" in refusal(capsys, "export", tiny_bundle(tmp_path / "a.safetensors"), f"out={tmp_path / 'a.h5'}")


def test_the_shipped_prior_deblurs_in_deepinvs_own_optimiser():
    x = fire_train.read_image(fire_train.__path__[0] + "/../data/photos/astronaut.png")[..., 60:124, 140:204]
    physics = deepinv.physics.BlurFFT(x.shape[1:], deepinv.physics.functional.gaussian_blur(sigma=(1.5, 1.5)))
    y = physics.A(x) + 0.01 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    denoiser = fire_train.load_bundle("unet_general").as_denoiser()
    assert isinstance(denoiser, deepinv.models.Denoiser)
    keys = {"stepsize": 50.0, "sigma_denoiser": 0.04, "max_iter": 6}
    solved = deepinv.optim.HQS(prior=deepinv.optim.PnP(denoiser), data_fidelity=deepinv.optim.L2(), **keys)(y, physics)
    assert (solved - x).square().mean() < (y - x).square().mean() / 2


def test_a_prior_and_starting_weights_come_from_the_hub(photos, tmp_path, capsys):
    bundle = tiny_bundle(tmp_path / "hub/someone/priors/resolve/main/a.safetensors")
    address, small = (
        "hf://someone/priors/a.safetensors",
        ["problem=sr2", "solver.iterations=1", f"images={photos}/0.png"],
    )
    with serving(tmp_path / "hub"):
        run("eval", f"prior={address}", *small, f"out={tmp_path / 'table'}")
        run(
            *TINY,
            f"init={address}",
            f"data={photos}",
            "steps=1",
            "lr=1e-30",
            "validate=false",
            f"out={tmp_path / 'run'}",
        )
        assert "b.safetensors" in refusal(capsys, "eval", "prior=hf://someone/priors/b.safetensors", *small)
    assert "a,0," in (tmp_path / "table/results.csv").read_text()
    start, end = (fire_train.load_bundle(path).restorer.tensors() for path in (bundle, tmp_path / "run"))
    torch.testing.assert_close(start, end)
