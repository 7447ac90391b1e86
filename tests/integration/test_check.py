"""blender_check: collisions, floating objects, coplanar faces and mesh defects."""

import math

import pytest
from pytest import approx
from support.scenes import build_scene_script

NO_FINDINGS = {"intersecting": 0, "floating": 0, "coplanar": 0}
ADD_FLOOR = "add_box('Floor', ((-3, -3, -0.2), (3, 3, 0)))\n"
TRIANGLE_HELPERS = """
def add_triangles(name, *vertices):
    mesh = bpy.data.meshes.new(name)
    mesh.from_pydata(vertices, [], [range(start, start + 3) for start in range(0, len(vertices), 3)])
    bpy.context.scene.collection.objects.link(bpy.data.objects.new(name, mesh))
HORIZONTAL = [(-9, -9, 0), (9, -9, 0), (0, 9, 0)]
VERTICAL = [(1, 2, -1), (1, 2, 4), (1.2, 2.2, 4)]
"""
PARENT_TO_ROTATED_ROOT = """
root = add('Root', rotation_euler=(0.3, 0.7, 1.1), location=(20, 0, 0))
for name in 'AB':
    bpy.data.objects[name].parent = root
"""
# Maps a case name to (script that adds A and B, expected relation, expected gap).
PAIR_CASES = {
    "apart": ("add_box('A'); add_box('B', (5, 0, 0))", "apart", 3),
    "1 mm apart": ("add_box('A'); add_box('B', (2.001, 0, 0))", "apart", 0.001),
    "face to face": ("add_box('A'); add_box('B', (2, 0.5, 0))", "touches", 0),
    "adjacent thin slabs": (
        "add_box('A', scale=(5, 5, 0.01)); add_box('B', (10, 1, 0), scale=(5, 5, 0.01))",
        "touches",
        0,
    ),
    # The closest edges are perpendicular, and each is sqrt(2) from the center of its box.
    "edge to edge": (
        "add_box('A', rotation_euler=(0, 0, radians(45))); add_box('B', (3, 0, 0), rotation_euler=(0, radians(45), 0))",
        "apart",
        3 - 2 * math.sqrt(2),
    ),
    "stacked beams": ("add_box('A', size=(9, 1, 1)); add_box('B', (0, 0, 1), (1, 9, 1))", "touches", 0),
    "only bounding boxes overlap": (
        "add('A', create_sphere_mesh()); add('B', create_sphere_mesh(), location=(1.5, 1.5, 0))",
        "apart",
        1.5 * math.sqrt(2) - 2,
    ),
    "overlap with coplanar faces": ("add_box('A'); add_box('B', (1.9, 0, 0))", "intersects", 0),
    "intersecting beams": ("add_box('A', size=(9, 1, 1)); add_box('B', size=(1, 9, 1))", "intersects", 0),
    "duplicates": ("add_box('A'); add_box('B')", "intersects", 0),
    "inside": ("add_box('A', (1, 0, 0)); add_box('B', size=(6, 6, 6))", "inside", 1),
    "inside a mirrored box": ("add_box('A', (2, 0, 0)); add_box('B', scale=(-3, 3, 3))", "inside", 0),
    "in a cavity": (
        "add_box('A'); add_box('B', size=(6, 6, 6)).modifiers.new('M', 'SOLIDIFY').thickness = 0.01",
        "apart",
        1.994,
    ),
    "on a plane": ("add_box('A', (0, 0, 1)); add('B', create_plane_mesh())", "touches", 0),
    "under a plane": ("add_box('A', (0, 0, -1)); add('B', create_plane_mesh())", "touches", 0),
    "plane through an edge loop": ("add('A', create_sphere_mesh()); add('B', create_plane_mesh())", "intersects", 0),
    "boundary edge on a plane": (
        "add('A', create_plane_mesh(2), location=(0, 0, 1), rotation_euler=(radians(90), 0, 0)); add('B', create_plane_mesh())",
        "touches",
        0,
    ),
    "plane on a face": ("add('A', create_plane_mesh(1), location=(0, 0, 1)); add_box('B')", "touches", 0),
}


def get_floating_gaps(result):
    entries = result.get("floating", []) + result.get("floating_groups", [])
    return {entry["object"]: entry["gap"] for entry in entries}


def build_rotation_script(angle=0.7, axis="Z"):
    """Return a script that rotates every object about the world origin."""
    return f"\nfor obj in bpy.data.objects: obj.matrix_world = Matrix.Rotation({angle}, 4, {axis!r}) @ obj.matrix_world"


def is_on_intersection_segment(point):
    """Return True if `point` is where VERTICAL intersects HORIZONTAL: from (1, 2, 0) to (1.04, 2.04, 0)."""
    x, y, z = point
    return 0.9999 <= x <= 1.0401 and [y, z] == approx([x + 1, 0], abs=2e-4)


# ---- Object pairs ----


@pytest.mark.parametrize("transform_script", ["", PARENT_TO_ROTATED_ROOT], ids=["axis-aligned", "rotated"])
def test_pair_relation_and_gap(shared_headless_client, transform_script):
    for case_name, (script, relation, gap) in PAIR_CASES.items():
        shared_headless_client.run_script(build_scene_script(script + transform_script))
        (pair,) = shared_headless_client.call_tool("check", objects=["A", "B"])["pairs"]
        assert (pair["relation"], pair["gap"]) == (relation, approx(gap, abs=3e-4)), case_name
        if relation == "inside":
            assert pair["a"] == "A", case_name


@pytest.mark.parametrize("depth", [0.00015, 0.003, 0.03])
def test_intersection_depth_and_position(check_scene, depth):
    script = (
        f"add_box('A', ((0, 0, 0), (0.2, 0.2, 0.1))); add_box('B', ((0.05, 0.05, {0.1 - depth}), (0.15, 0.15, 0.3)))"
    )
    (pair,) = check_scene(script, objects=["A", "B"])["pairs"]
    assert pair["relation"] == "intersects"
    assert pair["depth"] == approx(depth, rel=0.1)
    assert pair["at"] == approx([0.1, 0.1, 0.1], abs=0.06)


def test_press_fit_depth_is_radial(check_scene):
    script = """bpy.ops.mesh.primitive_torus_add(major_radius=0.06, minor_radius=0.01)
bpy.ops.mesh.primitive_cylinder_add(vertices=48, radius=0.053, depth=0.2)"""
    (pair,) = check_scene(script, objects=["Torus", "Cylinder"])["pairs"]
    assert pair["depth"] == approx(0.003, rel=0.15)


@pytest.mark.parametrize(
    ("script", "depth"),
    [
        ("add_box('A', ((-2, 0, 0), (2, 0.1, 0.1))); add_box('B', ((0, -3, 0.097), (0.1, 1, 0.2)))", 0.003),
        ("add_box('A', ((-2, 0, 0), (5, 0.2, 0.2))); add_box('B', ((0, -3, -1), (0.02, 1, 4)))", 0.1),
        ("add_box('A', ((0, 0, 0), (1, 1, 1))); add_box('B', ((0.98, 0, 0), (2, 1, 1)))", 0.02),
        ("bpy.ops.mesh.primitive_plane_add(size=50); bpy.ops.mesh.primitive_cube_add(location=(7, 3, 0.96))", 0.04),
    ],
    ids=["crossed beams", "beam through slab", "coplanar sides", "cube through plane"],
)
@pytest.mark.parametrize("angle", [0, 0.7])
def test_depth_without_interior_vertices(check_scene, script, depth, angle):
    (pair,) = check_scene(script + build_rotation_script(angle, (1, 2, 3)))["pairs"]
    assert pair["depth"] == approx(depth, rel=0.05)


def test_intersection_point_of_open_surfaces_is_on_both(check_scene):
    (pair,) = check_scene(TRIANGLE_HELPERS + "add_triangles('A', *HORIZONTAL); add_triangles('B', *VERTICAL)")["pairs"]
    assert pair["relation"] == "intersects"
    assert is_on_intersection_segment(pair["at"])


def test_meshes_with_t_junctions_have_depth_but_no_volume(check_scene):
    script = """
def add_t_junctions(obj):
    '''Split off the top face and subdivide only its edges, as CAD exporters do.'''
    bm = bmesh.new(); bm.from_mesh(obj.data)
    top = bmesh.ops.split(bm, geom=[max(bm.faces, key=lambda face: face.calc_center_median().z)])['geom'][-1]
    bmesh.ops.subdivide_edges(bm, edges=top.edges[:], cuts=1); bm.to_mesh(obj.data)
add_t_junctions(add_box('A', ((0, 0, 0), (3, 3, 1))))
add_t_junctions(add_box('B', ((1, 1, 0.9), (2, 2, 4))))"""
    result = check_scene(script + build_rotation_script())
    assert result["pairs"][0]["depth"] == approx(0.1, rel=0.03)
    assert result["objects"]
    for report in result["objects"].values():
        assert report["problems"] == ["12 open edges"]
        assert "volume" not in report


def test_open_cylinder_has_no_interior(check_scene):
    result = check_scene("""bpy.ops.mesh.primitive_cylinder_add(end_fill_type='NOTHING')
add_box('Insert', ((-0.2, -0.2, -1), (0.2, 0.2, 0)))""")
    assert result["checked"] == 2
    assert "pairs" not in result


def test_two_assemblies_give_one_pair(check_scene):
    script = """for name, x in (('Chair', 0), ('Table', 2)):
    root = bpy.data.objects.new(name, None); bpy.context.scene.collection.objects.link(root)
    for z in range(6): add_box(name + 'Part', ((x, 0, z), (x + 1, 1, z + 1))).parent = root"""
    (pair,) = check_scene(script, objects=["Chair", "Table"])["pairs"]
    assert ({pair["a"], pair["b"]}, pair["gap"]) == ({"Chair", "Table"}, 1)


def test_truncated_pair_list_keeps_deepest_intersections(check_scene):
    script = """for index in range(60):
    depth = (index * 7 % 60 + 1) / 1000
    add_box(f'Peg{chr(65 + index)}', ((index / 10 - 3, 0, -depth), (index / 10 - 2.95, 0.05, 1)))"""
    result = check_scene(ADD_FLOOR + script + build_rotation_script())
    expected_depths = [millimeters / 1000 for millimeters in range(60, 40, -1)]
    assert [pair["depth"] for pair in result["pairs"]] == approx(expected_depths, rel=0.01)
    assert [depth for _, _, depth in result["more_pairs"]] == approx(
        [step / 1000 for step in range(40, 0, -1)], rel=0.05
    )
    assert result["summary"]["intersecting"] == 60


def test_coplanar_lists_z_fighting_but_not_opposing_faces(check_scene):
    script = """add_box('Crate', ((-2, -2, 0), (-1, -1, 1)))
bpy.ops.mesh.primitive_plane_add(size=1, location=(1.5, 1.5, 0)); bpy.context.object.name = 'Rug'"""
    (pair,) = check_scene(ADD_FLOOR + script)["coplanar"]
    assert ({pair["a"], pair["b"]}, pair["area"]) == ({"Rug", "Floor"}, approx(1))


# Maps a case name to (script that adds one mesh, expected area of its own coplanar overlap).
OWN_COPLANAR_CASES = {
    "flush tops": ("add_box('A', ((0, 0, 0), (2, 2, 1)), ((1.5, 0.5, 0.5), (3, 1, 1)))", 0.25),
    "crossed beams": ("add_box('A', ((-2, 0, 0), (2, 0.1, 1)), ((0, -2, 0), (0.2, 2, 1)))", 0.04),
    "duplicated box": ("add_box('A', ((0, 0, 0), (1, 1, 1)), ((0, 0, 0), (1, 1, 1)))", 6),
    "scaled": ("add_box('A', ((0, 0, 0), (2, 2, 1)), ((1.5, 0.5, 0.5), (3, 1, 1))).scale = 2, 3, 1", 1.5),
    "duplicated triangle": ("add_triangles('A', *HORIZONTAL, *HORIZONTAL)", 162),
    # The first 2 of the 12 segments per turn are covered twice. Each has the area (2² - 1²) * sin(30°) / 2.
    "ribbon that overlaps itself": (
        """points = [(r * math.cos(step * math.pi / 6), r * math.sin(step * math.pi / 6), 0) for step in range(15) for r in (1, 2)]
mesh = add_box('A').data
mesh.from_pydata([Matrix.Rotation(index // 24 * 1e-3, 3, 'Z') @ Vector(point) for index, point in enumerate(points)], [],
    [(index, index + 1, index + 3, index + 2) for index in range(0, 28, 2)])""",
        1.5,
    ),
    "back to back": ("add_box('A', ((0, 0, 0), (2, 2, 1)), ((0.5, 0.5, 1), (1, 1, 2)))", 0),
    "side by side": ("add_box('A', ((0, 0, 0), (1, 2, 1)), ((1, 0.5, 0), (2, 3, 1)))", 0),
    "1 mm step": ("add_box('A', ((0, 0, 0), (2, 2, 1)), ((1.5, 0.5, 0.5), (3, 1, 1.001)))", 0),
    "double-sided triangle": ("add_triangles('A', *HORIZONTAL, *HORIZONTAL[::-1])", 0),
    "text": ("bpy.ops.object.text_add(); bpy.context.object.data.extrude = 0.1", 0),
    "monkey": ("bpy.ops.mesh.primitive_monkey_add()", 0),
}


@pytest.mark.version_independent
@pytest.mark.parametrize("angle", [0, 0.7])
def test_coplanar_area_within_one_mesh(check_scene, angle):
    for case_name, (script, area) in OWN_COPLANAR_CASES.items():
        result = check_scene(TRIANGLE_HELPERS + script + build_rotation_script(angle, (1, 2, 3)))
        overlaps = [(entry["a"], entry["b"], entry["area"]) for entry in result.get("coplanar", [])]
        assert overlaps == ([("A", "A", approx(area, rel=0.01))] if area else []), case_name


@pytest.mark.version_independent
def test_coplanar_position_within_one_mesh_follows_object(check_scene, shared_headless_client):
    check_scene(OWN_COPLANAR_CASES["flush tops"][0])
    shared_headless_client.run_script("bpy.data.objects['A'].location.x = 10")
    (entry,) = shared_headless_client.call_tool("check")["coplanar"]
    assert entry["at"] == approx([11.75, 0.75, 1], abs=0.25)


# ---- Floating objects ----


def test_table_floats_but_enclosing_room_does_not(check_scene):
    script = """add_box('Wall', ((-3, -3, 0), (-2.8, 3, 2.6))); add_box('Ceiling', ((-3, -3, 2.6), (3, 3, 2.8)))
add_box('Leg', ((0, 0, 0.02), (0.1, 0.1, 0.4))); add_box('Top', ((-0.2, -0.2, 0.4), (0.3, 0.3, 0.43)))"""
    assert get_floating_gaps(check_scene(ADD_FLOOR + script)) == {"Leg": approx(0.02)}


def test_objects_at_ground_level_do_not_float(check_scene):
    assert check_scene("for x in (0, 3, 6): add_box('Crate', ((x, 0, 0), (x + 1, 1, 1)))") == {
        "checked": 3,
        "summary": NO_FINDINGS,
    }


def test_boolean_operand_neither_collides_nor_supports(check_scene):
    script = """wall = add_box('Wall', ((-2, 2, 0), (2, 2.1, 2.6)))
cutter = add_box('Cutter', ((0, 1.8, -0.01), (1, 2.3, 2.1)))
cutter.display_type, cutter.hide_render = 'WIRE', True
wall.modifiers.new('Door', 'BOOLEAN').object = cutter
add_box('Vase', ((0.4, 1.7, 1), (0.6, 1.9, 1.3)))"""
    result = check_scene(ADD_FLOOR + script)
    assert "pairs" not in result and "warnings" not in result
    assert get_floating_gaps(result) == {"Vase": approx(1)}


def test_floating_mesh_island_is_reported(check_scene):
    script = """legs = [((x, y, 0), (x + 0.05, y + 0.05, 0.7)) for x in (0, 1) for y in (0, 0.6)]
add_box('Table', *legs, ((-0.1, -0.1, 0.9), (1.2, 0.8, 0.95)))"""
    assert get_floating_gaps(check_scene(ADD_FLOOR + script)) == {"Table": approx(0.2)}


def test_support_follows_contacts_from_floor_below_zero(check_scene):
    result = check_scene("""add_box('Floor', ((-3, -3, -1.2), (3, 3, -1))); add_box('Wall', ((-3, -3, -1), (-2.8, 3, 2)))
add_box('Beam', ((-3, 0, 2), (3, 0.2, 2.2))); add_box('Lamp', ((1, 0, 1.5), (1.2, 0.2, 2)))
add_box('Crate', ((2, 2, 0), (2.5, 2.5, 1)))""")
    assert get_floating_gaps(result) == {"Crate": approx(1)}


def test_floating_object_with_nothing_below_reports_nearest(shared_headless_client):
    script = """
        add_box('Body', (0, 0, 2))
        add_box('Left', (-1.5, 0, 1), (1, 1, 1)); add_box('Right', (2.86, 0, 1.25), (1, 1, 1))
    """
    shared_headless_client.run_script(build_scene_script(script))
    (entry,) = shared_headless_client.call_tool("check")["floating"]
    assert entry.pop("at")[0] == approx(1.68)
    assert entry.pop("distance") == approx(1.36)
    assert entry == {"object": "Right", "gap": approx(1.36), "below": None, "nearest": "Body", "above_ground": 0.25}


@pytest.mark.version_independent
@pytest.mark.parametrize("names", [[], ["Picture"]])
def test_nearest_is_closest_supported_object(check_scene, names):
    # Label is nearer to Picture than Wall is, but it floats too.
    script = """add_box('Wall', ((-3, 2, 0), (3, 2.1, 2.5))); add_box('Picture', ((0, 1.97, 1.5), (1, 1.992, 2)))
add_box('Label', ((0, 1.96, 1.6), (0.1, 1.968, 1.7)))"""
    entries = {entry["object"]: entry for entry in check_scene(ADD_FLOOR + script, objects=names)["floating"]}
    picture = entries["Picture"]
    assert (picture["below"], picture["gap"]) == ("Floor", approx(1.5))
    assert (picture["nearest"], picture["distance"]) == ("Wall", approx(0.008, abs=1e-5))
    if not names:
        assert (entries["Label"]["nearest"], entries["Label"]["distance"]) == ("Wall", approx(0.032, abs=1e-5))


@pytest.mark.version_independent
def test_skipped_objects_are_named(check_scene):
    script = """for index in range(53):
    add_box('Drop', ((index / 10 - 3, 0, 1 + index), (index / 10 - 2.95, 0.05, 1.05 + index)))
add_box('Gravel', *[((index / 100 - 3, 2, 0), (index / 100 - 2.995, 2.1, 0.1)) for index in range(301)])
add_box('Proxy', ((0, -2, -0.1), (1, -1, 1))).hide_render = True
add_box('Roof', ((0, -2, 3), (1, -1, 4))).hide_set(True)"""
    result = check_scene(ADD_FLOOR + script)
    assert result["cut"]["floating"] == "50 of 53 shown"
    floating_warning, shell_warning, render_warning, viewport_warning = result["warnings"]
    assert "50 highest of 53" in floating_warning
    assert "300 shells (1): 'Gravel'" in shell_warning
    assert "disabled in renders" in render_warning and "(1): 'Proxy'" in render_warning
    assert "hidden in the viewport (1): 'Roof'" in viewport_warning


# ---- Mesh reports ----


def test_volume_area_and_problems(client):
    script = """
        def add_edited_box(name, edit):
            obj = add_box(name, (9 * len(bpy.data.objects), 0, 0))
            bm = bmesh.new(); bm.from_mesh(obj.data)
            edit(bm, bm.faces[:]); bm.to_mesh(obj.data)
        def add_inverted_shell(bm, faces):
            vertices = bmesh.ops.create_cube(bm, size=1, matrix=Matrix.Translation((0, 5, 0)))['verts']
            bmesh.ops.reverse_faces(bm, faces=list({face for vertex in vertices for face in vertex.link_faces}))
        add_box('Valid').modifiers.new('Row', 'ARRAY').constant_offset_displace = 0, 0, 0
        bpy.data.objects['Valid'].modifiers[0].relative_offset_displace.x = 1.5
        add_edited_box('Open', lambda bm, faces: bm.faces.remove(faces[0]))
        add_edited_box('Flipped', lambda bm, faces: faces[0].normal_flip())
        add_edited_box('Inverted', lambda bm, faces: bmesh.ops.reverse_faces(bm, faces=faces))
        add_edited_box('Shell', add_inverted_shell)
        add_edited_box('Loose', lambda bm, faces: bm.verts.new((0, 0, 0)))
        add_edited_box('Fin', lambda bm, faces: bm.faces.new([*faces[0].edges[0].verts, bm.verts.new(faces[0].verts[0].co)]))
        add_box('Scaled', (0, 9, 0), scale=(-1, 2, 3))
    """
    client.run_script(build_scene_script(script))
    assert "Valid" not in client.call_tool("check")["objects"]
    reports = client.call_tool("check", objects="*")["objects"]
    assert reports["Valid"] == {"volume": 16, "area": 48, "triangles": 24, "manifold": True}
    del reports["Open"]["where"]
    assert reports["Open"] == {"area": 20, "triangles": 10, "manifold": False, "problems": ["4 open edges"]}
    assert [reports[name].get("volume") for name in ("Flipped", "Inverted", "Shell", "Scaled")] == [None, 8, 9, 48]
    assert reports["Scaled"]["area"] == 88
    for name, phrase in [
        ("Flipped", "flipped normals"),
        ("Inverted", "flipped normals"),
        ("Shell", "1 inside-out"),
        ("Loose", "1 loose vertices"),
        ("Fin", "1 non-manifold"),
        ("Fin", "1 zero-area"),
        ("Scaled", "negative scale"),
        ("Scaled", "uneven scale"),
    ]:
        assert phrase in str(reports[name]["problems"]), name


def test_open_edges_have_position(check_scene):
    script = """mesh = add_box('Box', ((4, 0, 0), (5, 1, 3))).data
bm = bmesh.new(); bm.from_mesh(mesh)
bm.faces.remove(max(bm.faces, key=lambda face: face.calc_center_median().z)); bm.to_mesh(mesh)"""
    report = check_scene(script, objects=["Box"])["objects"]["Box"]
    assert report["where"]["open edges"][0] == approx([4.5, 0.5, 3], abs=0.51)


def test_split_vertices_from_gltf_are_welded(check_scene, tmp_path):
    path = str(tmp_path / "boxes.glb")
    script = f"""add_box('Large', ((0, 0, 0), (2, 2, 2))); add_box('Small', ((0.5, 0.5, 0.5), (1, 1, 1)))
bpy.ops.export_scene.gltf(filepath={path!r})
bpy.data.batch_remove(list(bpy.data.objects))
bpy.ops.import_scene.gltf(filepath={path!r})"""
    result = check_scene(script, objects=["Large", "Small"])
    assert result["objects"]["Large"]["volume"] == approx(8)
    assert result["pairs"][0]["relation"] == "inside"


@pytest.mark.parametrize(("offset", "is_manifold"), [(1e-17, True), (1e-4, False)])
def test_welding_tolerates_only_rounding_error(check_scene, offset, is_manifold):
    script = f"""mesh = add_box('Box', ((0, 0, 0), (1, 1, 1))).data
bm = bmesh.new(); bm.from_mesh(mesh); bmesh.ops.split_edges(bm, edges=bm.edges[:])
min(bm.verts, key=lambda vertex: vertex.co.length).co.x = {offset}; bm.to_mesh(mesh)"""
    assert check_scene(script, objects="Box")["objects"]["Box"]["manifold"] == is_manifold


@pytest.mark.parametrize(
    ("second_box", "volume"),
    [
        ("(0.5, 0.25, 0.25), (1.5, 0.75, 0.75)", None),
        ("(0.5, 0, 0), (1.5, 1, 1)", None),
        ("(0.2, 0.2, 0.2), (0.8, 0.8, 0.8)", None),
        ("(1, 0.2, 0.2), (2, 0.7, 0.7)", 1.25),
    ],
    ids=["intersecting", "coplanar sides", "contained", "touching"],
)
def test_two_shells_have_volume_only_without_overlap(check_scene, second_box, volume):
    script = f"add_box('Shells', ((0, 0, 0), (1, 1, 1)), ({second_box}))"
    report = check_scene(script, objects="Shells")["objects"]["Shells"]
    assert report.get("volume") == volume
    assert ("self-intersect" in str(report.get("problems"))) == (volume is None)


def test_self_intersection_position_is_on_both_faces(check_scene):
    report = check_scene(TRIANGLE_HELPERS + "add_triangles('A', *HORIZONTAL, *VERTICAL)", objects="A")["objects"]["A"]
    assert "2 self-intersecting faces" in report["problems"]
    points = report["where"]["self-intersecting faces"]
    assert points and all(map(is_on_intersection_segment, points))


def test_point_contact_is_not_self_intersection(check_scene):
    """Each triangle straddles the other's plane, as at a T-junction, but their common segment is only 1e-6 long."""
    script = "add_triangles('A', (0, -1, 0), (0, 1, 0), (-1, 0, 0), (-1e-6, 0, -1), (-1e-6, 0, 1), (1, 0, 0))"
    assert check_scene(TRIANGLE_HELPERS + script, objects="A")["objects"]["A"]["problems"] == ["6 open edges"]


def test_shell_in_recess_of_same_mesh_is_not_self_intersection(check_scene):
    for angle in range(8):
        script = f"""tray = add_box('Tray', ((0, 0, 0), (4, 4, 2))); bm = bmesh.new(); bm.from_mesh(tray.data)
top = max(bm.faces, key=lambda face: face.calc_center_median().z)
bmesh.ops.inset_individual(bm, faces=[top], thickness=1, use_even_offset=True)
bmesh.ops.inset_individual(bm, faces=[top], depth=-1)
for vertex in bmesh.ops.create_cube(bm, size=1)['verts']:
    vertex.co = 2 + vertex.co.x * (1.5 if vertex.co.z < 0 else 1), 2 + vertex.co.y, 1.25 + vertex.co.z / 2
bm.to_mesh(tray.data); tray.rotation_euler = {angle}, {angle / 3}, 0"""
        assert "problems" not in check_scene(script, objects="Tray")["objects"]["Tray"], angle


def test_mesh_with_nan_coordinate_is_skipped_with_warning(check_scene):
    result = check_scene(ADD_FLOOR + "add_box('Bad', ((0, 0, -0.1), (1, 1, 1))).data.vertices[0].co.x = math.nan")
    assert result == {"checked": 1, "summary": NO_FINDINGS, "warnings": ["Bad has NaN or infinite coordinates."]}


def test_identical_reports_are_merged(check_scene):
    script = "for x in range(5): bpy.ops.mesh.primitive_cylinder_add(end_fill_type='NOTHING', location=(3 * x, 0, 1))"
    assert [report["copies"] for report in check_scene(script)["objects"].values()] == [5]


def test_print_purpose_reports_thickness_and_overhang(check_scene):
    script = "add_box('Shelf', ((0, 0, 0), (0.01, 0.01, 0.03)), ((0, 0, 0.03), (0.04, 0.01, 0.0305)))"
    report = check_scene(script, objects=["Shelf"], purpose="print")["objects"]["Shelf"]
    assert report["thinnest"]["thickness"] == approx(0.0005, rel=0.1)
    assert 0.0003 * 0.95 <= report["overhang_area"] <= 0.0004 * 1.05


def test_game_purpose_reports_uv_overlap(check_scene):
    # A new UV layer maps every face to the whole unit square.
    script = "add_box('Crate', ((0, 0, 0), (1, 1, 1))).data.uv_layers.new()"
    assert check_scene(script, objects=["Crate"], purpose="game")["objects"]["Crate"]["uv"]["overlap"] > 0.9


def test_game_purpose_reports_uv_range_and_stretch(check_scene):
    script = "bpy.ops.mesh.primitive_plane_add()\nfor uv in bpy.context.object.data.uv_layers[0].data: uv.uv.x *= 4"
    report = check_scene(script, purpose="game")["objects"]["Plane"]
    assert report["uv"] == {"overlap": 0, "outside": 0.75, "stretch": 2}


# ---- Frames ----


def test_frame_range_reports_colliding_frames(check_scene):
    script = """add_box('Wall', ((9.5, -2, 0), (10.5, 2, 2))); cart = add_box('Cart', ((-1, 0, 0.5), (1, 1, 1)))
for frame in range(1, 21):
    cart.location.x = frame
    cart.keyframe_insert('location', frame=frame)
cart.location.x = 1"""
    (pair,) = check_scene(script, frames=["1-20"])["pairs"]
    assert (pair["relation"], pair["frames"]) == ("intersects", ["9-11"])


def test_frame_range_reports_minimum_gap(check_scene):
    script = """add_box('Post', ((0, 1.25, 0), (1, 2, 1))); cart = add_box('Cart', ((0, 0, 0), (1, 1, 1)))
cart.driver_add('location', 0).driver.expression = '3 * (frame - 6)'"""
    (pair,) = check_scene(script, objects=["Post", "Cart"], frames="1-10")["pairs"]
    assert (pair["relation"], pair["gap"], pair["frame"]) == ("apart", 0.25, 6)


@pytest.mark.version_independent
@pytest.mark.parametrize("root_script", ["", "bpy.data.objects['Cart'].parent = root"], ids=["childless", "parent"])
def test_frame_range_compares_only_named_mesh_with_scene(check_scene, root_script):
    script = """add_box('Wall', ((0.9, -2, 0), (2, 2, 2))); add_box('Cart', ((0, 0, 0.5), (1, 1, 1)))
bpy.context.scene.collection.objects.link(root := bpy.data.objects.new('Root', None))
"""
    result = check_scene(script + root_script, objects=["Cart", "Root"], frames="1-2")
    assert [(pair["a"], pair["b"], pair["frames"]) for pair in result["pairs"]] == [("Cart", "Wall", ["1-2"])]
    assert result.get("warnings") == (None if root_script else ["Named, but without faces to compare (1): 'Root'."])


@pytest.mark.version_independent
def test_frame_range_keeps_warnings_and_count_of_earlier_frames(check_scene):
    script = """add_box('Bad', ((0, 0, 0), (1, 1, 1))).data.vertices[0].co.x = math.nan
add_box('Crate', ((2, 0, 0), (3, 1, 1)))
for name in ('Bad', 'Crate'):
    bpy.data.objects[name].driver_add('hide_viewport').driver.expression = 'frame > 1'"""
    result = check_scene(ADD_FLOOR + script, frames="1-3")
    assert (result["checked"], result["warnings"]) == (2, ["Bad has NaN or infinite coordinates."])


# ---- Self-intersections over frames ----

DEFORMATION_HELPERS = """
def animate(owner, path, value, index=-1):
    # Set the property to `value` at frame 3, and to 0 at all other frames.
    owner.driver_add(path, index).driver.expression = f'{value} * (frame == 3)'

def animate_shape_key(obj, first_vertex, offset):
    obj.shape_key_add()
    key = obj.shape_key_add()
    for point in key.data[first_vertex:]:
        point.co += Vector(offset)
    animate(key, 'value', 1)

def add_limb(joint_heights, angle, get_radius=lambda z: 0.1):
    # Add a closed tube from z = 0 to 4, and a rig that bends it by `angle` degrees at each joint.
    heights = [ring / 20 for ring in range(81)]
    points = [Matrix.Rotation(step * math.pi / 8, 3, 'Z') @ Vector((get_radius(z), 0, z)) for z in heights for step in range(16)]
    faces = [(i, i - i % 16 + (i + 1) % 16, i - i % 16 + (i + 1) % 16 + 16, i + 16) for i in range(80 * 16)]
    skin = add_box('Skin')
    skin.data.from_pydata(points, [], faces + [range(15, -1, -1), range(80 * 16, 81 * 16)])
    bpy.ops.object.armature_add()
    rig = skin.modifiers.new('Rig', 'ARMATURE').object = bpy.context.object
    bpy.ops.object.mode_set(mode='EDIT')
    bone = None
    for z in joint_heights:
        parent, bone = bone, rig.data.edit_bones.new(str(z))
        bone.head, bone.tail, bone.parent = (0, 0, z), (0, 0, z + 0.5), parent
    bpy.ops.object.mode_set(mode='OBJECT')
    for start, end in zip(joint_heights, [*joint_heights[1:], 5]):
        indices = [index for index, point in enumerate(points) if start <= point.z < end]
        skin.vertex_groups.new(name=str(start)).add(indices, 1, 'REPLACE')
        rig.pose.bones[str(start)].rotation_mode = 'XYZ'
        animate(rig.pose.bones[str(start)], 'rotation_euler', math.radians(angle), 0)
    return skin

def get_head_radius(z):
    # The profile of a sphere of radius 0.5 around z = 0.5, on a tube of radius 0.1.
    return math.sqrt(max(0.25 - (z - 0.5) ** 2, 0.01))

HEAD = ((0, 0, 0), (1, 1, 1))
HAND = ((2, 0.4, 0.4), (2.2, 0.6, 0.6))
"""
# Three right angles bring the tip of the limb to the center of the head.
ADD_HAND_IN_HEAD = "skin = add_limb([1.5, 2.25, 3.25], 90, get_head_radius)\n"
# Maps a case name to (script that adds Skin, expected depth at frame 3, or 0 if it has no interior).
SELF_INTERSECTION_CASES = {
    "connected skin": (ADD_HAND_IN_HEAD, 0.5),
    "inverted normals": (ADD_HAND_IN_HEAD + "skin.data.flip_normals()", 0.5),
    "split seams": (ADD_HAND_IN_HEAD + "skin.modifiers.new('Split', 'EDGE_SPLIT').split_angle = 0", 0.5),
    "subdivided": (ADD_HAND_IN_HEAD + "skin.modifiers.new('Smooth', 'SUBSURF').levels = 1", 0.5),
    "shell enters": ("animate_shape_key(add_box('Skin', HEAD, HAND), 8, (-1.1, 0, 0))", 0.1),
    "shell wholly inside": ("animate_shape_key(add_box('Skin', HEAD, HAND), 8, (-1.6, 0, 0))", 0.4),
    "scaled object": ("animate_shape_key(skin := add_box('Skin', HEAD, HAND), 8, (-1.1, 0, 0)); skin.scale *= 3", 0.3),
    "neighboring shell": (
        "animate_shape_key(add_box('Skin', HEAD, ((1.02, 0.2, 0.2), (2, 0.8, 0.8))), 8, (-0.12, 0, 0))",
        0.1,
    ),
    "deeper than at rest": (
        "animate_shape_key(add_box('Skin', HEAD, ((0.95, 0.4, 0.4), (2, 0.6, 0.6))), 8, (-0.35, 0, 0))",
        0.4,
    ),
    "displace modifier": (
        """skin = add_box('Skin', HEAD, HAND); skin.vertex_groups.new(name='Hand').add(range(8, 16), 1, 'REPLACE')
modifier = skin.modifiers.new('Move', 'DISPLACE')
modifier.vertex_group, modifier.direction, modifier.mid_level = 'Hand', 'X', 0
animate(modifier, 'strength', -1.1)""",
        0.1,
    ),
    "geometry nodes": (
        """tree = bpy.data.node_groups.new('Move', 'GeometryNodeTree')
for direction in ('INPUT', 'OUTPUT'):
    tree.interface.new_socket('Geometry', in_out=direction, socket_type='NodeSocketGeometry')
source, output, move, island = map(tree.nodes.new,
    ('NodeGroupInput', 'NodeGroupOutput', 'GeometryNodeSetPosition', 'GeometryNodeInputMeshIsland'))
for link in ((source.outputs[0], move.inputs[0]), (island.outputs[0], move.inputs[1]), (move.outputs[0], output.inputs[0])):
    tree.links.new(*link)
animate(move.inputs['Offset'], 'default_value', -1.1, 0)
add_box('Skin', HEAD, HAND).modifiers.new('Move', 'NODES').node_group = tree""",
        0.1,
    ),
    "open surfaces": (
        """add_triangles('Skin', *HORIZONTAL, (-4, 0, 5), (4, 0, 5), (0, 0, 9))
animate_shape_key(bpy.data.objects['Skin'], 3, (0, 0, -6))""",
        0,
    ),
}
SOUND_DEFORMATION_CASES = {
    "folded knee": "add_limb([2], 150, lambda z: 0.15)",
    "thick elbow": "add_limb([2], 120, lambda z: 0.5)",
    "hinged shells": """skin = add_box('Skin', ((-1, 0, 0), (0.02, 0.2, 0.2)), ((-0.02, 0.05, 0.01), (1, 0.15, 0.19)))
animate_shape_key(skin, 8, (0, 0, 0))
for point in skin.data.shape_keys.key_blocks[1].data[8:]:
    point.co = Matrix.Rotation(math.radians(120), 3, 'Y') @ (point.co - Vector((0, 0, 0.1))) + Vector((0, 0, 0.1))""",
    "overlap at rest": "animate_shape_key(add_box('Skin', HEAD, ((0.7, 0.4, 0.4), (2, 0.6, 0.6))), 8, (0, 0.1, 0))",
    "inside at rest": "animate_shape_key(add_box('Skin', HEAD, ((0.4, 0.4, 0.4), (0.6, 0.6, 0.6))), 8, (0.1, 0, 0))",
    "contact": "animate_shape_key(add_box('Skin', HEAD, HAND), 8, (-1, 0, 0))",
}


@pytest.mark.parametrize("case_name", SELF_INTERSECTION_CASES)
def test_self_intersection_frames_and_depth(check_scene, case_name):
    script, depth = SELF_INTERSECTION_CASES[case_name]
    result = check_scene(TRIANGLE_HELPERS + DEFORMATION_HELPERS + script, objects="Skin", frames="2-4")
    (entry,) = result["self_intersections"]
    assert (entry["object"], entry["frames"], entry.get("depth", 0)) == ("Skin", ["3"], approx(depth, rel=0.1))


@pytest.mark.version_independent
def test_joints_and_rest_overlaps_are_not_self_intersections(check_scene):
    for case_name, script in SOUND_DEFORMATION_CASES.items():
        result = check_scene(DEFORMATION_HELPERS + script, objects="Skin", frames="2-4")
        assert result == {"checked": 1, "frames": 3, "summary": {"intersecting": 0, "self_intersections": 0}}, case_name


def test_self_intersection_is_found_through_armature_and_without_names(check_scene, shared_headless_client):
    # The rest pose is not among the frames, and Skin is not a child of the armature.
    script = DEFORMATION_HELPERS + ADD_HAND_IN_HEAD + "bpy.context.scene.frame_start = 3"
    (entry,) = check_scene(script, objects="Armature", frames="3")["self_intersections"]
    assert entry["at"] == approx([0, 0, 0.5], abs=0.1)
    assert shared_headless_client.call_tool("check", frames="3")["self_intersections"] == [entry]
    assert shared_headless_client.get_object_names() == ["Armature", "Skin"]
    assert "warnings" not in shared_headless_client.run_script("bpy.context.scene.frame_start = 1")


@pytest.mark.version_independent
def test_mesh_with_changing_topology_is_named_as_unchecked(check_scene):
    script = "add_box('Skin', HEAD).modifiers.new('Row', 'ARRAY').driver_add('count').driver.expression = 'frame'"
    (warning,) = check_scene(DEFORMATION_HELPERS + script, frames="1-3")["warnings"]
    assert "Skin was not checked for self-intersections" in warning and "Frames: 2-3" in warning


def test_collection_instance_at_current_and_other_frame(client):
    script = """
        kit = bpy.data.collections.new('Kit'); add('One', cube(), kit); add('Two', cube(), kit, location=(0, 5, 0))
        add('A', instance_type='COLLECTION', instance_collection=kit)
        insert_keyframes(add_box('B'), 'location', f9=(1, 5, 0), f1=(6, 5, 0))
    """
    client.run_script(build_scene_script(script))
    result = client.call_tool("check", objects=["A", "B"])
    assert (result["objects"]["A"]["volume"], result["pairs"][0]["gap"]) == (16, 4)
    assert client.call_tool("check", frame=9)["pairs"][0]["relation"] == "intersects"


# ---- Whole scenes ----


def test_valid_scene_gives_short_result(check_scene):
    script = "for index in range(40): add_box('Crate', ((index / 7 - 3, 0, 0), (index / 7 - 2.9, 0.1, 0.1)))"
    assert len(str(check_scene(ADD_FLOOR + script))) < 300


def test_cache_is_invalidated_by_transform_and_mesh_edits(check_scene, shared_headless_client):
    assert get_floating_gaps(check_scene(ADD_FLOOR + "add_box('Crate', ((0, 0, 1), (1, 1, 2)))")) == {"Crate": 1}
    shared_headless_client.run_script("bpy.data.objects['Crate'].location.z = -0.5")
    assert get_floating_gaps(shared_headless_client.call_tool("check")) == {"Crate": 0.5}
    shared_headless_client.run_script("for vertex in bpy.data.meshes['Crate'].vertices: vertex.co.z -= 0.6")
    result = shared_headless_client.call_tool("check")
    assert get_floating_gaps(result) == {}
    assert result["pairs"][0]["depth"] == approx(0.1, rel=0.03)


def test_scene_check_reports_intersections_and_floating_objects(client):
    script = """
        add('Ground', create_plane_mesh(40)); add_box('House', (0, 0, 1)); add_box('Crate', (1, 0, 0.5), (1, 1, 1))
        add_box('Awning', (0, 0, 5), (1, 1, 0.2)); add('Wheel', create_sphere_mesh(0.5), location=(5, 0, 1.86))
        add_box('Beam', (-9, 0, 0.5), (6, 1, 1)); add_box('Plank', (-9, 0, 1.75), (1, 6, 1))
        add_box('Lamp', (9, 9, 2), (1, 1, 1)); add_box('Shade', (9, 9, 3), (1, 1, 1))
    """
    client.run_script(build_scene_script(script))
    result = client.call_tool("check")
    (pair,) = result["pairs"]
    assert (pair["a"], pair["b"], pair["relation"]) == ("Crate", "House", "intersects")
    assert pair["depth"] == approx(0.5, rel=0.03)
    floating = [(entry["object"], entry["gap"], entry["below"]) for entry in result["floating"]]
    assert floating == [("Awning", approx(2.9), "House"), ("Wheel", approx(1.36), "Ground"), ("Plank", 0.25, "Beam")]
    assert result["floating_groups"][0].pop("at")[2] == 0.75
    support = {"gap": 1.5, "below": "Ground", "nearest": "Ground", "distance": 1.5}
    assert result["floating_groups"] == [{"object": "Lamp", **support, "holding": ["Shade"]}]
    assert "floating" not in client.call_tool("check", objects="House")


def test_two_defects_among_2500_objects(shared_headless_client):
    script = """
        box_mesh = cube(1); add('Floor', create_plane_mesh(400))
        for index in range(2500):
            add(f'Box{index}', box_mesh, location=(index % 50 * 1.5, index // 50 * 1.5, 0.5), rotation_euler=(0, 0, index))
        bpy.data.objects['Box70'].location.z = 3; bpy.data.objects['Box2499'].location.x -= 1
    """
    shared_headless_client.run_script(build_scene_script(script))
    result = shared_headless_client.call_tool("check")
    assert [{pair["a"], pair["b"]} for pair in result["pairs"]] == [{"Box2498", "Box2499"}]
    assert result["floating"][0].pop("at")[2] == 1.25
    (entry,) = result["floating"]
    assert (entry["object"], entry["gap"], entry["below"]) == ("Box70", approx(2.5), "Floor")
