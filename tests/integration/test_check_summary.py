"""blender_check: totals, ignored joints, repeated findings, clearances and audits."""

import json
import math
import os

import pytest
from pytest import approx
from support.scenes import BOX_SCENE_PRELUDE

pytestmark = pytest.mark.version_independent

NO_FINDINGS = {"intersecting": 0, "floating": 0, "coplanar": 0}
ADD_FLOOR = "add_box('Floor', ((-9, -9, -0.2), (9, 9, 0)))\n"
ADD_WHEEL = """add_box('Hub', ((0, 0, 0), (4, 1, 1)))
for index in range(32):
    add_box(f'Spoke.{index:03}', ((0.1 + index / 10, 0.4, 0.9), (0.15 + index / 10, 0.6, 2)))
add_box('Tire', ((3.998, 0.2, 0.2), (5, 0.8, 0.8)))
"""


# ---- Totals, groups and ignored joints ----


def test_repeated_intersections_are_one_entry(check_scene):
    result = check_scene(ADD_WHEEL)
    assert result["summary"] == NO_FINDINGS | {"intersecting": 33}
    spokes, tire = result["pairs"]
    assert (spokes["b"], spokes["count"], spokes["depth"]) == ("Hub", 32, approx(0.1, rel=0.02))
    assert (tire["a"], tire["depth"]) == ("Tire", approx(0.002, rel=0.02))


def test_much_deeper_repeat_has_its_own_entry(check_scene):
    pairs = check_scene(ADD_WHEEL + "bpy.data.objects['Spoke.007'].location.z = -0.3")["pairs"]
    assert [pair.get("count") for pair in pairs] == [None, 31, None]
    assert pairs[0]["a"] == "Spoke.007"


def test_shallow_intersection_is_named_after_20_joints(check_scene):
    script = ADD_WHEEL + "for index in range(32): bpy.data.objects[f'Spoke.{index:03}'].name = 'Tube' + chr(65 + index)"
    result = check_scene(script)
    assert (len(result["pairs"]), result["more_pairs"][-1]) == (20, ["Tire", "Hub", 0.002])


def test_repeated_floating_and_coplanar_findings_are_grouped(check_scene):
    script = """for x in range(6):
    add_box('Cup', ((x, 0, 0.5 if x else 0.25), (x + 0.5, 0.5, 1)))
    add_box('Tile', ((x, 2, -0.1), (x + 0.5, 2.5, 0)))"""
    result = check_scene(ADD_FLOOR + script)
    assert result["summary"] == {"intersecting": 6, "floating": 6, "coplanar": 6}
    assert [(entry["gap"], entry.get("count")) for entry in result["floating"]] == [(0.5, 5), (0.25, None)]
    assert [(entry["area"], entry["count"]) for entry in result["coplanar"]] == [(0.25, 6)]


def test_ignored_intersections_are_only_counted(check_scene, shared_headless_client):
    script = ADD_WHEEL + "add_box('Fork', ((6, 0, 0), (7, 1, 1)), ((6.2, 0.2, 0.5), (6.8, 0.8, 2)))"
    result = check_scene(script, ignore=["Spoke*", "Hub", "Fork", "Bell"])
    assert result["summary"] == NO_FINDINGS | {"intersecting": 1, "ignored": 33}
    assert [pair["a"] for pair in result["pairs"]] == ["Tire"]
    assert "objects" not in result
    assert result["warnings"] == ["`ignore` has patterns that match no object: 'Bell'."]
    result = shared_headless_client.call_tool("check", ignore=["Spoke*", "Hub"], frames="1-2")
    assert result["summary"] == {"intersecting": 1, "self_intersections": 0, "ignored": 32}


def test_ignored_axle_reveals_gap_between_assemblies(check_scene):
    script = """add_box('Fork', ((0, 0, 0), (0.1, 1, 2)))
bpy.context.scene.collection.objects.link(wheel := bpy.data.objects.new('Wheel', None))
add_box('Axle', ((0.05, 0.4, 0.4), (1, 0.6, 0.6))).parent = wheel
add_box('Tire', ((0.13, 0, 0.6), (0.5, 1, 1.5))).parent = wheel"""
    (pair,) = check_scene(script, objects=["Fork", "Wheel"], ignore=["Fork", "Axle"])["pairs"]
    assert (pair["relation"], pair["gap"], sorted(pair["parts"])) == ("apart", approx(0.03), ["Fork", "Tire"])


def test_named_pair_lists_collisions_with_unnamed_objects(check_scene):
    result = check_scene(ADD_WHEEL, objects=["Tire", "Spoke.000"])
    assert result["summary"] == NO_FINDINGS | {"other_intersecting": 2}
    assert result["other_pairs"] == [["Spoke.000", "Hub", approx(0.1, rel=0.02)], ["Tire", "Hub", 0.002]]


def test_only_nearest_gaps_have_location(check_scene):
    script = "for x in (0, 2, 5, 9): add_box(f'Box{x}', ((x, 0, 0), (x + 1, 1, 1)))"
    pairs = check_scene(script, objects="Box*")["pairs"]
    assert [pair["gap"] for pair in pairs] == [1, 2, 3, 4, 6, 8]
    assert ["at" in pair for pair in pairs] == [True] * 3 + [False] * 3


def test_floating_pieces_of_one_object_do_not_hide_other_objects(check_scene):
    script = """add_box('Leaves', *[((index / 10, 0, 2 + index), (index / 10 + 0.05, 1, 2.5 + index)) for index in range(60)])
add_box('Cup', ((0, 3, 0.1), (1, 4, 1)))"""
    result = check_scene(ADD_FLOOR + script)
    assert [(entry["object"], entry.get("pieces")) for entry in result["floating"]] == [("Leaves", 60), ("Cup", None)]


def test_object_above_floating_object_says_so(check_scene):
    script = "add_box('Shelf', ((0, 0, 1), (2, 2, 1.1))); add_box('Cup', ((0, 0, 1.2), (1, 1, 2)))"
    entries = check_scene(ADD_FLOOR + script)["floating"]
    assert [(entry["below"], entry.get("below_is_floating")) for entry in entries] == [("Floor", None), ("Shelf", True)]


def test_frames_are_grouped_and_listed_only_for_collisions(check_scene, shared_headless_client):
    script = """for index in range(6):
    x = 0 if index else 3
    add_box(f'Post{index}', ((x, index, 0), (x + 1, index + 0.5, 1)))
add_box('Sign', ((0, 20, 0), (1, 21, 1)))
boom = add_box('Boom', ((-2, -1, -1), (0, 7, 2)))
boom.driver_add('location', 0).driver.expression = '[-1, 0.1, 0.3, 3.2][int(frame) - 1]'"""
    result = check_scene(script, frames="1-4")
    assert result["summary"] == {"intersecting": 6, "self_intersections": 0}
    fields = [[pair.get(key) for key in ("count", "frames", "first_frame", "frame")] for pair in result["pairs"]]
    assert fields == [[5, ["2-3"], 2, 3], [None, ["4"], None, 4]]
    (pair,) = shared_headless_client.call_tool("check", objects=["Boom", "Sign"], frames="1-4")["pairs"]
    assert (pair["relation"], pair.get("frames")) == ("apart", None)


def test_character_check_without_rig_has_no_weight_total(check_scene):
    assert "weights" not in check_scene(ADD_FLOOR, purpose="character")["summary"]


def test_shallow_self_intersection_is_within_tolerance(check_scene):
    # The diagonal is 2.06, so the depths at frames 2 and 3 are 0.5% and 1.5% of it.
    script = """skin = add_box('Skin', ((0, 0, 0), (0.5, 0.5, 1.9)), ((0.55, 0.2, 0.5), (0.62, 0.3, 1)))
skin.shape_key_add()
key = skin.shape_key_add()
for point in key.data[8:]:
    point.co.x -= 0.1
key.driver_add('value').driver.expression = '[0, 0.6, 0.8][int(frame) - 1]'"""
    result = check_scene(script, frames="1-3")
    assert result["summary"] == {"intersecting": 0, "self_intersections": 1}
    for field, frames, depth in (("within_tolerance", ["2"], 0.01), ("self_intersections", ["3"], 0.03)):
        assert [(entry["frames"], entry["depth"]) for entry in result[field]] == [(frames, approx(depth, rel=0.02))]


def test_check_after_script_warns_of_animated_parent(check_scene, shared_headless_client):
    script = """cart = add_box('Cart', ((0, 0, 0), (1, 1, 1)))
add_box('Load', ((0, 0, 1), (1, 1, 2))).parent = cart
add_box('Post', ((0, 5, 0), (1, 6, 1)))
for frame in (1, 9):
    cart.location.x = frame - 1
    cart.keyframe_insert('location', frame=frame)"""
    check_scene(script)
    for name, expected_count in (("Load", 1), ("Post", 0)):
        result = shared_headless_client.run_script(f"bpy.data.objects['{name}'].location.y += 0.1", check=True)
        assert sum("frame 1 only" in warning for warning in result.get("warnings", ())) == expected_count


def test_check_after_script_covers_children_and_mesh_problems(check_scene, shared_headless_client):
    check_scene(ADD_WHEEL + "add_box('Box', ((6, 0, 0), (7, 1, 1)))\nlid = add_box('Lid', ((6, 0, 1), (7, 1, 1.1)))")
    run_script = shared_headless_client.run_script
    result = run_script("bpy.data.objects['Lid'].parent = bpy.data.objects['Box']", check=True)["check"]
    assert result["summary"] == NO_FINDINGS and len(json.dumps(result)) < 100
    result = run_script("bpy.data.objects['Lid'].location.z = 0.5", check=True)["check"]
    assert [(entry["object"], entry["gap"]) for entry in result["floating"]] == [("Lid", 0.5)]
    result = run_script("bpy.data.meshes['Box'].flip_normals()", check=True)["check"]
    assert "flipped normals" in result["objects"]["Box"]["problems"][0]
    assert result["summary"] == NO_FINDINGS | {"floating": 1, "mesh_problems": 1}


# ---- Clearance ----

FIT_HELPERS = """
def add_revolved(name, profile, segments):
    bm = bmesh.new()
    vertices = [bm.verts.new((radius, 0, z)) for radius, z in profile]
    edges = [bm.edges.new(pair) for pair in zip(vertices, vertices[1:])]
    bmesh.ops.spin(bm, geom=vertices + edges, axis=(0, 0, 1), angle=math.tau, steps=segments)
    bmesh.ops.remove_doubles(bm, verts=bm.verts, dist=1e-4)
    bmesh.ops.recalc_face_normals(bm, faces=bm.faces)
    bm.to_mesh(add_box(name).data)

def add_pocket(name, low, high, cutter_low, cutter_high, radius=0):
    cutter = round_edges(add_box('Cutter', (cutter_low, cutter_high)), radius)
    cutter.display_type = 'WIRE'
    add_box(name, (low, high)).modifiers.new('Pocket', 'BOOLEAN').object = cutter

def round_edges(obj, radius):
    modifier = obj.modifiers.new('Fillet', 'BEVEL')
    modifier.width, modifier.segments = radius, 8
    return obj

CUP = [(0, 0), (12, 0), (12, 20), (10, 20), (10, 2), (0, 2)]
CAP = [(0, 15), (9.8, 15), (9.8, 20), (12, 20), (12, 22), (0, 22)]
"""
# Maps a case name to (script that adds A and B in millimeters, expected clearance or None).
CLEARANCE_CASES = {
    "seated lid": (
        """add_pocket('A', (0, 0, 0), (30, 30, 20), (2, 2, 2), (28, 28, 30))
add_box('B', ((0, 0, 20), (30, 30, 22)), ((2.3, 2.25, 15), (27.7, 27.8, 21)))""",
        0.2,
    ),
    "large lid": (
        """add_pocket('A', (0, 0, 0), (200, 150, 50), (2, 2, 2), (198, 148, 60))
add_box('B', ((0, 0, 50), (200, 150, 52)), ((2.1, 2.08, 45), (197.9, 147.9, 51)))""",
        0.08,
    ),
    "snap hook below its catch": (
        """add_box('A', ((0, 0, 0), (2, 30, 20)), ((1, 10, 17), (3, 20, 19)))
add_box('B', ((0, 0, 20), (30, 30, 22)), ((3.3, 12, 14), (5, 18, 21)), ((2.3, 13, 15), (4, 17, 16.9)))""",
        0.1,
    ),
    "round cap": ("add_revolved('A', CUP, 64); add_revolved('B', CAP, 64)", 0.2 * math.cos(math.pi / 64)),
    # A vertex of the cap faces the middle of a side of the cup.
    "unequal segment counts": (
        "add_revolved('A', CUP, 32); add_revolved('B', CAP, 64)",
        10 * math.cos(math.pi / 32) - 9.8,
    ),
    "filleted plug on filleted floor": (
        """add_pocket('A', (0, 0, 0), (30, 30, 20), (2, 2, 2), (28, 28, 30), radius=2)
round_edges(add_box('B', ((2.2, 2.2, 2), (27.8, 27.8, 25))), 2)""",
        0.2,
    ),
    "crossed ribs": (
        """add_box('A', ((0, 0, 0), (40, 40, 2)), ((0, 0, 1), (2, 40, 10)), ((5, 11, 1), (38, 12, 5)))
add_box('B', ((0, 0, 10), (40, 40, 12)), ((13, 3, 5.3), (14, 37, 11)))""",
        0.3,
    ),
    "filleted box on a plate": (
        "add_box('A', ((-9, -9, 0), (40, 40, 2))); round_edges(add_box('B', ((0, 0, 2), (20, 20, 9))), 2)",
        None,
    ),
    "hollow box on a plate": (
        "add_box('A', ((-9, -9, 0), (40, 40, 2))); add_pocket('B', (0, 0, 2), (20, 20, 9), (1, 1, 3), (19, 19, 8))",
        None,
    ),
    "ball on a plate": (
        "add_box('A', ((-9, -9, -7), (9, 9, -5))); bpy.ops.mesh.primitive_uv_sphere_add(radius=5); bpy.context.object.name = 'B'",
        None,
    ),
}


@pytest.mark.parametrize(("scale", "meters_per_unit", "angle"), [(1, 0.001, 0), (0.001, 1, 0.7), (1, 1, 0.7)])
def test_clearance_of_touching_pair(check_scene, scale, meters_per_unit, angle):
    placement = f"""
bpy.context.scene.unit_settings.scale_length = {meters_per_unit}
for obj in bpy.data.objects:
    obj.matrix_world = Matrix.Rotation({angle}, 4, (1, 2, 3)) @ Matrix.Scale({scale}, 4)"""
    for case_name, (script, clearance) in CLEARANCE_CASES.items():
        (pair,) = check_scene(FIT_HELPERS + script + placement, objects=["A", "B"])["pairs"]
        expected = clearance and approx(clearance * scale, rel=0.015)
        assert (pair["relation"], pair.get("clearance")) == ("touches", expected), case_name


def test_clearance_covers_all_parts_of_assembly(check_scene):
    script = """add_box('Base', ((0, 0, 0), (2, 30, 20)))
bpy.context.scene.collection.objects.link(lid := bpy.data.objects.new('Lid', None))
add_box('Plate', ((0, 0, 20), (30, 30, 22))).parent = lid
add_box('Lip', ((2.25, 5, 15), (4, 25, 20))).parent = lid"""
    (pair,) = check_scene(script, objects=["Base", "Lid"])["pairs"]
    assert (pair["clearance"], pair["clearance_at"][0]) == (0.25, 2.125)


def test_clearance_ignores_rounding_error_and_zero_scale(check_scene):
    script = """add_box('A', ((340, 0, 0), (350, 9, 20.5)))
add_box('B', ((340, 0, 20.50016), (350, 9, 30)))
add_box('Point', ((0, 0, 0), (1, 1, 1))).matrix_world = Matrix.Translation((345, 4, 30)) @ Matrix.Scale(0, 4)"""
    pairs = check_scene(script, objects=["A", "B", "Point"])["pairs"]
    assert [(pair["relation"], pair.get("clearance")) for pair in pairs[:2]] == [("touches", None)] * 2


# ---- Audit ----


def test_audit_groups_problems(headless_client, tmp_path):
    script = f"""add_box('Table', ((1, 0, 0), (2, 1, 1)))
add_box('Table copy', ((0, 0, 0), (1, 1, 1))).location.x = 1
add_box('Stairs', ((3, 0, 0), (4, 1, 1)), ((4, 0, 1), (5, 1, 2)))
add_box('Mirrored stairs', ((4, 0, 0), (5, 1, 1)), ((3, 0, 1), (4, 1, 2)))
add_box('Shelf', ((0, 5, 0), (1, 6, 1))).scale.x = 2
bpy.ops.mesh.primitive_uv_sphere_add(location=(0, -5, 1))
for path in ({str(tmp_path / "gone.png")!r}, {str(tmp_path / "private" / "wood.png")!r}):
    image = bpy.data.images.new('Texture', 1, 1)
    image.source, image.filepath, image.use_fake_user = 'FILE', path, True
import os
def deny_access(path, *arguments, stat=os.stat, **options):
    if 'private' in os.path.split(os.path.dirname(str(path))):
        raise PermissionError(1, 'Operation not permitted')
    return stat(path, *arguments, **options)
os.stat = deny_access"""
    headless_client.run_script(BOX_SCENE_PRELUDE + script)
    audit = headless_client.call_tool("check", purpose="audit")["audit"]
    assert audit["duplicates"] == [["Table", "Table copy"]]
    assert audit["unapplied_scale"] == ["Shelf"]
    assert ["Table", "Table copy"] in audit["intersecting"]
    assert list(map(os.path.basename, audit["missing_files"])) == ["gone.png"]
    assert list(map(os.path.basename, audit["no_permission_to_access_files"])) == ["wood.png"]
    assert audit["unused"]["meshes"] == 1  # of the default cube
    assert (audit["triangles"], next(iter(audit["heaviest"].items()))) == (960 + 7 * 12, ("Sphere", 960))


def test_audit_finds_duplicate_with_other_triangulation(check_scene):
    script = """add_box('Crate', ((-1, -1, 0), (1, 1, 1)))
add_box('Turned', ((-1, -1, 0), (1, 1, 1))).rotation_euler.z = math.pi / 2"""
    assert check_scene(script, purpose="audit")["audit"]["duplicates"] == [["Crate", "Turned"]]


def test_audit_of_many_problems_is_short_and_counts_the_rest(check_scene):
    script = """for index in range(300):
    obj = add_box('A long name of an imported part', ((index // 3 * 2, 0, 0), (index // 3 * 2 + 1, 1, 1)))
    obj.scale.z = -2
    obj.data.flip_normals()"""
    result = check_scene(script, purpose="audit")
    assert len(json.dumps(result)) < 2000
    for field, total in (("duplicates", 100), ("unapplied_scale", 300), ("negative_scale", 300)):
        *listed, remainder = result["audit"][field]
        assert remainder == f"+{total - len(listed)} more"
