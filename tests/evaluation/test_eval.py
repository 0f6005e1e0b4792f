import shutil
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from published_forms import small_weights, write_plain
from scipy import stats
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from support import column, degradation, finish, photo_folder, picture, refusal, rows, run, start, tiny_bundle

from fire_train import NETWORKS, NetworkOptions, Prior, save_bundle
from fire_train.evaluation.store import RowStore
from fire_train.images.files import read_image, write_image
from fire_train.images.tensors import to_batch
from fire_train.networks.restorer import scratch_restorer

QUICK = ["problem=motion_blur", "solver.iterations=3", "accelerator=cpu"]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return tiny_bundle(tmp_path_factory.mktemp("bundle") / "tiny.safetensors", sigma=[0.1, 1], noise=0.02)


def scores(out):
    keys = ("image", "problem", "kernel", "noise", "method")
    return {tuple(map(row.get, keys)): float(row["psnr"]) for row in rows(out / "results.csv")}


def test_scores_are_scikit_images_of_the_saved_pictures_at_their_own_size(tmp_path):
    images = photo_folder(tmp_path / "in", ["a.png", "sub/a.png"], height=41, width=45)
    run("eval", "prior=identity", f"images={images}", f"out={tmp_path / 'e'}")
    results = rows(tmp_path / "e/results.csv")
    assert len(results) == 2 * 4
    for row in results:
        truth, restored = (
            read_image(images / row["image"]),
            read_image(tmp_path / "e/images/identity" / row["problem"] / row["image"]),
        )
        assert float(row["psnr"]) == pytest.approx(peak_signal_noise_ratio(truth, restored, data_range=1), abs=0.05)
        wang = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2, "data_range": 1}
        assert float(row["ssim"]) == pytest.approx(structural_similarity(truth, restored, **wang), abs=0.003)


def test_a_score_ignores_the_other_files_and_the_name(bundle, photos, tmp_path):
    (tmp_path / "alone").mkdir()
    shutil.copy(photos / "4.png", tmp_path / "alone/renamed.png")
    for name, images in (("all", photos), ("one", tmp_path / "alone")):
        run(
            "eval",
            f"prior={bundle}",
            f"images={images}",
            *QUICK,
            "solver.shift=true",
            "precision=fp32",
            f"out={tmp_path / name}",
        )
    assert column(tmp_path / "one/results.csv", "psnr")[0] == pytest.approx(
        column(tmp_path / "all/results.csv", "psnr")[4], abs=2e-4
    )


def test_three_images_on_1_2_and_4_processes_give_the_same_rows(bundle, tmp_path):
    np.save(tmp_path / "k.npy", np.random.default_rng(0).random((2, 3, 3)))
    words = ["eval", f"prior={bundle}", f"images={photo_folder(tmp_path / 'in', 3)}", *QUICK]
    words += ["problem=[blur,mri,ct]", f"problem.kernel={tmp_path / 'k.npy'}", "problem.angles=6"]
    words += ["problem.0.noise=[0.01,0.03]", "solver.iterations=2", "precision=fp32"]
    run(*words, f"out={tmp_path / '1'}")
    finish(start(*words, "devices=4", f"out={tmp_path / '4'}"))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "fire_train",
    ]
    finish(start(*words, f"out={tmp_path / '2'}", command=torchrun))
    for count in "24":
        assert len(rows(tmp_path / count / "results.csv")) == 3 * (4 + 2)
        assert scores(tmp_path / count) == pytest.approx(scores(tmp_path / "1"), abs=5e-3)


def test_it_resumes_but_never_reuses_a_row_from_other_settings_or_weights(tmp_path, monkeypatch, capsys):
    bundle, images, out = tiny_bundle(tmp_path / "a.safetensors"), photo_folder(tmp_path / "in", 3), tmp_path / "e"
    np.save(tmp_path / "k.npy", np.ones((3, 3)))
    words = [
        "eval",
        f"prior={bundle}",
        f"images={images}",
        *QUICK,
        f"problem.kernel={tmp_path / 'k.npy'}",
        f"out={out}",
    ]
    put, computed, stop_at = RowStore.put, [], [2]

    def counting(store, key, row, restored):
        if len(computed) in stop_at:
            stop_at.clear()
            raise KeyboardInterrupt
        computed.append(row.image)
        put(store, key, row, restored)

    def computes(*more):
        computed.clear()
        run(*words, *more)
        return len(computed)

    monkeypatch.setattr(RowStore, "put", counting)
    assert "Interrupted" in refusal(capsys, *words)
    assert (computes(), computes()) == (1, 0)
    first = scores(out)
    changes = ["solver.lam=3", "seed=1", "problem.noise=0.02", "border=2", "prior.degradation.sigma=1"]
    assert [computes(change) for change in changes] == [3] * len(changes)
    assert scores(out / "earlier/results") == first
    assert (computes(), scores(out)) == (0, first)
    write_image(images / "0.png", picture(99))
    assert computes() == 1
    np.save(tmp_path / "k.npy", np.ones((5, 5)))
    assert computes() == 3
    tiny_bundle(bundle, seed=1)
    assert computes() == 3


def test_divergence_is_reported_and_not_averaged(bundle, photos, tmp_path, capsys):
    run("eval", f"prior={bundle}", f"images={photos}", *QUICK, "solver.gamma=100", "solver.lam=0.01", f"out={tmp_path}")
    assert {(row["status"], row["psnr"]) for row in rows(tmp_path / "results.csv")} == {("diverged", "")}
    assert "diverged 6/6" in capsys.readouterr().out


def test_all_solvers_see_one_measurement_and_differences_are_paired(photos, tmp_path):
    bundle = tmp_path / "d.safetensors"
    weights = {key: 0.1 * tensor for key, tensor in small_weights("drunet").items()}
    run("import", write_plain(weights, tmp_path / "d.pth"), "degradation=noise", f"out={bundle}")
    solvers = "solver=[none,direct,pnp,fire,dpir,diffpir,drp,sharp]"
    run("eval", f"prior={bundle}", f"images={photos}", *QUICK, solvers, "seed=[0,1]", f"out={tmp_path / 'e'}")
    results = rows(tmp_path / "e/results.csv")
    assert len(results) == 8 * 6 * 2
    assert len({(row["image"], row["seed"], row["input_psnr"][:6]) for row in results}) == 6 * 2
    none, fire = (
        np.array([float(row["psnr"]) for row in results if row["method"] == m]).reshape(6, 2).mean(1)
        for m in ("none", "d")
    )
    low, high = stats.ttest_rel(fire, none).confidence_interval()
    assert f"\\[{low:+.2f}, {high:+.2f}\\]" in (tmp_path / "e/table.md").read_text()


@pytest.mark.parametrize(
    ("name", "keys", "said"),
    [
        ("jpeg", ["solver=sharp"], "cannot use jpeg"),
        ("jpeg", ["solver=drp"], "cannot use jpeg"),
        ("noise", ["solver=dpir"], "told the noise level"),
        ("noise", ["prior=[identity,identity]", "solver.gamma=[1,1,1]"], "3 values for 2 priors"),
        ("noise", ["solver.lam=[1,2]", "solver.iterations=3"], "a value for each of the 3 iterations"),
        ("noise", ["problem=ct", "problem.like=blurr"], "Did you mean blur?"),
        ("noise", ["problem=ct", "solver=direct"], "ct gives no picture"),
        ("noise", ["problem=mri", "solver=richardson_lucy"], "cannot give a complex image"),
        ("noise", ["problem=jpeg", "solver=wiener"], "needs a linear operator"),
        ("noise", ["prior.degradation.qualty=3"], "Unknown key"),
        ("noise", ["prior=drunt"], "Did you mean drunet?"),
        ("noise", ["prior=absent.safetensors"], "There is no bundle"),
    ],
)
def test_what_cannot_work_is_refused(name, keys, said, photos, tmp_path, capsys):
    bundle = tiny_bundle(tmp_path / "a.safetensors", name)
    assert said in refusal(capsys, "eval", f"prior={bundle}", f"images={photos}", *keys, f"out={tmp_path / 'e'}")


def test_a_mask_file_is_white_where_observed(photos, tmp_path, capsys):
    mask = np.ones((40, 48, 1), np.float32)
    mask[:10] = 0
    write_image(tmp_path / "mask.png", mask)
    words = [
        "eval",
        "prior=identity",
        "solver=none",
        "problem=inpainting",
        f"problem.mask={tmp_path / 'mask.png'}",
        "problem.noise=0",
        f"out={tmp_path / 'e'}",
    ]
    run(*words, f"images={photos / '0.png'}")
    truth = read_image(photos / "0.png")
    assert column(tmp_path / "e/results.csv", "input_psnr") == pytest.approx(
        [peak_signal_noise_ratio(truth, truth * mask)], abs=1e-3
    )
    assert "They must match" in refusal(capsys, *words, f"images={photo_folder(tmp_path / 'in', 1, height=20)}")


def test_12_bit_files_need_their_white_level(tmp_path, capsys):
    write_image(tmp_path / "dark/a.png", picture(0) * 4095 / 65535, bits=16)
    words = ["eval", "prior=identity", "solver=none", "problem=gaussian_blur"]
    assert "white_level=4095" in refusal(capsys, *words, f"images={tmp_path / 'dark'}", f"out={tmp_path / 'e'}")
    run(*words, f"images={tmp_path / 'dark'}", "white_level=4095", f"out={tmp_path / 'e'}")
    assert read_image(tmp_path / "e/images/none/gaussian_blur/a.png").mean() == pytest.approx(
        picture(0).mean(), abs=0.01
    )


def test_hostile_names_stay_text(bundle, tmp_path):
    names = ["=1+1.png", "a_b&c%.png", "<b>.png"]
    (tmp_path / "r.yaml").write_text(
        "methods:\n" + "".join(f"  '{name}|$x^$': {{prior: {bundle}}}\n" for name in names)
    )
    out = tmp_path / "e"
    run("eval", f"recipe={tmp_path / 'r.yaml'}", f"images={photo_folder(tmp_path / 'in', names)}", *QUICK, f"out={out}")
    assert {row["image"] for row in rows(out / "results.csv")} == {"'=1+1.png", "a_b&c%.png", "<b>.png"}
    assert r"a\_b\&c\%.png\textbar{}\$x\textasciicircum{}\$ &" in (out / "table.tex").read_text()
    assert r"| \<b\>.png\|\$x^\$ |" in (out / "table.md").read_text()
    parser, texts = HTMLParser(), []
    parser.handle_data = texts.append
    parser.feed((out / "report.html").read_text())
    assert all(f"motion_blur: {name}" in texts and f"{name}|$x^$" in texts for name in names)


def test_a_folder_with_other_peoples_results_is_left_alone(photos, tmp_path, capsys):
    (tmp_path / "results.csv").write_text("mine")
    assert "did not write" in refusal(capsys, "eval", "prior=identity", f"images={photos}", f"out={tmp_path}")
    assert "out is inside" in refusal(capsys, "eval", "prior=identity", f"images={photos}", f"out={photos / 'e'}")
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("links", "out"),
    [
        ({"link": "in"}, "link/e"),
        ({"in/link": "far"}, "far/e"),
        ({"in/link": "far", "far/link": "further"}, "further/e"),
        ({"in/link": "far/images"}, "far"),
    ],
)
def test_out_is_refused_where_a_link_leads_the_images_to_it(links, out, tmp_path, capsys):
    photo_folder(tmp_path / "in", 1)
    for link, target in links.items():
        (tmp_path / target).mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / target)
    words = ["eval", "prior=identity", f"images={tmp_path / 'in'}", f"out={tmp_path / out}"]
    assert "out is inside" in refusal(capsys, *words)


def test_an_image_that_is_replaced_during_eval_keeps_its_own_score(tmp_path, monkeypatch):
    images, key = photo_folder(tmp_path / "in", 1), RowStore.key
    words = ["eval", "prior=identity", "solver=none", "problem=sr2", f"images={images}"]
    run(*words, f"out={tmp_path / 'calm'}")

    def replacing(*arguments):
        write_image(images / "0.png", picture(99) / 2)
        return key(*arguments)

    monkeypatch.setattr(RowStore, "key", replacing)
    run(*words, f"out={tmp_path / 'e'}")
    assert scores(tmp_path / "e") == scores(tmp_path / "calm")
    run(*words, f"out={tmp_path / 'e'}")
    assert scores(tmp_path / "e") != scores(tmp_path / "calm")


def test_an_enlarging_network_is_given_only_the_grid_that_it_was_trained_on(photos, tmp_path, capsys, plugins):
    class BicubicOptions(NetworkOptions):
        name: str = "bicubic"

        @property
        def upscale(self):
            return 4

    NETWORKS.register(BicubicOptions)(lambda options: torch.nn.Upsample(scale_factor=4, mode="bicubic"))
    prior = Prior(scratch_restorer(BicubicOptions(), 0), degradation("downsample", factor=4, resize="matlab"))
    save_bundle(prior, tmp_path / "a.safetensors")
    np.save(tmp_path / "k.npy", np.ones((3, 3)))
    words = ["eval", f"prior={tmp_path / 'a.safetensors'}", f"images={photos / '0.png'}", "problem=sr4", "border=8"]
    words += ["problem.noise=0", f"out={tmp_path / 'e'}"]
    for keys in (
        ["solver=direct"],
        ["prior.condition=true"],
        ["solver=direct", f"problem.kernel={tmp_path / 'k.npy'}"],
    ):
        assert "Use problem.resize=matlab" in refusal(capsys, *words, *keys)
    run(*words, "solver=direct", "problem.resize=matlab")
    truth = read_image(photos / "0.png")
    small = torch.nn.functional.interpolate(to_batch([truth]), scale_factor=0.25, mode="bicubic", antialias=True)
    expected = prior.restorer.network(small)[0].permute(1, 2, 0).numpy()
    assert column(tmp_path / "e/results.csv", "psnr") == pytest.approx(
        [peak_signal_noise_ratio(truth[8:-8, 8:-8], expected[8:-8, 8:-8], data_range=1)], abs=0.1
    )


def test_diagnose_agrees_with_eval(bundle, tmp_path):
    words = [f"images={photo_folder(tmp_path / 'in', 1)}", *QUICK]
    run("diagnose", f"prior={bundle}", *words, "drift_iterations=3", f"out={tmp_path / 'd'}")
    numbers = rows(tmp_path / "d/diagnostics.csv")
    assert {row["series"] for row in numbers if row["diagnostic"] == "drift"} == {"tiny: R after D", "tiny: R alone"}
    assert sum(row["diagnostic"] == "distance" for row in numbers) == 25
    for series, x, key in (("tiny", "0.4", "solver.gamma=0.4"), ("tiny: sigma", "1", "prior.degradation.sigma=1")):
        run("eval", f"prior={bundle}", *words, key, f"out={tmp_path / x}")
        swept = [float(row["value"]) for row in numbers if (row["series"], row["x"], row["y"]) == (series, x, "")]
        assert swept == column(tmp_path / x / "results.csv", "psnr")
    run("diagnose", f"prior=[{bundle},{bundle}]", *words, "drift_iterations=2", f"out={tmp_path / 'd'}")
    assert sum(row["diagnostic"] == "gamma" for row in rows(tmp_path / "d/diagnostics.csv")) == 21


@pytest.mark.cuda
def test_a_gpu_gives_the_cpus_scores(bundle, photos, tmp_path):
    for name, keys in {"cpu": ["accelerator=cpu", "precision=fp32"], "fp32": ["precision=fp32"], "auto": []}.items():
        run(
            "eval",
            f"prior={bundle}",
            f"images={photos}",
            "solver.iterations=30",
            "solver.lam=5",
            *keys,
            f"out={tmp_path / name}",
        )
    assert scores(tmp_path / "fp32") == pytest.approx(scores(tmp_path / "cpu"), abs=0.01)
    assert scores(tmp_path / "auto") == pytest.approx(scores(tmp_path / "cpu"), abs=0.1)


def test_finished_tables_survive_a_mistake_and_are_set_aside_by_any_change(tmp_path, capsys):
    images, out = photo_folder(tmp_path / "in", ["x" * 250 + ".png"]), tmp_path / "e"
    words = ["eval", "prior=identity", "solver=[none,fire]", "problem=sr2", f"images={images}", f"out={out}"]
    run(*words)
    table = (out / "table.md").read_text()
    assert "border" in refusal(capsys, *words, "border=30")
    assert "where this command writes" in refusal(capsys, *words, f"images={out / 'images'}")
    run(*words)
    assert not (out / "earlier").exists()
    run(*words, "baseline=identity")
    assert (out / "earlier/results/table.md").read_text() == table != (out / "table.md").read_text()
