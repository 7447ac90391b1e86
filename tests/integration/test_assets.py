"""blender_assets and blender_import with local libraries and a mock of Poly Haven."""

import contextlib
import os
import shutil
import threading

import pytest
from support.images import PngImage, is_blue, is_red
from support.mock_services import MockHttpServer, MockPolyHaven
from support.scenes import BOX_SCENE_PRELUDE

CRATE_SIZE = [0.5, 1, 2]
HDRI_ROUTE = "/file/ph-assets/dusk.hdr"
# Each script adds an object named Wall that is 2 m wide.
WALL_SCRIPTS = {
    "no UVs": "add_box('Wall', ((0, 0, 0), (2, 0.1, 1.5)))",
    "stretched UVs": """
bpy.ops.mesh.primitive_cube_add()
bpy.context.object.name = 'Wall'
bpy.context.object.scale = 1, 0.05, 0.75
""",
    "uniform UVs": """
bpy.ops.mesh.primitive_plane_add(size=1, rotation=(math.pi / 2, 0, 0))
bpy.context.object.name = 'Wall'
bpy.context.object.scale = 2, 2, 2
""",
}


@pytest.fixture
def poly_haven(asset_directory, certificate):
    """A mock that offers the texture stripes_01, the HDRI dusk_sky and the model crate_01."""
    with contextlib.closing(MockPolyHaven(certificate)) as mock:

        def add_sample_file(name):
            return mock.add_file(name, (asset_directory / name).read_bytes())

        thumbnail = (asset_directory / "stripes_diff_1k.png").read_bytes()
        texture_files = {
            key: {"1k": {"png": add_sample_file(f"stripes_{suffix}_1k.png")}}
            for key, suffix in (("Diffuse", "diff"), ("Rough", "rough"), ("nor_gl", "nor_gl"))
        }
        texture_files["AO"] = {"1k": {"png": mock.add_file("unused.png", b"")}}
        mock.add_asset("stripes_01", "texture", texture_files, thumbnail, dimensions=[500, 500])
        mock.add_asset("dusk_sky", "hdri", {"hdri": {"1k": {"hdr": add_sample_file("dusk.hdr")}}}, thumbnail)
        gltf_record = add_sample_file("crate.gltf") | {"include": {"crate.bin": add_sample_file("crate.bin")}}
        model_files = {
            "blend": {"1k": {"blend": add_sample_file("crate.blend")}},
            "gltf": {"1k": {"gltf": gltf_record}},
        }
        mock.add_asset("crate_01", "model", model_files, thumbnail)
        yield mock


@pytest.fixture
def start_poly_haven_client(start_client, headless_options, poly_haven, certificate):
    """Factory for a headless client whose server uses and trusts the `poly_haven` mock."""

    def start(*options, **variables):
        defaults = {"BLENDER_MCP_POLYHAVEN": poly_haven.base_url, "SSL_CERT_FILE": str(certificate[0]), "no_proxy": "*"}
        return start_client(*headless_options, *options, **defaults | variables)

    return start


def test_local_assets_are_searched_and_imported(start_client, blender_options, asset_directory):
    client = start_client(*blender_options, "--assets", asset_directory, "--offline")
    hdri_names = {asset["name"] for asset in client.call_tool("assets", kind="hdri", limit=20)["assets"]}
    assert {"city", "sunset", "dusk"} < hdri_names
    assert PngImage(client.image).measure_coverage(is_blue) > 0.02
    (crate,) = client.call_tool("assets", query="timber")["assets"]
    assert client.call_tool("import", source=crate["id"])["bounds"]["size"] == CRATE_SIZE
    assert client.call_tool("import", source="local:studio")["changes"]["data"]["worlds"] == {"added": 1}
    assert client.eval_script("bpy.data.worlds.keys()") == ["studio", "World"]
    assert "one tile is 1 m" in client.call_tool("import", source="local:stripes", onto="Cube")["warnings"][0]


@pytest.mark.version_independent
def test_offline_option_and_invalid_arguments_send_no_request(start_client):
    with contextlib.closing(MockHttpServer()) as mock:
        client = start_client("--offline", BLENDER_MCP_POLYHAVEN=mock.base_url, no_proxy="*")
        assert "--offline" in client.expect_tool_error("assets", source="polyhaven", query="x")
        assert "--offline" in client.expect_tool_error("import", source="polyhaven:dusk_sky")
        assert "`limit` must be between 1 and 36, got 37" in client.expect_tool_error("assets", limit=37)
        assert "100 characters, got 101" in client.expect_tool_error("assets", query="x" * 101)
        assert not mock.requests


def test_search_keeps_the_service_ranking_and_falls_back_to_the_asset_list(start_poly_haven_client, poly_haven):
    client = start_poly_haven_client()
    result = client.call_tool("assets", source="polyhaven", query=" Stripes ")
    expected_entry = {"id": "polyhaven:stripes_01", "name": "Stripes 01", "kind": "texture", "size": [0.5, 0.5]}
    assert result["assets"][0] == expected_entry
    assert "Poly Haven" in result["credit"]
    assert PngImage(client.image).measure_coverage(is_red) > 0
    user_agents = {request.headers["User-Agent"].partition("/")[0] for request in poly_haven.requests}
    assert user_agents == {"blender_mcp_server"}

    poly_haven.routes["/search"] = 503, b"unavailable", {}
    result = client.call_tool("assets", source="polyhaven", query="dusk")
    assert [asset["id"] for asset in result["assets"]] == ["polyhaven:dusk_sky"]


@pytest.mark.parametrize("uv_layout", WALL_SCRIPTS)
def test_texture_is_applied_at_real_scale(start_poly_haven_client, uv_layout):
    client = start_poly_haven_client()
    client.run_script(BOX_SCENE_PRELUDE + WALL_SCRIPTS[uv_layout])
    result = client.call_tool("import", source="polyhaven:stripes_01", onto="Wall")
    assert "polyhaven.com/a/stripes_01" in result["credit"]
    assert result["tile_size"] == [0.5, 0.5]
    client.wait_for_job(client.call_tool("look", views="front", shading="material", size=200))
    image = PngImage(client.image)
    red_flags = [is_red(pixel) for pixel in image.rows[image.height // 2] if is_red(pixel) or is_blue(pixel)]
    transition_count = sum(left != right for left, right in zip(red_flags, red_flags[1:]))
    assert transition_count in (7, 8)  # four tiles of 0.5 m, with two stripes each
    is_data_by_name = client.eval_script(
        "{image.name: image.colorspace_settings.is_data for image in bpy.data.images if image.packed_file}"
    )
    assert is_data_by_name == {
        "stripes_diff_1k.png": False,
        "stripes_rough_1k.png": True,
        "stripes_nor_gl_1k.png": True,
    }


def test_cached_import_needs_no_network_and_saved_file_needs_no_cache(start_poly_haven_client, poly_haven, tmp_path):
    client = start_poly_haven_client()
    client.call_tool("import", source="polyhaven:dusk_sky")
    assert client.call_tool("import", source="polyhaven:crate_01")["bounds"]["size"] == CRATE_SIZE
    poly_haven.requests.clear()
    client.call_tool("import", source="polyhaven:crate_01")
    assert not poly_haven.requests

    client.call_tool("save", path="a.blend")
    shutil.rmtree(tmp_path / ".blender-mcp" / "assets")
    second_client = start_poly_haven_client("--open", "a.blend")
    assert "warnings" not in second_client.call_tool("state")
    assert second_client.eval_script("bpy.data.images['dusk.hdr'].pixels[2]") > 1


def test_unreadable_blend_file_falls_back_to_gltf(start_poly_haven_client, poly_haven):
    poly_haven.routes["/files/crate_01"]["blend"]["1k"]["blend"] = poly_haven.add_file("future.blend", b"BLENDER99")
    assert start_poly_haven_client().call_tool("import", source="polyhaven:crate_01")["bounds"]["size"] == CRATE_SIZE


def test_poly_haven_model_is_converted_from_meters(start_poly_haven_client):
    client = start_poly_haven_client()
    client.run_script("bpy.context.scene.unit_settings.scale_length = 0.01")
    assert client.call_tool("import", source="polyhaven:crate_01")["bounds"]["size"] == pytest.approx([50, 100, 200])


@pytest.mark.version_independent
def test_redirect_from_https_is_followed_only_to_https(start_poly_haven_client, poly_haven):
    client = start_poly_haven_client()
    poly_haven.routes["/moved"] = poly_haven.routes[HDRI_ROUTE]
    with contextlib.closing(MockHttpServer()) as http_mock:
        poly_haven.routes[HDRI_ROUTE] = 302, b"", {"Location": f"{http_mock.base_url}/moved"}
        assert "without HTTPS" in client.expect_tool_error("import", source="polyhaven:dusk_sky")
        assert not http_mock.requests
    poly_haven.routes[HDRI_ROUTE] = 302, b"", {"Location": "/moved"}
    assert client.call_tool("import", source="polyhaven:dusk_sky")["changes"]["data"]["worlds"] == {"added": 1}


def test_failed_download_reports_its_cause_and_leaves_no_file(
    start_poly_haven_client, poly_haven, asset_directory, tmp_path
):
    client = start_poly_haven_client()
    records = poly_haven.routes["/files/dusk_sky"]["hdri"]["1k"]
    valid_record = records["hdr"]
    data = poly_haven.routes[HDRI_ROUTE]
    for record_overrides, response, expected_error in [
        ({"md5": "0" * 32}, data, "corrupt: its MD5 checksum"),
        ({}, data[:-1], "corrupt: its size"),
        ({}, data + b"!", "larger than the declared size"),
        ({"size": 2**31}, data, "over the limit"),
        ({}, (429, b"", {"Retry-After": 7}), "in 7 seconds"),
        ({"include": {"../../escaped": valid_record}}, data, "outside the download directory"),
        ({"url": (asset_directory / "dusk.hdr").as_uri()}, data, "not an HTTPS URL"),
    ]:
        shutil.rmtree(tmp_path / ".blender-mcp" / "assets", ignore_errors=True)
        records["hdr"] = valid_record | record_overrides
        poly_haven.routes[HDRI_ROUTE] = response
        text = client.expect_tool_error("import", source="polyhaven:dusk_sky")
        assert expected_error in text
        assert "\n" not in text
        assert not list(tmp_path.rglob("*.hdr"))
    assert "no asset 'Dusk'" in client.expect_tool_error("import", source="polyhaven:Dusk")
    assert "not a Poly Haven ID" in client.expect_tool_error("import", source="polyhaven:../token")
    assert "only 1k" in client.expect_tool_error("import", source="polyhaven:crate_01", resolution="3k")
    assert not client.call_tool("state")["unsaved"]


@pytest.mark.version_independent
def test_connection_failures_report_their_cause(start_client, certificate):
    def get_search_error(base_url):
        client = start_client(BLENDER_MCP_POLYHAVEN=base_url, SSL_CERT_FILE="", no_proxy="*")
        return client.expect_tool_error("assets", source="polyhaven")

    with contextlib.closing(MockPolyHaven(certificate)) as untrusted_mock:
        assert "failed verification" in get_search_error(untrusted_mock.base_url)
    # The mock is closed, so its port refuses connections.
    assert "Could not reach" in get_search_error(untrusted_mock.base_url)


def test_download_does_not_block_other_calls_and_can_be_cancelled(start_poly_haven_client, poly_haven):
    release_response = threading.Event()
    data = poly_haven.routes[HDRI_ROUTE]

    def respond_when_released(_request):
        release_response.wait(20)
        return data

    poly_haven.routes[HDRI_ROUTE] = respond_when_released
    client = start_poly_haven_client("--wait", 1)
    job_id = client.call_tool("import", source="polyhaven:dusk_sky")["job"]
    assert client.wait_for_job(client.run_script("6 * 7"))["result"] == 42
    threading.Timer(0.3, release_response.set).start()
    assert "cancelled" in client.expect_tool_error("job", job=job_id, cancel=True)
    assert client.eval_script("len(bpy.data.worlds)") == 1


@pytest.mark.version_independent
def test_variant_map_keys_and_republished_assets_are_imported(
    start_poly_haven_client, poly_haven, asset_directory, tmp_path
):
    def create_variants(name, data):
        return {"1k": {"png": poly_haven.add_file(name, data)}}

    client = start_poly_haven_client()
    image_data = (asset_directory / "stripes_diff_1k.png").read_bytes()
    nodes = "bpy.data.objects['Cube'].active_material.node_tree.nodes"
    list_images = f"sorted(node.image.name for node in {nodes} if node.type == 'TEX_IMAGE')"
    for color_key in ("col_01", "col1", "coll1", "diff_png"):
        keys = [color_key, "normal_gl", "normal_dx", "rough_diff"]
        files = {key: create_variants(f"{color_key}-{key}.png", image_data) for key in keys}
        poly_haven.add_asset(color_key, "texture", files, b"")
        client.call_tool("import", source=f"polyhaven:{color_key}", onto="Cube")
        assert client.eval_script(list_images) == [f"{color_key}-{key}.png" for key in keys[:2]]

    # The cached file tree is unexpired, and describes files that have been replaced.
    cache_directory = tmp_path / ".blender-mcp" / "assets" / "polyhaven" / "diff_png"
    shutil.rmtree(cache_directory / "1k")
    files["diff_png"] = create_variants("diff_png-diff_png.png", image_data + b"\0")
    client.call_tool("import", source="polyhaven:diff_png", onto="Cube")
    assert (cache_directory / "1k" / "diff_png-diff_png.png").read_bytes() == image_data + b"\0"

    files["diff_png"] = create_variants("republished.png", image_data)
    for response in (files, (503, b"", {})):  # an expired file tree is still used if the service fails
        poly_haven.routes["/files/diff_png"] = response
        os.utime(cache_directory / "files.json", (0, 0))
        client.call_tool("import", source="polyhaven:diff_png", onto="Cube")
        assert client.eval_script(list_images)[-1].startswith("republished.png")


@pytest.mark.version_independent
def test_denied_directories_are_named_and_apple_double_files_are_not_listed(
    start_client, headless_options, asset_directory, tmp_path
):
    library = tmp_path / "library"
    (library / "textures").mkdir(parents=True)
    shutil.copy(asset_directory / "crate.glb", library / "chair.glb")
    (library / "._chair.glb").write_bytes(b"\0\5\26\7")
    client = start_client(*headless_options, "--assets", library)
    result = client.call_tool("assets", query="chair", kind="model")
    assert result == {"assets": [{"id": "local:chair", "name": "chair", "kind": "model"}]}

    # File modes do not restrict root, so the test raises the error that macOS gives for a protected directory.
    client.run_script("""
import errno, os
def scan_directory(path, scandir=os.scandir):
    if str(path).endswith("textures"):
        raise PermissionError(errno.EPERM, "Operation not permitted", path)
    return scandir(path)
os.scandir = scan_directory
""")
    expected_message = f"Permission to read {str(library / 'textures')!r} was denied"
    (library / "plate.obj").write_text("mtllib plate.mtl\nv 0 0 0\nv 1 0 0\nv 0 1 0\nusemtl Paint\nf 1 2 3\n")
    (library / "plate.mtl").write_text("newmtl Paint\nmap_Kd paint.png\n")
    assert expected_message in client.call_tool("assets", query="oak", kind="texture")["warnings"][0]
    assert expected_message in client.expect_tool_error("import", source="local:oak", onto="Cube")
    assert expected_message in client.expect_tool_error("import", source=str(library / "textures"), onto="Cube")
    assert any(expected_message in text for text in client.call_tool("import", source="local:plate")["warnings"])
    assert "warnings" not in client.call_tool("import", source="local:chair")
