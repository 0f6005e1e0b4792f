import cv2
import numpy as np
from PIL import Image
from support import ROOT

from fire_train.images.files import read_pixels
from fire_train.images.finding import find_images
from fire_train.images.hashes import added, among, sketch


def test_copies_match_and_other_photos_do_not():
    photos = [read_pixels(path) for _, path in find_images([str(ROOT / "data/photos")])]
    known = added("", map(sketch, photos[::2]))
    forms = [
        lambda pixels: pixels.astype(np.uint16) * 16,
        lambda pixels: pixels.astype(np.float32) / 255,
        lambda pixels: np.asarray(Image.fromarray(pixels.squeeze()).convert("L"))[..., None],
        lambda pixels: cv2.resize(pixels, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA),
        lambda pixels: cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 60])[1], cv2.IMREAD_COLOR),
    ]
    for form in forms:
        assert among(known, (sketch(form(photo)) for photo in photos)) == [n % 2 == 0 for n in range(len(photos))]


def test_no_test_image_is_taken_for_a_training_image(testdata):
    training, test = (
        [sketch(read_pixels(path)) for _, path in find_images([str(testdata / name) for name in names])]
        for names in (["bsds398"], ["set3c", "bsd20"])
    )
    assert not any(among(added("", training), test))
