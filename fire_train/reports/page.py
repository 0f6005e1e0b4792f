"""One self-contained HTML page, made of sections."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from fire_train.images.files import encode_png
from fire_train.reports.tables import Best, Table
from fire_train.runtime.files import write_text


class Picture(NamedTuple):
    pixels: np.ndarray
    label: str
    score: str = ""

    @property
    def url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(encode_png(self.pixels)).decode()


class Gallery(NamedTuple):
    title: str
    pictures: Sequence[Picture]


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()
    charts: Sequence[str] = ()
    galleries: Sequence[Gallery] = ()
    code: str = ""


def write_page(path: Path, title: str, summary: str, sections: Sequence[Section]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.tests["best"] = lambda cell: isinstance(cell, Best)
    write_text(path, environment.get_template("page.html").render(title=title, summary=summary, sections=sections))
