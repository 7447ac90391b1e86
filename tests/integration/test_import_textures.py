"""blender_import with texture sets, and the materials of imported models."""

import math
import struct
import zlib

import pytest

# The nodes upstream of each linked shader input of an object's first material, as "type.output", ending with a source.
TRACE_INPUTS = """
def trace_socket(socket):
    link = socket.links[0]
    node = link.from_node
    if node.type in ('TEX_IMAGE', 'ATTRIBUTE'):
        source = node.attribute_name if node.type == 'ATTRIBUTE' else node.image.packed_file and node.image.name
        return f'{source}:{link.from_socket.name}'
    step = link.from_socket.name if node.type == 'SEPARATE_COLOR' else node.type
    return ' '.join([step, *(trace_socket(upstream) for upstream in node.inputs if upstream.is_linked)])
nodes = bpy.data.objects[args['name']].data.materials[0].node_tree.nodes
sockets = [socket for node in nodes if node.type in ('BSDF_PRINCIPLED', 'OUTPUT_MATERIAL') for socket in node.inputs]
{socket.name: trace_socket(socket) for socket in sockets if socket.is_linked and socket.name != 'Surface'}
"""
TRIANGLE_OBJ = "v 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nusemtl paint\nf 1/1 2/1 3/1\n"
USD_TRIANGLE = """
    int[] faceVertexCounts = [3]
    int[] faceVertexIndices = [0, 1, 2]
    point3f[] points = [(0, 0, 0), (1, 0, 0), (0, 1, 0)]
    color3f[] primvars:displayColor = [(1, 0, 0)]
"""


def write_png(path, rows=(((200, 30, 30),),)):
    """Write `rows` of RGB or RGBA tuples, top row first."""
    header = struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, {3: 2, 4: 6}[len(rows[0][0])], 0, 0, 0)
    scanlines = b"".join(b"\0" + b"".join(map(bytes, row)) for row in rows)
    data = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND"):
        data += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def import_file(client, path, **arguments):
    """Import `path`, and return the warnings as one string."""
    return " ".join(client.call_tool("import", source=str(path), **arguments).get("warnings", ()))


def trace_inputs(client, name):
    return client.eval_script(TRACE_INPUTS, args={"name": name})


def test_texture_set_drives_each_shader_input(shared_headless_client, tmp_path):
    client = shared_headless_client
    for role in ("BaseColor", "ORM", "Normal_DirectX", "Opacity", "Emissive", "Height", "Mixed_AO"):
        write_png(tmp_path / "a" / f"Drum_{role}.png")
    warnings = import_file(client, tmp_path / "a" / "Drum_Height.png", onto="Cube", size=1)
    assert warnings == "These maps of the set are not used: 'Drum_Mixed_AO.png'."
    assert trace_inputs(client, "Cube") == {
        "Base Color": "Drum_BaseColor.png:Color",
        "Metallic": "Blue Drum_ORM.png:Color",
        "Roughness": "Green Drum_ORM.png:Color",
        "Alpha": "Drum_Opacity.png:Color",
        "Normal": "NORMAL_MAP VECT_MATH Drum_Normal_DirectX.png:Color",
        "Emission Color": "Drum_Emissive.png:Color",
        "Displacement": "DISPLACEMENT Drum_Height.png:Color",
    }
    srgb_names = "[image.name for image in bpy.data.images if image.colorspace_settings.name == 'sRGB' and image.users]"
    assert [name for name in client.eval_script(srgb_names) if "Drum" in name] == [
        "Drum_BaseColor.png",
        "Drum_Emissive.png",
    ]

    for role in ("GLOSS", "NormalGL", "NormalDX"):
        write_png(tmp_path / "b" / f"Net_{role}.png")
    write_png(tmp_path / "b" / "Net_COL.png", [[(9, 9, 9, 0), (9, 9, 9, 255)] * 2])
    assert not import_file(client, tmp_path / "b", onto="Cube", size=2)
    assert trace_inputs(client, "Cube") == {
        "Base Color": "Net_COL.png:Color",
        "Alpha": "Net_COL.png:Alpha",
        "Roughness": "INVERT Net_GLOSS.png:Color",
        "Normal": "NORMAL_MAP Net_NormalGL.png:Color",
    }
    scale = client.eval_script("bpy.data.materials['Net'].node_tree.nodes['Mapping'].inputs['Scale'].default_value[:2]")
    assert scale[1] / scale[0] == pytest.approx(4, rel=1e-3)


@pytest.mark.parametrize("green_sign", [1, -1], ids=["opengl", "directx"])
def test_unnamed_normal_convention_is_read_from_pixels(shared_headless_client, tmp_path, green_sign):
    # The height is sin(x) * sin(y) with y upward, and an OpenGL normal is (-dh/dx, -dh/dy, 1).
    angles = [index * math.tau / 16 for index in range(16)]
    slopes = [[(math.cos(x) * math.sin(y), math.sin(x) * math.cos(y)) for x in angles] for y in reversed(angles)]
    rows = [[(round(128 - 50 * dx), round(128 - 50 * dy * green_sign), 245) for dx, dy in row] for row in slopes]
    write_png(tmp_path / "Dents_Normal.png", rows)
    write_png(tmp_path / "Dents_BaseColor.png", [[(9, 9, 9, 255)]])
    warnings = import_file(shared_headless_client, tmp_path / "Dents_BaseColor.png", onto="Cube", size=1)
    inputs = trace_inputs(shared_headless_client, "Cube")
    assert inputs.keys() == {"Base Color", "Normal"}
    assert ("VECT_MATH" in inputs["Normal"]) == ("DirectX" in warnings) == (green_sign < 0)


def test_obj_textures_are_relinked_and_missing_files_are_named(shared_headless_client, tmp_path):
    client = shared_headless_client
    write_png(tmp_path / "textures" / "paint.png")
    write_png(tmp_path / "source" / "maps" / "dents.png")
    directory = tmp_path / "source"
    (directory / "shared.mtl").write_text("newmtl paint\nmap_Kd C:\\art\\PAINT.png\nmap_Bump /old/dents.png\n")
    (directory / "panel.obj").write_text("mtllib shared.mtl\n" + TRIANGLE_OBJ)
    assert not import_file(client, directory / "panel.obj")
    expected = {"Base Color": "PAINT.png:Color", "Normal": "NORMAL_MAP dents.png:Color"}
    assert trace_inputs(client, "panel") == expected
    assert client.eval_script("bpy.data.images['dents.png'].colorspace_settings.is_data")

    (directory / "door.obj").write_text("# mtllib comment.mtl\nmtllib old door.mtl\n" + TRIANGLE_OBJ)
    warnings = import_file(client, directory / "door.obj")
    assert warnings.count("old door.mtl") == 1
    assert "comment.mtl" not in warnings


def test_vertex_colors_replace_only_absent_and_plain_materials(shared_headless_client, tmp_path):
    client = shared_headless_client
    vertices = "v 0 0 0 1 0 0\nv 1 0 0 1 0 0\nv 0 1 0 1 0 0\n"
    (tmp_path / "scan.mtl").write_text("newmtl gray\nKd 0.7 0.7 0.7\nnewmtl blue\nKd 0 0 1\n")
    parts = [f"o bare\n{vertices}", f"o gray\n{vertices}usemtl gray\n", f"o blue\n{vertices}usemtl blue\n"]
    parts.append("o uncolored\nv 0 0 0\nv 1 0 0\nv 0 1 0\nusemtl gray\n")
    (tmp_path / "scan.obj").write_text("mtllib scan.mtl\n" + "".join(part + "f -3 -2 -1\n" for part in parts))
    assert not import_file(client, tmp_path / "scan.obj")
    for name in ("bare", "gray"):
        assert trace_inputs(client, name) == {"Base Color": "Color:Color"}
    for name in ("blue", "uncolored"):
        assert not trace_inputs(client, name)


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_textures_and_face_uvs_are_loaded(shared_headless_client, tmp_path, encoding):
    client = shared_headless_client
    header = (
        f"ply\nformat {encoding} 1.0\ncomment TextureFile first atlas.png\ncomment TextureFile absent.png\n"
        "element vertex 4\nproperty float x\nproperty float y\nproperty float z\nelement face 2\n"
        "property list uchar int vertex_indices\nproperty list uchar float texcoord\nproperty int texnumber\nend_header\n"
    )
    uvs = [index / 16 for index in range(12)]
    records = [("3f", point) for point in ((0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0))]
    records += [("B3iB6fi", (3, 0, 1, 2, 6, *uvs[:6], 0)), ("B3iB6fi", (3, 0, 2, 3, 6, *uvs[6:], 1))]
    if encoding == "ascii":
        body = "".join(" ".join(map(str, values)) + "\n" for _, values in records).encode()
    else:
        body = b"".join(struct.pack((">" if "big" in encoding else "<") + code, *values) for code, values in records)
    (tmp_path / "scan.ply").write_bytes(header.encode() + body)
    write_png(tmp_path / "first atlas.png")
    assert import_file(client, tmp_path / "scan.ply") == "The files of the textures 'absent.png' are missing."
    assert trace_inputs(client, "scan") == {"Base Color": "first atlas.png:Color"}
    mesh = "bpy.data.objects['scan'].data"
    assert client.eval_script(f"[value for uv in {mesh}.uv_layers[0].uv for value in uv.vector]") == uvs
    assert client.eval_script(f"[face.material_index for face in {mesh}.polygons]") == [0, 1]


def test_ply_texture_without_readable_uvs_is_named(shared_headless_client, tmp_path):
    (tmp_path / "scan.ply").write_text(
        "ply\nformat ascii 1.0\ncomment TextureFile atlas.png\nelement vertex 4\nproperty float x\nproperty float y\n"
        "property float z\nelement face 2\nproperty list uchar int vertex_indices\nproperty list uchar float texcoord\n"
        "end_header\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n3 0 1 2 6 0 0 1 0 1 1\n3 0 2 3 0\n"
    )
    assert "'atlas.png' is not used" in import_file(shared_headless_client, tmp_path / "scan.ply")


def test_usd_display_colors_show_and_dropped_materials_are_named(shared_headless_client, tmp_path):
    client = shared_headless_client
    (tmp_path / "parts.usda").write_text(f"""#usda 1.0
(metersPerUnit = 1)
def Mesh "Bare" {{ {USD_TRIANGLE} }}
def Points "Dust" {{
    point3f[] points = [(0, 0, 0)]
}}
def Mesh "Bound" (prepend apiSchemas = ["MaterialBindingAPI"]) {{ {USD_TRIANGLE}
    rel material:binding = </Brass>
}}
def Sphere "Ball" (prepend apiSchemas = ["MaterialBindingAPI"]) {{
    rel material:binding = </Rubber>
}}
def Material "Rubber" {{
}}
def Material "Brass" {{
    token outputs:mtlx:surface.connect = </Brass/Surface.outputs:out>
    def Shader "Surface" {{
        uniform token info:id = "ND_standard_surface_surfaceshader"
        token outputs:out
    }}
}}
""")
    warnings = import_file(client, tmp_path / "parts.usda")
    assert "'Brass' are plain" in warnings
    assert "'Rubber' are not assigned" in warnings
    for name in ("Bare", "Bound"):
        assert trace_inputs(client, name) == {"Base Color": "displayColor:Color"}
