"""What a report draws for a paper."""

import base64
import re

import cv2
import numpy as np
import pytest
from support import picture, rows, run, tiny_bundle

from fire_train.images.files import write_image
from fire_train.reports.crops import where_they_differ
from fire_train.reports.tables import Table, as_latex


def test_the_crop_is_where_the_methods_differ():
    first, second = np.zeros((2, 300, 400, 3), np.float32)
    second[150:278, 30:158] = 0.1
    assert where_they_differ([first, second]) == (30, 150, 128)


def test_a_report_has_the_crop_the_kernel_the_costs_and_the_curves(tmp_path):
    write_image(tmp_path / "dark.png", 0.25 * picture(0))
    np.save(tmp_path / "psf.npy", kernel := np.array([[0.0, 1, 0], [0, 4, 2], [0, 0, 0]]))
    words = [f"prior={tiny_bundle(tmp_path / 'a.safetensors')}", f"images={tmp_path / 'dark.png'}", "crop=[20,4,16]"]
    words += ["problem=blur", f"problem.kernel={tmp_path / 'psf.npy'}", "solver=[fire,tv]", "solver.lam=[90,30,10]"]
    run("eval", *words, f"out={(out := tmp_path / 'e')}")
    page = (out / "report.html").read_text()

    def shown(label):
        data = base64.b64decode(re.search(f'alt="{label}[^"]*" src="data:image/png;base64,([^"]*)"', page)[1])
        return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB) / 255

    crop = picture(0)[4:20, 20:36]
    assert shown("truth") == pytest.approx((crop / np.quantile(crop, 0.999)).clip(0, 1), abs=0.03)
    assert shown("kernel")[..., 0] == pytest.approx(kernel / 4, abs=0.01)
    assert "<h2>Schedules</h2>" in page
    assert re.search(r"\| FiRe a \| 3 \| [\d.e-]+ \|\n\| tv \| 0 \|", (out / "table.md").read_text())
    curve = [float(row["psnr"]) for row in rows(out / "figures/convergence.csv") if row["method"] == "FiRe a"]
    assert (len(curve), curve[-1]) == (3, pytest.approx(float(rows(out / "results.csv")[0]["psnr"]), abs=1e-3))
    assert (out / "figures/convergence-blur.pdf").read_bytes().startswith(b"%PDF")


def test_latex_gets_only_letters_that_it_has():
    text = as_latex(Table([("", "method")], [["données λ=5 \N{MICRO SIGN}m 細胞"]]), "t")
    assert r"données $\lambda$=5 $\mu$m U+7D30U+80DE" in text
