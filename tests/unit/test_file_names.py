"""File name conventions: numbered render outputs and texture map sets."""

import pytest

pytestmark = pytest.mark.version_independent


@pytest.mark.parametrize(
    "stem, frames, expected_paths",
    [
        ("shot", [7], ["shot.png"]),
        ("shot", [7, 12], ["shot_0007.png", "shot_0012.png"]),
        ("shot_##", [7, 123], ["shot_07.png", "shot_123.png"]),
        ("", [7], ["0007.png"]),
    ],
)
def test_image_paths_are_numbered_by_frame(server_module, stem, frames, expected_paths):
    assert server_module.build_output_paths(stem, ".png", frames, is_movie=False) == expected_paths


def test_movie_requires_consecutive_frames(server_module):
    assert server_module.build_output_paths("", ".mp4", [1, 2, 3], is_movie=True) == ["movie.mp4"]
    with pytest.raises(server_module.ToolError, match=r"got \[1, 3\]"):
        server_module.build_output_paths("clip", ".mp4", [1, 3], is_movie=True)


def test_texture_set_groups_maps_by_name_and_requires_a_color_map(server_module):
    oak_maps = {"color": "oak_diff_1k.jpg", "normal": "oak_nor_gl_1k.exr", "normal_directx": "oak_nor_dx_1k.png"}
    (texture,) = server_module.find_texture_sets([*oak_maps.values(), "oak_diff.txt", "steel_rough_1k.jpg"])
    assert texture.name == "oak"
    assert texture.texture_maps == oak_maps
