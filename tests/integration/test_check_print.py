"""blender_check with a `purpose`: wall thickness, the topology of an STL export, bone weights, and reported limits."""

import math

import pytest
from pytest import approx
from support.scenes import BOX_SCENE_PRELUDE

SHAPE_HELPERS = """
def add_mesh(name, vertices, faces):
    bm = bmesh.new()
    bm_vertices = [bm.verts.new(vertex) for vertex in vertices]
    for face in faces:
        bm.faces.new([bm_vertices[index] for index in face])
    bmesh.ops.remove_doubles(bm, verts=bm.verts, dist=1e-6)
    bmesh.ops.recalc_face_normals(bm, faces=bm.faces)
    mesh = bpy.data.meshes.new(name)
    bm.to_mesh(mesh)
    bpy.context.scene.collection.objects.link(obj := bpy.data.objects.new(name, mesh))
    return obj
def add_loft(name, rings, is_cyclic=False):
    size, count = len(rings[0]), len(rings)
    faces = [
        [ring % count * size + index % size for ring, index in ((i, j), (i, j + 1), (i + 1, j + 1), (i + 1, j))]
        for i in range(count - (not is_cyclic)) for j in range(size)
    ]
    caps = [] if is_cyclic else [range(size), range(size * (count - 1), size * count)]
    return add_mesh(name, [point for ring in rings for point in ring], faces + caps)
def add_extrusion(name, outline, depth=10):
    return add_loft(name, [[(x, y, z) for x, z in outline] for y in (0, depth)])
def create_circle(radius, z, count=48, x=0, phase=0):
    angles = [math.tau * (index + phase) / count for index in range(count)]
    return [(x + radius * math.cos(angle), radius * math.sin(angle), z) for angle in angles]
def add_lathe(name, profile, count=48):
    return add_loft(name, [create_circle(radius, z, count) for radius, z in profile])
def add_slab(name, get_bottom, get_top, count=10):
    steps = [10 * index / count for index in range(count + 1)]
    return add_loft(name, [
        [(x, y, get_bottom(x, y)) for x in steps] + [(x, y, get_top(x, y)) for x in reversed(steps)] for y in steps
    ])
def add_primitive(name, operator, **arguments):
    getattr(bpy.ops.mesh, f'primitive_{operator}_add')(**arguments)
    bpy.context.object.name = name
    return bpy.context.object
"""
# Maps a case name to (expression that adds the object `name`, expected thickness).
WALL_CASES = {
    "notch": ("add_extrusion(name, [(0, 0), (2, 0), (2, 10), (0, 10), (0, 6), (1, 5), (0, 4)])", 1),
    "narrow groove": ("add_extrusion(name, [(0, 0), (9, 0), (9, 4), (5.2, 4), (5, 0.7), (4.8, 4), (0, 4)])", 0.7),
    "notches tip to tip": (
        "add_extrusion(name, [(0, 0), (4, 0), (5, 1.8), (6, 0), (9, 0), (9, 4), (6, 4), (5.3, 2.2), (4, 4), (0, 4)])",
        0.5,
    ),
    "crossing grooves": ("add_slab(name, lambda x, y: 1.7 * (x == 4), lambda x, y: 4 - 2 * (y == 6))", 0.3),
    "pit": ("add_slab(name, lambda x, y: 0, lambda x, y: 3 - 2.4 * (x == y == 5))", 0.6),
    "pits tip to tip": ("add_slab(name, lambda x, y: 1.8 * (x == y == 5), lambda x, y: 4 - 1.8 * (x == y == 5))", 0.4),
    "pit over a groove": ("add_slab(name, lambda x, y: 1.5 * (x == 5), lambda x, y: 4 - 2 * (x == y == 5))", 0.5),
    "groove around a cylinder": ("add_lathe(name, [(3, 0), (3, 4), (0.35, 5), (3, 6), (3, 10)])", 0.7),
    "groove in a tube": (
        "add_loft(name, [create_circle(r, z) for r, z in [(3, 0), (5, 0), (5, 4), (3.7, 5), (5, 6), (5, 9), (3, 9)]], True)",
        0.7,
    ),
    "off-center bore": (
        "add_loft(name, [create_circle(r, z, 96, x) for r, z, x in [(5, 0, 0), (5, 9, 0), (2, 9, 2.6), (2, 0, 2.6)]], True)",
        0.4,
    ),
    "truncated taper": ("add_extrusion(name, [(-2.5, 0), (2.5, 0), (0.5, 10), (-0.5, 10)])", 1),
    "truncated cone": ("add_lathe(name, [(2.5, 0), (0.5, 10)])", 1),
    "sharp wedge": ("add_extrusion(name, [(0, 0), (10, 0), (0, 2)])", 0),
    "sharp cone": ("add_primitive(name, 'cone', radius1=1, depth=10)", 0),
    "gusset": ("add_extrusion(name, [(0, 0), (10, 0), (0, 10)], 3)", 3),
    "box": ("add_box(name, ((0, 0, 0), (3, 4, 5)))", 3),
    "chamfer": ("add_box(name, ((0, 0, 0), (3, 4, 5))).modifiers.new('Bevel', 'BEVEL')", 3),
    "fillet": ("add_box(name, ((0, 0, 0), (3, 4, 5))).modifiers.new('Bevel', 'BEVEL').segments = 6", 3),
    "embossed ridge": ("add_extrusion(name, [(0, 0), (9, 0), (9, 4), (5.1, 4), (5, 4.17), (4.9, 4), (0, 4)])", 4),
    "hexagonal bar": ("add_lathe(name, [(1, 0), (1, 5)], 6)", math.sqrt(3)),
    "UV sphere": ("add_primitive(name, 'uv_sphere')", 2),
    "icosphere": ("add_primitive(name, 'ico_sphere', subdivisions=4)", 2),
    "hollow sphere": ("add_primitive(name, 'uv_sphere').modifiers.new('Shell', 'SOLIDIFY').thickness = 0.05", 0.05),
    "torus": ("add_primitive(name, 'torus', minor_segments=32)", 0.5),
    "slit": ("add_extrusion(name, [(0, 0), (4.01, 0), (4.01, 9), (2.01, 9), (2.01, 3), (2, 3), (2, 9), (0, 9)])", 2),
    "air gap between shells": ("add_box(name, ((0, 0, 0), (2, 5, 5)), ((2.01, 0, 0), (5, 5, 5)))", 2),
    "touching shells": ("add_box(name, ((0, 0, 0), (5, 5, 2)), ((0, 0, 2), (5, 5, 2.1)))", 2.1),
    "overlapping shells": ("add_box(name, ((0, 0, 0), (5, 5, 2)), ((1, 1, 1.9), (4, 4, 2.1)))", 2),
    "buried shell": ("add_box(name, ((0, 0, 0), (5, 5, 5)), ((1, 1, 1), (4, 4, 1.1)))", 5),
    "protruding fin": ("add_box(name, ((0, 0, 0), (5, 5, 5)), ((1, 1, 1), (5.5, 4, 1.1)))", 0.1),
    "neck between shells": ("add_box(name, ((0, 0, 0), (5, 5, 5)), ((4.7, 4.6, 0), (9, 9, 5)))", 0.5),
}


def add_objects(client, expressions):
    """Replace the scene with one object for each entry of `expressions`, which maps its name to an expression."""
    lines = [f"name = {name!r}; {expression}" for name, expression in expressions.items()]
    client.run_script(BOX_SCENE_PRELUDE + SHAPE_HELPERS + "\n".join(lines))


def check_objects(client, purpose):
    return client.wait_for_job(client.call_tool("check", purpose=purpose))["objects"]


@pytest.mark.parametrize(("rotation", "scale"), [((0, 0, 0), 1), ((0.4, 1.1, 2.3), -0.001)], ids=["aligned", "oblique"])
def test_thinnest_wall_matches_geometry(shared_headless_client, rotation, scale):
    add_objects(shared_headless_client, {name: expression for name, (expression, _) in WALL_CASES.items()})
    shared_headless_client.run_script(f"""
        for index, obj in enumerate(bpy.data.objects):
            obj.location = Vector((index % 4, index // 4 % 4, index // 16)) * 20 * {scale}
            obj.rotation_euler, obj.scale = {rotation}, [{scale}] * 3
    """)
    reports = check_objects(shared_headless_client, "print")
    actual = {name: report["thinnest"]["thickness"] / abs(scale) for name, report in reports.items()}
    assert actual == approx({name: thickness for name, (_, thickness) in WALL_CASES.items()}, rel=0.02)


@pytest.mark.version_independent
def test_one_thin_spot_is_found_among_200_000_triangles(shared_headless_client):
    expression = "add_slab(name, lambda x, y: 0, lambda x, y: 1 - 0.7 * (math.hypot(x - 2.5, y - 7.5) < 0.01), 224)"
    add_objects(shared_headless_client, {"Slab": expression})
    report = check_objects(shared_headless_client, "print")["Slab"]
    assert report["triangles"] > 200_000
    assert report["thinnest"] == {"thickness": approx(0.3), "at": approx([2.5, 7.5, 0.15], abs=1e-4)}


def test_unmeasured_walls_are_reported(shared_headless_client):
    add_objects(
        shared_headless_client,
        {
            "Tetrahedron": "add_primitive(name, 'cone', vertices=3, depth=1.414)",
            "Tube": "add_primitive(name, 'cylinder', end_fill_type='NOTHING', location=(5, 0, 0))",
            "Distant": "add_primitive(name, 'uv_sphere', radius=0.01, location=(5000, 0, 0))",
        },
    )
    reports = check_objects(shared_headless_client, "print")
    assert "thinnest" not in reports["Tetrahedron"]
    assert reports["Tetrahedron"]["problems"] == ["no wall measured: no two sides are within 32 degrees of parallel"]
    assert "walls at open edges not measured" in reports["Tube"]["problems"]
    assert reports["Distant"]["problems"][-1].startswith("walls not measured on 100% of the area")


def test_watertight_is_the_same_after_stl_export(shared_headless_client, tmp_path):
    # Maps a name to (extent of the second box, expected `watertight`, expected problems).
    cases = {
        "Apart": (((2, 0, 0), (3, 1, 1)), True, None),
        "Vertex": (((1, 1, 1), (2, 2, 2)), True, ["1 non-manifold vertices in an STL export"]),
        "Edge": (((1, 1, 0), (2, 2, 1)), False, ["1 non-manifold edges in an STL export"]),
        "Face": (((1, 0, 0), (2, 1, 1)), False, ["4 non-manifold edges in an STL export"]),
    }
    expressions = {name: f"add_box(name, ((0, 0, 0), (1, 1, 1)), {case[0]})" for name, case in cases.items()}
    add_objects(shared_headless_client, expressions)
    before = check_objects(shared_headless_client, "print")
    shared_headless_client.run_script(f"""
        for obj in list(bpy.data.objects):
            bpy.ops.object.select_all(action='DESELECT')
            obj.select_set(True)
            path = {str(tmp_path)!r} + f'/{{obj.name}}.stl'
            bpy.ops.wm.stl_export(filepath=path, export_selected_objects=True)
            bpy.data.batch_remove([obj.data, obj])
            bpy.ops.wm.stl_import(filepath=path)
    """)
    after = check_objects(shared_headless_client, "print")
    for name, (_, is_watertight, problems) in cases.items():
        assert (before[name]["watertight"], after[name]["watertight"]) == (is_watertight, is_watertight), name
        assert before[name].get("problems") == problems
    assert before["Vertex"]["where"] == {"non-manifold vertices in an STL export": [[1, 1, 1]]}


def test_vertices_without_deforming_weight_are_reported(shared_headless_client):
    shared_headless_client.run_script(
        BOX_SCENE_PRELUDE
        + """
bpy.ops.object.armature_add(enter_editmode=True); rig = bpy.context.object
control = rig.data.edit_bones.new('Control'); control.tail.x = 1; control.use_deform = False
bpy.ops.object.mode_set(mode='OBJECT')
add_box('Static', ((0, 0, 0), (1, 1, 1)))
for name, group, weight in [('Full', 'Bone', 0.5), ('Zero', 'Bone', 0), ('Control', 'Control', 1), ('Mask', 'Mask', 1)]:
    obj = add_box(name, ((0, 0, 0), (1, 1, 1)))
    obj.modifiers.new('Skin', 'ARMATURE').object = rig
    obj.vertex_groups.new(name='Bone').add(range(7), 1, 'REPLACE')
    (obj.vertex_groups.get(group) or obj.vertex_groups.new(name=group)).add([7], weight, 'REPLACE')
"""
    )
    defect = "vertices with no weight on a deforming bone"
    reports = check_objects(shared_headless_client, "game")
    locations = {name: report.get("where", {}).get(defect) for name, report in reports.items()}
    assert locations == {"Static": None, "Full": None} | dict.fromkeys(["Zero", "Control", "Mask"], [[1, 1, 1]])
    assert f"1 {defect}" in reports["Zero"]["problems"]


@pytest.mark.version_independent
def test_limits_are_reported_with_counts(start_patched_client, headless_options):
    limits = {"MAX_SELF_CHECK_TRIANGLES": 100, "MAX_ISLANDS": 5, "MAX_UNION_TRIANGLES": 20, "MAX_WALL_PAIRS": 30_000}
    client = start_patched_client(limits | {"MAX_ENCLOSED_SHELL_TESTS": 1}, *headless_options)
    add_objects(
        client,
        {
            "Row": "add_box(name, *(((2 * x, 9, 0), (2 * x + 1, 10, 1)) for x in range(6)))",
            "Ball": "add_primitive(name, 'uv_sphere', location=(-5, 0, 1))",
            "Buried": "add_box(name, ((0, 0, 0), (5, 5, 5)), ((1, 1, 1), (4, 4, 1.1)))",
        },
    )
    assert {name: report["problems"] for name, report in check_objects(client, None).items()} == {
        "Row": ["not searched for floating pieces (6 shells, limit 5)"],
        "Ball": ["too many triangles to be searched for self-intersections (960 triangles, limit 100)"],
        "Buried": ["only 1 of 2 shells tested for being enclosed"],
    }
    reports = check_objects(client, "print")
    assert (
        "a thinner wall may exist: the search stopped at its limit of 30,000 pairs" in reports["Ball"]["problems"][-1]
    )
    assert reports["Buried"]["problems"][-1].endswith("no union was computed (24 triangles, limit 20)")
    assert reports["Buried"]["thinnest"]["thickness"] == 5

    client.run_script("""
        bpy.data.objects['Row'].parent = bpy.data.objects['Buried']
        bpy.data.objects['Buried'].instance_type = 'VERTS'
    """)
    assert "UVs checked only on the largest of 2 meshes" in check_objects(client, "game")["Buried"]["problems"]
