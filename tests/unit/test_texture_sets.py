"""Grouping of texture maps by file name, and the search for a model's textures."""

import operator
import os

import pytest
from support.server_import import import_server

pytestmark = pytest.mark.version_independent

# The role of each file, or None for a map that is only named in a warning, by the set's vendor.
TEXTURE_SETS = {
    "ambientcg": {
        "Metal032_2K-JPG_Color.jpg": "color",
        "Metal032_2K-JPG_Metalness.jpg": "metallic",
        "Metal032_2K-JPG_NormalGL.jpg": "normal",
        "Metal032_2K-JPG_NormalDX.jpg": "normal_directx",
        "Metal032_2K-JPG_Displacement.jpg": "height",
        "Metal032_2K-JPG_Emission.jpg": "emission",
        "Metal032_2K-JPG_AmbientOcclusion.jpg": None,
    },
    "poliigon_metalness": {
        "MetalRust001_COL_2K_METALNESS.jpg": "color",
        "MetalRust001_METALNESS_2K_METALNESS.jpg": "metallic",
        "MetalRust001_ROUGHNESS_2K_METALNESS.jpg": "roughness",
        "MetalRust001_NRM16_2K_METALNESS.tif": "normal_unspecified",
        "MetalRust001_MASK_2K_METALNESS.png": "opacity",
    },
    "poliigon_specular": {
        "Tiles05_COL_VAR1_3K.jpg": "color",
        "Tiles05_GLOSS_3K.jpg": "gloss",
        "Tiles05_DISP16_3K.tif": "height",
        "Tiles05_ALPHAMASKED_3K.png": "alpha_masked",
        "Tiles05_REFL_3K.jpg": None,
    },
    "substance": {
        "Lamp_Base_color.png": "color",
        "Lamp_Normal_OpenGL.png": "normal",
        "Lamp_Normal_DirectX.png": "normal_directx",
        "Lamp_Emissive_Color.png": "emission",
        "Lamp_Metallic_Roughness.png": "orm",
        "Lamp_MetallicSmoothness.tga": "metallic_smoothness",
        "Lamp_Mixed_AO.png": None,
        "Lamp_Coat_Roughness.png": None,
        "Lamp_Dirt.png": None,
    },
    "poly_haven": {
        "worn_metal_diff_4k.jpg": "color",
        "worn_metal_metal_4k.exr": "metallic",
        "worn_metal_roughness_4k.exr": "roughness",
        "worn_metal_arm_4k.jpg": "orm",
        "worn_metal_rough_ao_4k.jpg": None,
        "worn_metal_spec_ior_4k.exr": None,
    },
    "name_ends_with_base": {"vase_base_color.png": "color", "vase_base_normal.png": "normal_unspecified"},
    "name_starts_with_role": {"rough_wood_diff.jpg": "color", "rough_wood_rough.jpg": "roughness"},
    "color_without_role": {"rusty_metal.png": "color", "rusty_metal_normal.png": "normal_unspecified"},
    "roles_only": {"albedo.png": "color", "roughness.png": "roughness", "ao.png": None},
    "no_color": {"dents_nor_gl.png": "normal", "dents_rough.png": "roughness"},
}


@pytest.fixture(scope="module")
def server():
    """The server module. The functions under test are pure, so all tests share one import."""
    module = import_server()
    module.operator = operator
    return module


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def get_map_names(texture):
    return sorted(map(os.path.basename, texture.texture_maps.values()))


@pytest.mark.parametrize("vendor", TEXTURE_SETS)
def test_each_map_gets_its_role(server, vendor):
    roles = TEXTURE_SETS[vendor]
    (texture,) = server.find_texture_sets(sorted(roles))
    assert texture.texture_maps == {role or name: name for name, role in roles.items()}


def test_each_map_resolves_to_its_set_among_other_sets(server, tmp_path):
    create_files(tmp_path, [name for roles in TEXTURE_SETS.values() for name in roles])
    for roles in TEXTURE_SETS.values():
        for name in roles.keys() - {"Lamp_Dirt.png"}:
            assert get_map_names(server.resolve_texture_set(str(tmp_path / name), [])) == sorted(roles)


@pytest.mark.parametrize(
    "expected_sets",
    [
        ["oak_diff_1k oak_rough_1k", "oak_diff_4k oak_nor_gl_4k oak_rough_4k"],
        ["Net_1K-PNG_Color Net_1K-PNG_Opacity", "Net_2K-PNG_Color Net_2K-PNG_Opacity"],
        ["Slate_COL_VAR1_3K Slate_NRM_3K", "Slate_COL_VAR2_3K Slate_NRM_3K"],
        ["Tin_COL_2K_METALNESS Tin_NRM_2K_METALNESS", "Tin_COL_2K_SPECULAR Tin_NRM_2K_SPECULAR"],
        ["wood_diff wood_rough", "wood_rough_diff wood_rough_rough"],
    ],
)
def test_resolutions_variants_and_sets_are_not_mixed(server, expected_sets):
    expected = [[f"{stem}.png" for stem in stems.split()] for stems in expected_sets]
    textures = server.find_texture_sets(sorted({name for names in expected for name in names}))
    assert sorted(map(get_map_names, textures)) == expected


def test_requested_file_is_preferred_to_its_equivalents(server, tmp_path):
    create_files(tmp_path, ["a_COL_2K.jpg", "a_COL_2K.png", "a_NRM_2K.jpg", "a_NRM16_2K.tif", "a_Sphere.jpg"])
    assert get_map_names(server.resolve_texture_set(str(tmp_path / "a_COL_2K.png"), [])) == [
        "a_COL_2K.png",
        "a_NRM_2K.jpg",
    ]
    texture = server.resolve_texture_set(str(tmp_path / "a_NRM16_2K.tif"), [])
    assert get_map_names(texture) == ["a_COL_2K.jpg", "a_NRM16_2K.tif"]


def test_photographs_with_role_words_form_no_set(server, tmp_path):
    names = ["brushed.jpg", "brushed_metal.jpg", "rough_wood.jpg", "color_chart.png", "normal_wall.png"]
    create_files(tmp_path, names)
    assert [server.resolve_texture_set(str(tmp_path / name), []) for name in names] == [None] * len(names)


def test_directory_gives_its_lowest_resolution_and_must_have_one_set(server, tmp_path):
    create_files(tmp_path, [f"textures/oak_{role}_{size}k.jpg" for role in ("diff", "rough") for size in (16, 2)])
    assert get_map_names(server.resolve_texture_set(str(tmp_path), [])) == ["oak_diff_2k.jpg", "oak_rough_2k.jpg"]
    create_files(tmp_path, ["textures/elm_diff_2k.jpg"])
    with pytest.raises(server.ToolError, match="2 texture sets.*elm_diff_2k.jpg"):
        server.resolve_texture_set(str(tmp_path), [])


@pytest.mark.parametrize(
    "reference, names, expected_name, is_uncertain",
    [
        (r"C:\art\Paint.PNG", ["source/paint.png"], "source/paint.png", False),
        ("/home/a/paint.png", ["Textures/paint.png", "source/old/paint.png"], "Textures/paint.png", False),
        (r"D:\x\door\paint.png", ["source/a/paint.png", "source/door/paint.png"], "source/door/paint.png", False),
        ("old paint.tga", ["textures/old_paint.tga.png"], "textures/old_paint.tga.png", True),
        ("paint.png", ["source/a/paint.png", "source/b/paint.png"], "source/a/paint.png", True),
        ("paint.png", ["other_model/paint.png", "other_textures/paint.png", "source/a/b/c/d/paint.png"], None, False),
    ],
)
def test_texture_is_located_near_model(server, tmp_path, reference, names, expected_name, is_uncertain):
    create_files(tmp_path / "asset", ["source/model.obj", *names])
    found_paths, warnings = server.locate_textures(str(tmp_path / "asset/source/model.obj"), [reference])
    assert found_paths == ({reference: str(tmp_path / "asset" / expected_name)} if expected_name else {})
    assert bool(warnings) == is_uncertain


def test_incomplete_search_is_reported(server, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "MAX_NEARBY_ENTRIES", 3)
    create_files(tmp_path, ["a.obj", "b.obj", "c.obj", "textures/paint.png"])
    found_paths, warnings = server.locate_textures(str(tmp_path / "a.obj"), ["paint.png"])
    assert not found_paths
    assert "stopped after 3" in warnings[0]
