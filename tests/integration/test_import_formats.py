"""blender_import with each file format: units, encodings, archives, and whatever an importer drops."""

import base64
import io
import json
import struct
import zipfile

import pytest
from pytest import approx
from support.constants import ROLLBACK_MESSAGE

# A tetrahedron with the extents 2, 3 and 4. The vertex on the X axis is first, so that losing a line changes the size.
VERTICES = [(2, 0, 0), (0, 0, 0), (0, 3, 0), (0, 0, 4)]
TRIANGLES = [(1, 2, 0), (1, 0, 3), (1, 3, 2), (0, 2, 3)]
OBJ_TEXT = "".join(
    [f"v {x} {y} {z}\n" for x, y, z in VERTICES] + [f"f {a + 1} {b + 1} {c + 1}\n" for a, b, c in TRIANGLES]
)
PLY_TEXT = (
    "ply\nformat ascii 1.0\nelement vertex 4\nproperty float x\nproperty float y\nproperty float z\n"
    "element face 4\nproperty list uchar int vertex_indices\nend_header\n"
) + "".join([f"{x} {y} {z}\n" for x, y, z in VERTICES] + [f"3 {a} {b} {c}\n" for a, b, c in TRIANGLES])
STL_FACETS = [
    "facet normal 0 0 0\nouter loop\n{}endloop\nendfacet\n".format(
        "".join("vertex {} {} {}\n".format(*VERTICES[index]) for index in triangle)
    )
    for triangle in TRIANGLES
]
STL_TEXT = f"solid wedge\n{''.join(STL_FACETS)}endsolid wedge\n"


@pytest.fixture
def client(shared_headless_client):
    shared_headless_client.run_script("bpy.data.batch_remove([*bpy.data.objects, *bpy.data.materials])")
    return shared_headless_client


def import_bytes(client, path, data, **arguments):
    path.write_bytes(data)
    return client.call_tool("import", source=str(path), **arguments)


def get_import_error(client, path, data):
    path.write_bytes(data)
    return client.expect_tool_error("import", source=str(path))


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def write_png(client, path):
    client.run_script(
        "image = bpy.data.images.new('Sample', 4, 2)\nimage.save(filepath=args['path'])\nbpy.data.images.remove(image)",
        args={"path": str(path)},
    )


def list_packed_image_sizes(client):
    return client.eval_script("[image.size[:] for image in bpy.data.images if image.packed_file]")


def list_unpacked_files(client):
    return sorted(path.name for path in client.home_directory.glob(".blender-mcp/unpacked/**/*") if path.is_file())


# ---------------------------------------- Text formats ----------------------------------------


@pytest.mark.parametrize(
    "extension, text", [("obj", OBJ_TEXT), ("ply", PLY_TEXT), ("stl", STL_TEXT)], ids=["obj", "ply", "stl"]
)
def test_encoding_and_line_ends_do_not_change_the_geometry(client, tmp_path, extension, text):
    variants = [("\ufeff" + text).encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be")]
    variants += [text.replace("\n", line_end).encode() for line_end in ("\r", "\r\n", " \n")]
    for data in variants:
        result = import_bytes(client, tmp_path / f"wedge.{extension}", data)
        assert sorted(result["bounds"]["size"]) == approx([2, 3, 4])
        assert "warnings" not in result
    assert client.eval_script("[len(obj.data.polygons) for obj in bpy.data.objects]") == [4] * len(variants)
    assert [path.name for path in tmp_path.iterdir()] == [f"wedge.{extension}"]


def test_material_library_with_bom_keeps_its_first_material_and_relative_texture(client, tmp_path):
    (tmp_path / "model/materials").mkdir(parents=True)
    write_png(client, tmp_path / "paint.png")
    (tmp_path / "model/materials/my paints.mtl").write_text("newmtl Paint\nmap_Kd ../../paint.png\n", "utf-8-sig")
    text = "mtllib materials/my paints.mtl\nusemtl Paint\n" + OBJ_TEXT
    assert "warnings" not in import_bytes(client, tmp_path / "model/wedge.obj", text.encode())
    assert list_packed_image_sizes(client) == [[4, 2]]


def test_importer_diagnostics_become_one_warning(client, tmp_path):
    text = OBJ_TEXT + "g\n" + "".join(f"p {index}\n" for index in (1, 2, 3))
    warnings = import_bytes(client, tmp_path / "wedge.obj", text.encode())["warnings"]
    assert warnings == ["The importer reported: OBJ element not recognized: 'p 1' (and 2 similar)."]


@pytest.mark.version_independent
def test_unreadable_format_names_a_conversion(client, tmp_path):
    for file_name, expected in {"a.STEP": "FreeCAD", "a.dae": "assimp", "a.skp": "Export", "a.rar": "Extract"}.items():
        assert expected in get_import_error(client, tmp_path / file_name, b"data")
    assert "gltf-pipeline" in get_import_error(client, tmp_path / "a.gltf", b'{"asset": {"version": "1.0"}}')
    assert "FreeCAD" in get_import_error(client, tmp_path / "a.zip", build_zip({"part.stp": "data"}))
    assert "Export it again" in get_import_error(client, tmp_path / "a.fbx", b"Kaydara FBX Binary  \0\x1a\0")


def test_missing_importer_is_named(client, tmp_path):
    client.run_script("import addon_utils\naddon_utils.disable('io_curve_svg', default_set=True)")
    try:
        text = get_import_error(client, tmp_path / "a.svg", b"<svg/>")
    finally:
        client.run_script("import addon_utils\naddon_utils.enable('io_curve_svg', default_set=True)")
    assert "no importer for .svg" in text
    assert "addon_enable(module='io_curve_svg')" in text


# ---------------------------------------- Declared units ----------------------------------------


def build_usda(metadata, body=""):
    return f'#usda 1.0\n(\nupAxis = "Z"\n{metadata}\n)\ndef Cube "Box" {{\ndouble size = 2\n{body}\n}}\n'.encode()


def build_ascii_fbx(centimeters_per_unit):
    coordinates = ",".join(str(value) for vertex in VERTICES for value in vertex)
    indices = ",".join(f"{a},{b},{~c}" for a, b, c in TRIANGLES)
    return f"""; FBX 7.4.0 project file
FBXHeaderExtension: {{
    FBXVersion: 7400
}}
GlobalSettings: {{
    Properties70: {{
        P: "UnitScaleFactor", "double", "Number", "",{centimeters_per_unit}
    }}
}}
Objects: {{
    Geometry: 1, "Geometry::Wedge", "Mesh" {{
        Vertices: *12 {{ a: {coordinates} }}
        PolygonVertexIndex: *12 {{ a: {indices} }}
    }}
    Model: 2, "Model::Wedge", "Mesh" {{
    }}
}}
Connections: {{
    C: "OO",2,0
    C: "OO",1,2
}}
""".encode()


def build_svg(attributes, body='<rect width="100" height="50"/>'):
    return f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>{body}</svg>'.encode()


@pytest.mark.parametrize("scale_length", [1, 0.001])
def test_declared_unit_is_converted_to_the_scene_unit(client, tmp_path, scale_length):
    client.run_script(f"bpy.context.scene.unit_settings.scale_length = {scale_length}")
    cases = [
        ("gltf", json.dumps(build_gltf()).encode(), 4),
        ("fbx", build_ascii_fbx(2.54), 4 * 0.0254),
        ("usda", build_usda("metersPerUnit = 0.1"), 0.2),
        ("3mf", build_3mf(build_3mf_object(1), '<item objectid="1"/>', unit="inch"), 4 * 0.0254),
        ("svg", build_svg('width="10in" height="5in" viewBox="0 0 100 50"'), 0.254),
        ("svg", build_svg('width="20cm" height="10cm" viewBox="0,0,200,100"'), 0.1),
        ("svg", build_svg('width="72pt" viewBox="0 0 100 50"'), 0.0254),
        ("svg", build_svg('width="100%" height="100%" viewBox="0 0 100 50"'), 100 / 96 * 0.0254),
        ("svg", build_svg('width="200" height="100"'), 100 / 96 * 0.0254),
    ]
    for extension, data, expected_meters in cases:
        size = import_bytes(client, tmp_path / f"model.{extension}", data)["bounds"]["size"]
        assert max(size) * scale_length == approx(expected_meters, rel=1e-3), data[:120]


@pytest.mark.version_independent
def test_svg_elements_that_are_dropped_are_named(client, tmp_path):
    data = build_svg('viewBox="0 0 100 50"', '<rect width="100" height="50"/><text>Label</text>')
    [warning] = import_bytes(client, tmp_path / "sign.svg", data)["warnings"]
    assert "<text>" in warning


def test_usd_cache_keeps_its_duration_in_seconds(client, tmp_path):
    client.run_script("bpy.context.scene.render.fps = 60")
    body = (
        "double3 xformOp:translate.timeSamples = {0: (0, 0, 0), 24: (0, 0, 10)}\n"
        'uniform token[] xformOpOrder = ["xformOp:translate"]'
    )
    data = build_usda("metersPerUnit = 1\ntimeCodesPerSecond = 24\nstartTimeCode = 0\nendTimeCode = 24", body)
    import_bytes(client, tmp_path / "lift.usda", data)
    assert client.eval_script("bpy.context.scene.render.fps") == 60
    assert client.get_bounds("Box", frame=30) == approx([-1, -1, 4, 1, 1, 6], abs=1e-4)


# ---------------------------------------- glTF ----------------------------------------

GLTF_POSITIONS = struct.pack("<9f", 0, 0, 0, 4, 0, 0, 0, 3, 0)


def build_gltf(used=(), required=(), **fields):
    accessor = {"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3", "min": [0, 0, 0], "max": [4, 3, 0]}
    uri = "data:application/octet-stream;base64," + base64.b64encode(GLTF_POSITIONS).decode()
    return {
        "asset": {"version": "2.0"},
        "extensionsUsed": [*used, *required],
        "extensionsRequired": list(required),
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "accessors": [accessor],
        "bufferViews": [{"buffer": 0, "byteLength": 36}],
        "buffers": [{"byteLength": 36, "uri": uri}],
        **fields,
    }


def build_glb(document):
    text = json.dumps(document | {"buffers": [{"byteLength": 36}]}).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", 36, b"BIN") + GLTF_POSITIONS
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def test_unsupported_gltf_extension_costs_only_its_feature(client, tmp_path):
    (tmp_path := tmp_path / "100% done").mkdir()
    write_png(client, tmp_path / "sail cloth.png")
    (tmp_path / "sail data.bin").write_bytes(GLTF_POSITIONS)
    document = build_gltf(
        used=["KHR_xmp_json_ld", "KHR_materials_unlit"],
        required=["VENDOR_future"],
        buffers=[{"byteLength": 36, "uri": "sail%20data.bin"}],
        images=[{"uri": "sail%20cloth.png"}],
        textures=[{"source": 0}],
        materials=[{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0}}}],
    )
    document["meshes"][0]["primitives"][0]["material"] = 0
    for file_name, data in {"sail.gltf": json.dumps(document).encode(), "sail.glb": build_glb(document)}.items():
        result = import_bytes(client, tmp_path / file_name, data)
        assert result["bounds"]["size"] == approx([4, 0, 3], abs=1e-5)
        assert result["warnings"] == ["Not supported, and imported without: 'VENDOR_future'."]
        assert list_packed_image_sizes(client) == [[4, 2]]
    assert len(list(tmp_path.iterdir())) == 4


def test_gltf_variants_change_no_preference_and_no_scene_property(client, tmp_path):
    name = "KHR_materials_variants"
    document = build_gltf(
        used=[name], extensions={name: {"variants": [{"name": "Night"}]}}, materials=[{"name": "Day"}, {"name": "Dark"}]
    )
    mappings = [{"material": 1, "variants": [0]}]
    document["meshes"][0]["primitives"][0] |= {"material": 0, "extensions": {name: {"mappings": mappings}}}
    [warning] = import_bytes(client, tmp_path / "sail.glb", build_glb(document))["warnings"]
    assert name in warning
    assert client.eval_script("bpy.data.materials.keys()") == ["Day"]
    document["buffers"] = [{"byteLength": 36, "uri": "absent.bin"}]
    assert ROLLBACK_MESSAGE in get_import_error(client, tmp_path / "sail.gltf", json.dumps(document).encode())
    preferences = "bpy.context.preferences.addons['io_scene_gltf2'].preferences"
    assert client.eval_script(f"[{preferences}.KHR_materials_variants_ui]") == [False]


def test_animation_of_an_unsupported_gltf_extension_is_dropped(client, tmp_path):
    name = "KHR_materials_diffuse_transmission"
    texture = {"index": 0, "extensions": {"KHR_texture_transform": {}}}
    pointer = f"/materials/0/extensions/{name}/diffuseTransmissionTexture/extensions/KHR_texture_transform/offset"
    target = {"path": "pointer", "extensions": {"KHR_animation_pointer": {"pointer": pointer}}}
    document = build_gltf(
        used=[name, "KHR_animation_pointer", "KHR_texture_transform"],
        materials=[{"extensions": {name: {"diffuseTransmissionTexture": texture}}}],
        animations=[{"channels": [{"sampler": 0, "target": target}], "samplers": [{"input": 0, "output": 0}]}],
    )
    result = import_bytes(client, tmp_path / "sail.glb", build_glb(document))
    assert result["bounds"]["size"] == approx([4, 0, 3], abs=1e-5)
    assert name in result["warnings"][0]


def test_compressed_gltf_geometry_uses_its_fallback_or_names_a_decompressor(client, tmp_path):
    name = "EXT_meshopt_compression"
    # The compressed stream is invalid, so decoding fails with or without a decoder.
    stream = {"buffer": 0, "byteLength": 36, "byteStride": 12, "count": 3, "mode": "ATTRIBUTES"}
    views = [{"buffer": 0, "byteLength": 36, "extensions": {name: stream}}]
    result = import_bytes(client, tmp_path / "a.glb", build_glb(build_gltf(used=[name], bufferViews=views)))
    assert result["bounds"]["size"] == approx([4, 0, 3], abs=1e-5)
    assert "warnings" not in result
    text = get_import_error(client, tmp_path / "b.glb", build_glb(build_gltf(required=[name], bufferViews=views)))
    assert name in text
    assert "gltf-transform" in text


# ---------------------------------------- 3MF ----------------------------------------


def build_3mf_object(object_id, attributes="", first_triangle_attributes=""):
    vertices = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in VERTICES)
    triangles = "".join(f'<triangle v1="{a}" v2="{b}" v3="{c}"/>' for a, b, c in TRIANGLES)
    triangles = triangles.replace("/>", f" {first_triangle_attributes}/>", 1)
    mesh = f"<mesh><vertices>{vertices}</vertices><triangles>{triangles}</triangles></mesh>"
    return f'<object id="{object_id}" {attributes}>{mesh}</object>'


def build_3mf_part(resources, items="", unit="meter"):
    schemas = "http://schemas.microsoft.com/3dmanufacturing"
    return (
        f'<model unit="{unit}" xmlns="{schemas}/core/2015/02" xmlns:m="{schemas}/material/2015/02" '
        f'xmlns:p="{schemas}/production/2015/06"><resources>{resources}</resources><build>{items}</build></model>'
    )


def build_3mf(resources, items, unit="meter", other_parts=()):
    relationships = (
        '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships"><Relationship Id="r" '
        'Target="/3D/main.model" Type="http://schemas.microsoft.com/3dmanufacturing/2013/01/3dmodel"/></Relationships>'
    )
    root = build_3mf_part(resources, items, unit)
    return build_zip({**dict(other_parts), "_rels/.rels": relationships, "3D/main.model": root})


@pytest.mark.version_independent
def test_3mf_components_are_placed_by_their_composed_transforms(client, tmp_path):
    rotation = "0 1 0 -1 0 0 0 0 1"  # X becomes Y
    assembly = (
        '<object id="1" name="Turned"><components>'
        f'<component objectid="1" p:path="/3D/Objects/wedge.model" transform="{rotation} 10 0 0"/>'
        "</components></object>"
    )
    resources = assembly + build_3mf_object(2, 'name="Sheared"') + build_3mf_object(3, 'name="Unused"')
    items = (
        '<item objectid="1" transform="2 0 0 0 2 0 0 0 2 0 0 100"/>'
        '<item objectid="2" transform="1 0 0 0 1 0 1 0 1 0 0 0"/>'
    )
    other_parts = {"3D/Objects/wedge.model": build_3mf_part(build_3mf_object(1), unit="centimeter")}
    result = import_bytes(client, tmp_path / "plate.3mf", build_3mf(resources, items, "centimeter", other_parts))
    assert "warnings" not in result
    assert client.get_object_names() == ["Sheared", "Turned"]
    assert client.get_bounds("Turned") == approx([0.14, 0, 1, 0.2, 0.04, 1.08], abs=1e-5)
    assert client.get_bounds("Sheared") == approx([0, 0, 0, 0.04, 0.03, 0.04], abs=1e-5)


def test_3mf_colors_become_materials_or_an_attribute(client, tmp_path):
    resources = (
        '<basematerials id="7"><base name="Red" displaycolor="#FF0000"/><base name="Gray" displaycolor="#808080FF"/>'
        '</basematerials><m:colorgroup id="8"><m:color color="#00FF00"/><m:color color="#0000FF"/></m:colorgroup>'
        '<m:texture2d id="9" path="/a.png"/>'
        + build_3mf_object(1, 'name="Solid" pid="7" pindex="1"', 'p1="0"')
        + build_3mf_object(2, 'name="Blended" pid="8" pindex="0"', 'pid="8" p1="0" p2="1" p3="0"')
    )
    data = build_3mf(resources, '<item objectid="1"/><item objectid="2"/>')
    [warning] = import_bytes(client, tmp_path / "colors.3mf", data)["warnings"]
    assert "texture2d" in warning
    names = (
        "[mesh.materials[face.material_index].name for mesh in [bpy.data.meshes['Solid']] for face in mesh.polygons]"
    )
    assert client.eval_script(names) == ["Red", "Gray", "Gray", "Gray"]
    gray = client.eval_script("bpy.data.materials['Gray'].diffuse_color[:]")
    assert gray == approx([0.2159, 0.2159, 0.2159, 1], abs=1e-3)
    blue = client.eval_script("[item.color[2] for item in bpy.data.meshes['Blended'].color_attributes[0].data]")
    assert blue == approx([0, 1] + [0] * 10, abs=1e-3)


@pytest.mark.version_independent
def test_invalid_3mf_is_rolled_back(client, tmp_path):
    cases = {
        "cyclic": '<object id="1"><components><component objectid="1"/></components></object>',
        "between 0 and 3": build_3mf_object(1).replace('v3="3"', 'v3="4"'),
        "not valid 3MF": "<object",
    }
    for expected, resources in cases.items():
        text = get_import_error(client, tmp_path / "bad.3mf", build_3mf(resources, '<item objectid="1"/>'))
        assert expected in text
        assert ROLLBACK_MESSAGE in text


# ---------------------------------------- Archives ----------------------------------------


@pytest.mark.version_independent
def test_nested_archive_is_imported_with_its_texture_and_removed(client, tmp_path):
    write_png(client, tmp_path / "paint.png")
    inner = {
        "wedge.obj": "mtllib wedge.mtl\nusemtl Paint\n" + OBJ_TEXT,
        "wedge.mtl": "newmtl Paint\nmap_Kd paint.png\n",
    }
    members = {
        "source\\wedge.zip": build_zip(inner),
        "textures/paint.png": (tmp_path / "paint.png").read_bytes(),
        "__MACOSX/._wedge.glb": "metadata",
    }
    result = import_bytes(client, tmp_path / "download.zip", build_zip(members))
    assert sorted(result["bounds"]["size"]) == approx([2, 3, 4])
    assert "warnings" not in result
    assert list_packed_image_sizes(client) == [[4, 2]]
    assert "wedge.obj" not in list_unpacked_files(client)


@pytest.mark.version_independent
def test_choice_among_archive_models_is_named_and_can_be_overridden(client, tmp_path):
    client.run_script("bpy.ops.mesh.primitive_cube_add(size=5)")
    client.call_tool("save", path=str(tmp_path / "crate.blend"), copy=True)
    members = {"parts/wedge.stl": STL_TEXT, "crate.blend": (tmp_path / "crate.blend").read_bytes()}
    result = import_bytes(client, tmp_path / "kit.zip", build_zip(members))
    assert result["bounds"]["size"] == approx([5, 5, 5])
    [warning] = result["warnings"]
    assert "only 'crate.blend'" in warning
    assert "'parts/wedge.stl'" in warning
    assert "crate.blend" not in list_unpacked_files(client)
    result = client.call_tool("import", source=str(tmp_path / "kit.zip/parts/wedge.stl"))
    assert result["bounds"]["size"] == approx([2, 3, 4])
    assert "warnings" not in result
    assert "'crate.blend'" in client.expect_tool_error("import", source=str(tmp_path / "kit.zip/lid.stl"))


@pytest.mark.version_independent
def test_archive_past_a_limit_is_refused(client, tmp_path):
    oversized = bytearray(build_zip({"a.obj": OBJ_TEXT, "b.obj": OBJ_TEXT}))
    for offset in (oversized.index(b"PK\1\2"), oversized.rindex(b"PK\1\2")):
        struct.pack_into("<I", oversized, offset + 24, 3 * 2**30)  # the uncompressed size in the central directory
    nested = build_zip({"a.obj": OBJ_TEXT})
    for _ in range(3):
        nested = build_zip({"inner.zip": nested})
    cases = [
        (build_zip({"a.obj": OBJ_TEXT, "../../outside.txt": ""}), "must stay within"),
        (build_zip({str(tmp_path / "outside.obj"): OBJ_TEXT}), "must stay within"),
        (build_zip({f"{index}.obj": "" for index in range(10_001)}), "got 10,001"),
        (bytes(oversized), "and 6,442,450,944"),
        (nested, "nested more than 3"),
        (b"not a zip file", "not a readable zip"),
    ]
    expected_files = list_unpacked_files(client)
    for data, expected in cases:
        assert expected in get_import_error(client, tmp_path / "bad.zip", data)
    assert list_unpacked_files(client) == expected_files
    assert not [*tmp_path.glob("outside*"), *client.home_directory.glob("**/outside*")]


def test_alembic_cache_from_an_archive_plays_after_reopening(client, tmp_path):
    client.run_script(
        """
        bpy.ops.mesh.primitive_cube_add()
        cube = bpy.context.object
        for frame, height in ((1, 0), (3, 10)):
            cube.location.z = height
            cube.keyframe_insert("location", frame=frame)
        bpy.ops.wm.alembic_export(filepath=args["path"], start=1, end=3, as_background_job=False)
        bpy.data.objects.remove(cube)
        """,
        args={"path": str(tmp_path / "lift.abc")},
    )
    result = import_bytes(client, tmp_path / "lift.zip", build_zip({"lift.abc": (tmp_path / "lift.abc").read_bytes()}))
    assert "lift.abc at each frame" in " ".join(result["warnings"])
    assert client.eval_script("bpy.context.scene.frame_end") == 250
    client.call_tool("save", path=str(tmp_path / "scene.blend"))
    client.run_script("bpy.ops.wm.revert_mainfile()")
    assert client.get_bounds("Cube", frame=3) == approx([-1, -1, 9, 1, 1, 11], abs=1e-4)
