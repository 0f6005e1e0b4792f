import pytest
import torch
from published_forms import (
    publish,
    serving,
    small_lama,
    small_network,
    small_weights,
    write_params,
    write_plain,
    write_torchscript,
)
from support import TINY, batch, column, photo_folder, refusal, rows, run, same_weights
from torch.testing import assert_close

from fire_train.rng import Rng
from fire_train.weights.bundle import load_bundle


@pytest.fixture(scope="module")
def odd_images(tmp_path_factory):
    return photo_folder(tmp_path_factory.mktemp("odd"), 1, height=29, width=37)


@pytest.mark.parametrize(
    ("name", "keys", "scale"),
    [
        ("drunet", ["degradation=noise", "degradation.sigma=[0.01,0.2]"], 1),
        ("scunet", ["recipe=scunet_jpeg"], 1),
        ("swinir_x2", ["recipe=swinir_x2"], 2),
        ("swinir_x3", ["degradation=downsample", "degradation.factor=3"], 3),
        ("restormer", ["degradation=gaussian_blur", "network.input=adjoint"], 1),
    ],
)
def test_import_feeds_the_network_as_its_authors_do_and_export_gives_it_back(name, keys, scale, tmp_path, odd_images):
    network, bundle = small_network(name), tmp_path / "a.safetensors"
    run("import", write_params(network.state_dict(), tmp_path / "a.pth"), *keys, f"out={bundle}")
    prior = load_bundle(bundle)
    degraded, restored = prior.draw(batch(2, 64 * scale, 64 * scale), Rng.of(0, range(2)))
    assert degraded.y.shape[-1] == 64
    seen = degraded.physics.A_adjoint(degraded.y) if name == "restormer" else degraded.y
    with torch.no_grad():
        assert_close(restored, network(seen, degraded.sigma), atol=1e-4, rtol=1e-4)
    assert prior(batch(1, 29, 37)).shape == (1, 3, 29, 37)

    run(
        "eval",
        f"prior={bundle}",
        f"images={odd_images}",
        "solver.iterations=2",
        "solver.gamma=0.01",
        f"out={tmp_path / 'e'}",
    )
    assert len(column(tmp_path / "e/results.csv", "psnr")) == 4
    run("export", bundle, f"out={tmp_path / 'back.pth'}")
    back = torch.load(tmp_path / "back.pth", weights_only=True)
    assert_close(back, {"params": dict(network.state_dict())}, atol=0, rtol=0)


def test_lama_is_told_the_holes_and_refuses_a_blur(tmp_path, capsys):
    weights, bundle = write_torchscript(small_lama(), tmp_path / "big-lama.pt"), tmp_path / "a.safetensors"
    assert "cannot undo gaussian_blur" in refusal(
        capsys, "import", weights, "degradation=gaussian_blur", f"out={bundle}"
    )
    run("import", weights, "degradation=brush_mask", f"out={bundle}")
    x = batch(1, 29, 37)
    degraded, restored = load_bundle(bundle).draw(x, Rng.of(0, [0]))
    assert torch.equal(restored == x, degraded.physics.observed.bool().expand(-1, 3, -1, -1))
    assert "exists already" in refusal(capsys, "import", weights, "degradation=pixel_mask", f"out={bundle}")


def test_an_enlarging_network_needs_its_own_factor(tmp_path, capsys):
    weights = write_params(small_weights("swinir_x3"), tmp_path / "a.pth")
    assert "degradation.factor=3" in refusal(
        capsys, "import", weights, "degradation=downsample", f"out={tmp_path / 'a'}"
    )


def test_an_imported_bundle_is_fine_tuned_and_resumes_exactly(photos, tmp_path):
    bundle = tmp_path / "a.safetensors"
    run(
        "import",
        write_plain(small_weights("drunet"), tmp_path / "a.pth"),
        "degradation=noise",
        "licence=MIT",
        f"out={bundle}",
    )
    words = [word for word in TINY if not word.startswith("network.")] + [
        f"init={bundle}",
        f"data={photos}",
        "validate=false",
    ]
    run(*words, "steps=4", f"out={tmp_path / 'whole'}")
    run(*words, "steps=2", f"out={tmp_path / 'parts'}")
    run(*words, "steps=4", f"out={tmp_path / 'parts'}")
    assert same_weights(tmp_path / "whole/prior.safetensors", tmp_path / "parts/prior.safetensors")
    assert not same_weights(bundle, tmp_path / "whole/prior.safetensors")
    assert load_bundle(tmp_path / "whole/prior.safetensors").provenance.licence == "MIT"


def test_the_papers_tables_fetch_each_network_once_and_never_fill_in_a_missing_row(
    tmp_path, odd_images, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("drunet", "scunet", "swinir_x2"):
        publish(tmp_path / "hub", name)
    publish(tmp_path / "hub", "big_lama", small_lama())
    with serving(tmp_path / "hub") as server:
        for table in ("table2", "table1"):
            run("eval", f"recipe={table}", f"images={odd_images}", "problem=motion_blur", "solver.iterations=2")
        fetched = [path for path in server.requests if "x3" not in path]
        assert len(fetched) == len(set(fetched)) == 4
        assert "SwinIR-M_x3" in refusal(capsys, "eval", "prior=swinir_x3", f"images={odd_images}")
    results = {row["method"]: row for row in rows(tmp_path / "runs/table2/results.csv")}
    missing = {method for method, row in results.items() if row["status"].startswith("no weights")}
    assert missing == {name for name in results if name.endswith(("x3", "random", "Gaussian", "motion"))}
    assert len(results) == 14
    assert all(results[method]["psnr"] == "" for method in missing)
    assert "| FiRe SwinIR x3 | missing | 26.84 |" in (tmp_path / "runs/table2/table.md").read_text()
    assert [row["status"][:10] == "no weights" for row in rows(tmp_path / "runs/table1/results.csv")] == [
        True,
        True,
        False,
        False,
    ]


def test_kairs_ffdnet_is_not_taken_for_a_dncnn(tmp_path, capsys):
    layers = [torch.nn.Conv2d(inputs, outputs, 3) for inputs, outputs in [(13, 96), *[(96, 96)] * 10, (96, 12)]]
    weights = {f"model.{2 * n}.{key}": t for n, layer in enumerate(layers) for key, t in layer.state_dict().items()}
    torch.save(weights, tmp_path / "a.pth")
    said = refusal(capsys, "import", tmp_path / "a.pth", "degradation=noise", f"out={tmp_path / 'a.safetensors'}")
    assert "FFDNet" in said
