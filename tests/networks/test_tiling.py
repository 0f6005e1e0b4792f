import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fire_train.networks import tiling


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 3))
def test_tiles_equal_the_whole_for_a_network_that_sees_no_further_than_the_margin(height, width, scale):
    seen = []

    def network(image, mask, level):
        seen.append(max(image.shape[-2:]))
        return functional.interpolate(functional.avg_pool2d(image * mask, 9, 1, 4) * level, scale_factor=scale)

    image, mask = torch.rand(2, 1, 3, height, width, generator=torch.Generator().manual_seed(0))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"LARGEST_WHOLE_IMAGE": 0, "TILE": 16, "MARGIN": 4}.items():
            patch.setattr(tiling, name, value)
        result = tiling.tiled(network, image, [mask, torch.tensor([2.0])], scale)
    assert max(seen) <= 24
    torch.testing.assert_close(result, network(image, mask, 2.0))


def test_tiles_are_few_and_of_one_size():
    tiles = tiling.tiles_of((3000, 2100), 1, 1024, 64, 8)
    assert len(tiles) == 3 * 2
    assert {len(range(3000)[rows.read]) for rows, _ in tiles} == {1088, 1080}
