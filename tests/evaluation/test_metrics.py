import math

import numpy as np
import pytest
import scipy.stats
import torch
from published_forms import serving
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from fire_train.errors import FireTrainError
from fire_train.evaluation import metrics
from fire_train.evaluation.metrics import Lpips, Protocol, paired_interval, psnr, ssim


def pair(count=3, height=37, width=45):
    rng = torch.Generator().manual_seed(0)
    truth = torch.nn.functional.interpolate(torch.rand(count, 3, 9, 9, generator=rng), (height, width), mode="bilinear")
    return truth + torch.logspace(-0.5, -2, count).view(-1, 1, 1, 1) * torch.randn(truth.shape, generator=rng), truth


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("protocol", [Protocol(), Protocol(clamp=False), Protocol(y_channel=True, border=4)], ids=repr)
def test_scores_equal_scikit_images_even_under_autocast(protocol, count):
    def prepared(image):
        image = image.permute(1, 2, 0).double().numpy()
        image = image.clip(0, 1) if protocol.clamp else image
        return rgb2ycbcr(image)[4:-4, 4:-4, :1] / 255 if protocol.y_channel else image

    x, truth = pair(count)
    with torch.autocast("cpu", torch.bfloat16):
        ours = [score(protocol.prepare(x), protocol.prepare(truth)) for score in (psnr, ssim)]
    wang = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    images = [(prepared(b), prepared(a)) for a, b in zip(x, truth, strict=True)]
    assert ours[0].shape == ours[1].shape == (count,)
    np.testing.assert_allclose(ours[0], [peak_signal_noise_ratio(*two, data_range=1) for two in images], atol=1e-4)
    np.testing.assert_allclose(
        ours[1], [structural_similarity(*two, data_range=1, **wang) for two in images], atol=1e-4
    )


def test_edge_cases_have_stated_values():
    x, truth = pair(2, 10, 40)
    assert psnr(truth, truth).isposinf().all()
    assert ssim(x, truth).isnan().tolist() == [True, True]
    x, truth = pair(2, 11, 11)
    x[0, 0, 0, 0] = math.nan
    for score in (psnr, ssim):
        assert score(Protocol().prepare(x), truth).isnan().tolist() == [True, False]


def test_a_border_must_leave_something():
    assert Protocol(border=4).prepare(torch.ones(1, 3, 9, 20)).shape == (1, 3, 1, 12)
    with pytest.raises(FireTrainError, match=r"(?s)20x10 image.*0 to 4"):
        Protocol(border=5).prepare(torch.ones(1, 3, 10, 20))


def test_the_caption_states_the_protocol():
    assert "RGB clamped to [0, 1], over the whole image" in Protocol().describe()
    assert "luma of RGB without clamping, leaving out a 4-pixel border" in Protocol(False, True, 4).describe()


def test_the_interval_equals_scipys():
    differences = [0.3, -0.1, 0.5, 0.2]
    expected = scipy.stats.ttest_1samp(differences, 0).confidence_interval(0.95)
    assert paired_interval(differences) == pytest.approx((0.225, *expected))
    assert paired_interval([1.0, 1.0]) == (1.0, 1.0, 1.0)
    for few in ([], [1.0], [1.0, math.inf], [1.0, math.nan]):
        assert np.isnan(paired_interval(few)[1:]).all()


@pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")
def test_lpips_uses_the_backbone_file_or_fails(tmp_path, monkeypatch):
    import torchvision
    from torchmetrics.functional.image import learned_perceptual_image_patch_similarity

    assert torchvision.models.AlexNet_Weights.DEFAULT.url == metrics.ALEXNET_URL
    with torch.device("meta"):
        backbone = torchvision.models.alexnet()
    backbone.classifier = torch.nn.Sequential(torch.nn.Linear(1, 1))
    for layer in backbone.to_empty(device="cpu").features:
        getattr(layer, "reset_parameters", lambda: None)()
    monkeypatch.setattr(torchvision.models, "alexnet", lambda weights: backbone if weights else blank())

    def blank():
        with torch.device("meta"):
            return torch.nn.ModuleDict({"features": torchvision.models.AlexNet().features}).to_empty(device="cpu")

    x, truth = pair(2)
    x = x.clamp(0, 1)
    with monkeypatch.context() as patch:
        patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # for torchmetrics' own file, whose format is old
        expected = learned_perceptual_image_patch_similarity(x, truth, "alex", reduction="none", normalize=True)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with serving(tmp_path) as server:
        monkeypatch.setattr(metrics, "ALEXNET_URL", f"{server.url}/alexnet.pth")
        with pytest.raises(FireTrainError, match=r"(?s)alexnet\.pth.*without LPIPS"):
            Lpips("cpu")
        torch.save(backbone.state_dict(), tmp_path / "alexnet.pth")
        torch.testing.assert_close(Lpips("cpu")(x, truth), expected)
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    (tmp_path / "alexnet.pth").rename(tmp_path / "hub/checkpoints/alexnet.pth")
    lpips = Lpips("cpu")
    torch.testing.assert_close(lpips(x[:1], truth[:1]), expected[:1])
    assert lpips(*pair(1, 31, 31)).isfinite().all() and lpips(*pair(1, 30, 64)).isnan().all()


def test_ssim_in_strips_is_that_of_the_whole(monkeypatch):
    truth = torch.rand(2, 3, 203, 30, generator=torch.Generator().manual_seed(0))
    x = truth * torch.linspace(0, 1, 203)[:, None]
    whole = ssim(x, truth)
    monkeypatch.setattr("fire_train.evaluation.metrics.SSIM_STRIP_PIXELS", 1)
    torch.testing.assert_close(ssim(x, truth), whole)
