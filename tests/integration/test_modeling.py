"""The predefined modeling functions. Expected volumes and positions come from geometry."""

import math

import pytest
from support.scenes import CLEAR_SCENE

L_OUTLINE = [(0, 0, 0), (3, 0, 0), (3, 1, 0), (1, 1, 0), (1, 2, 0), (0, 2, 0)]  # its area is 4
# A mirrored and rotated parent within a scaled one, which shears its world matrix.
ADD_SHEARED_PARENT = """
outer, inner = (bpy.data.objects.new(name, None) for name in ('Outer', 'Inner'))
for empty in (outer, inner): bpy.context.scene.collection.objects.link(empty)
outer.scale = 1, 3, -0.5
inner.parent, inner.rotation_euler, inner.location = outer, (0.3, 0.5, 0.7), (4, 5, 6)
"""
PLATE = "plate = create_box('Part', (0.1, 0.2, 0.3), (2.1, 2.2, 0.7){})\n"  # its volume is 1.6
CUTTER = "cutter = create_box('Cutter', (0.6, 0.7, 0.3), (1.6, 1.7, 0.7))\n"  # flush with both faces of the plate


def compute_polygon_area(radius, segments):
    return segments / 2 * radius**2 * math.sin(math.tau / segments)


def assert_solid(client, code, expected_volume):
    """Assert that `code` creates the object Part, with `expected_volume`, no defects and no warnings."""
    assert "warnings" not in client.run_script(CLEAR_SCENE + code), code
    report = client.call_tool("check", objects=["Part"])["objects"]["Part"]
    assert report["volume"] == pytest.approx(expected_volume, rel=2e-4), code
    assert "problems" not in report, code


def test_solids_are_closed_with_the_expected_volume(headless_client):
    disk = compute_polygon_area(1, 48)
    tube_area = compute_polygon_area(0.1, 16)
    bent_path = [(0, 0, 0), (0, 0, 1), (0, 0, 1), (1, 0, 1), (1, 2, 1), (4, 2, 5)]
    skew_loop = [(0, 0, 0), (2, 0, 0), (2, 2, 0), (2, 2, 2), (0, 2, 2), (0, 0, 2), (0, 0, 0)]
    for code, expected_volume in {
        "create_box('Part', (1, 0, 3), (0, 2, 0))": 6,
        # A chamfer removes a prism from each edge, and all but a sixth of a cube from each corner.
        "create_box('Part', (0, 0, 0), (2, 2, 2), bevel=0.5)": 8 - 12 * 0.125 - 8 * 0.125 * 5 / 6,
        "create_cylinder('Part', (1, 1, 1), (1, -2, 5), 0.5)": 5 * compute_polygon_area(0.5, 32),
        "create_cylinder('Part', (0, 0, 3), (0, 0, 0), 1, end_radius=0, segments=48)": disk,
        "create_cylinder('Part', (0, 0, 0), (3, 0, 0), 0, 1, 48)": disk,
        f"create_prism('Part', {L_OUTLINE}, (1, 1, 3))": 12,
        f"create_prism('Part', {L_OUTLINE[::-1] + L_OUTLINE[-1:]}, (0, 0, 3))": 12,
        f"create_prism('Part', {[(x, 0, y) for x, y, _ in L_OUTLINE]}, (0, -2, 0))": 8,
        "create_prism('Part', [(0, 0), (1, 0), (2, 0), (2, 2)], (0, 0, 1))": 2,
        "create_revolution('Part', [(0, 3), (1, 0), (0, 0), (0, 1)], (5, 5, 5), (1, 1, 0))": disk,
        "create_revolution('Part', [(1, 0), (2, 0), (2, 1), (1, 1)])": 3 * disk,
        "create_revolution('Part', [(0, 0), (2, 0), (2, 3), (1, 3), (1, 1), (math.sin(math.pi), 1)])": 10 * disk,
        f"create_tube('Part', {bent_path}, 0.1)": 9 * tube_area,
        f"create_tube('Part', {skew_loop}, 0.1)": 12 * tube_area,
        "create_tube('Part', [(0, 0), (3, 0), (3, 4), (0, 0)], 0.1)": 12 * tube_area,
    }.items():
        assert_solid(headless_client, code, expected_volume)


def test_points_are_in_world_space_under_any_parent_and_unit(client):
    code = "create_box('Part', (0, 0, 0), (10, 20, 30), parent=inner, material='Material')"
    assert_solid(client, f"bpy.context.scene.unit_settings.scale_length = 0.001{ADD_SHEARED_PARENT}{code}", 6000)
    assert client.get_bounds("Part") == pytest.approx([0, 0, 0, 10, 20, 30], abs=1e-4)
    part = "bpy.data.objects['Part']"
    assert client.eval_script(f"{part}.parent.name, {part}.active_material.name") == ["Inner", "Material"]


def test_boolean_has_the_expected_volume(headless_client):
    plate = PLATE.format("")
    flip_one_face = "cutter.data.polygons[0].flip()\n"
    for code, expected_volume in {
        plate + CUTTER: 1.2,
        plate + CUTTER + "cutter.data.flip_normals()\n": 1.2,
        plate + CUTTER + "plate.data.flip_normals()\n": 1.2,
        plate + CUTTER + flip_one_face: 1.2,
        plate + CUTTER + "cutter.scale.x = -0.5\n": 1.4,
        plate + CUTTER + "cutter.hide_viewport = True; cutter.modifiers.new('Array', 'ARRAY').count = 2\n": 1.0,
        ADD_SHEARED_PARENT + PLATE.format(", parent=inner") + CUTTER: 1.2,
        plate + CUTTER + "cutter.hide_viewport = True; cutter.constraints.new('LIMIT_SCALE')\n": 1.2,
        plate + CUTTER + "cutter = [cutter, create_box('Notch', (0, 0, 0), (0.35, 0.45, 1))]\n": 1.175,
    }.items():
        assert_solid(headless_client, code + "apply_boolean(plate, cutter)", expected_volume)
        assert "Cutter" not in headless_client.get_object_names()
    post = plate + "post = create_box('Post', (1, 1, 0), (2, 2, 1), material='Red')\n"
    headless_client.run_script("create_material('Red', (1, 0, 0))")
    assert_solid(headless_client, post + "apply_boolean('Part', 'Post', 'INTERSECT')", 0.4)
    assert_solid(headless_client, post + "apply_boolean(plate, post, 'UNION')", 2.2)
    top_material = "obj = bpy.data.objects['Part']; top = max(obj.data.polygons, key=lambda face: face.center.z)\n"
    assert headless_client.eval_script(top_material + "obj.data.materials[top.material_index].name") == "Red"
    assert not [name for name in headless_client.eval_script("bpy.data.meshes.keys()") if "Post" in name]


def test_boolean_is_exact_for_oblique_flush_faces_and_far_from_the_origin(headless_client):
    bore = """
start, end = (5, 0, 0), (6, 2, 3)
part = apply_boolean(create_cylinder('Part', start, end, 0.5), create_cylinder('Bore', start, end, 0.25, segments=20))
len(part.data.polygons), len(part.data.vertices) - len(part.data.edges) + len(part.data.polygons)"""
    # Each annular end takes two faces, and the Euler characteristic of a ring is 0.
    assert headless_client.eval_script(CLEAR_SCENE + bore) == [32 + 20 + 2 * 2, 0]
    touching = "apply_boolean('Part', create_cylinder('Touching', (6, 2, 3), (7, 4, 6), 0.4))"
    assert "changes nothing" in headless_client.expect_script_error(touching)
    pocket = """
part = create_box('Part', (200, 0, 0), (200.01, 0.01, 0.002))
apply_boolean(part, create_box('Pocket', (200.002, 0.002, 0.0002), (200.008, 0.008, 0.003)))
sorted({round((vertex.co.z + 0.001) * 1e6) for vertex in part.data.vertices})"""
    assert headless_client.eval_script(CLEAR_SCENE + pocket) == [0, 200, 2000]


def test_boolean_preserves_custom_normals_and_open_shells(headless_client):
    code = """
bpy.ops.mesh.primitive_monkey_add()
mesh = bpy.context.object.data
mesh.shade_smooth()
mesh.normals_split_custom_set_from_vertices([(vertex.normal * 3 + Vector((1, 0, 0))).normalized() for vertex in mesh.vertices])
def read_normals():  # of the face and the eyes, which the cutter does not reach
    corners = [(mesh.vertices[loop.vertex_index].co, loop.normal) for loop in mesh.loops]
    return {position[:]: normal.copy() for position, normal in corners if position.y < -0.3}
before = read_normals()
apply_boolean(bpy.context.object, create_cylinder('Cutter', (0, 0.3, -2), (0, 0.3, 2), 0.1))
after = read_normals()
after.keys() == before.keys() and max((after[key] - before[key]).length for key in before), mesh.attributes.keys()"""
    deviation, attribute_names = headless_client.eval_script(CLEAR_SCENE + code)
    assert deviation is not False and deviation < 0.02
    assert [name for name in attribute_names if "normal" in name] == ["custom_normal"]


def test_boolean_preserves_shared_meshes_and_modifiers(headless_client):
    code = """
twin = plate.copy(); twin.name = 'Twin'; twin.location.z = 5; bpy.context.collection.objects.link(twin)
array = plate.modifiers.new('Array', 'ARRAY'); array.relative_offset_displace.x = 2
apply_boolean(plate, cutter)"""
    assert_solid(headless_client, PLATE.format("") + CUTTER + code, 2.4)
    assert headless_client.call_tool("check", objects=["Twin"])["objects"]["Twin"]["volume"] == pytest.approx(1.6)


def test_invalid_arguments_raise_and_leave_nothing_behind(headless_client):
    headless_client.run_script("create_box('Far', (5, 5, 5), (6, 6, 6)); create_box('Large', (-3,) * 3, (3,) * 3)")
    count_data = "[len(data) for data in (bpy.data.objects, bpy.data.meshes, bpy.data.materials)]"
    counts = headless_client.eval_script(count_data)
    for code, expected in {
        "create_box('A', (0, 0, 0), (1, 0, 1))": "must differ on every axis",
        "create_box('A', (0, 0, 0), (1, 1, 1), bevel=0.5)": "`bevel`",
        "create_box('A', (0, 0, 0), (1, 1, math.nan))": "`max_corner`",
        "create_box('A', (0, 0, 0), (1, 1, 1), material='Missing')": "`material`",
        "create_cylinder('A', (1, 1, 1), (1, 1, 1), 1)": "length greater than 0",
        "create_cylinder('A', (0, 0, 0), (1, 1, 1), -1)": "`radius`",
        "create_prism('A', [(0, 0), (1, 1), (1, 0), (0, 1)], (0, 0, 1))": "crossing",
        "create_prism('A', [(0, 0), (1, 1), (2, 2)], (0, 0, 1))": "enclose an area",
        "create_prism('A', [(0, 0), (1, 0), (1, 1, 1), (0, 1)], (0, 0, 1))": "planar",
        "create_prism('A', [(0, 0), (1, 0), (1, 1)], (0, 1, 0))": "`offset`",
        "create_revolution('A', [(-1, 0), (1, 0), (0, 1)])": "radius of at least 0",
        "create_tube('A', [(0, 0), (1, 0), (0, 0.1)], 0.2)": "too sharply",
        "create_tube('A', [(0, 0), (1, 0), (0, 0)], 0.2)": "too sharply",
        "create_material('A', (255, 0, 0))": "from 0 to 1",
        "create_material('A', (1, 0, 0), transmission=1)": "Transmission Weight",
        "apply_boolean('Cube', 'Far')": "changes nothing",
        "apply_boolean('Cube', 'Large')": "is empty",
        "apply_boolean('Cube', 'Light')": "`operand`",
        "move_to_contact('Far', 'Cube')": "never reaches",
        "frame_camera(['Light'])": "visible geometry",
        "frame_camera(bpy.context.collection, 'side')": "`view` must be iso",
        "create_prism('A', [(0, 0), (1, 0), (1, 1)], 2)": "`offset` must have three",
    }.items():
        script = f"try: {code}\nexcept ValueError as error: result = str(error), {count_data}"
        message, counts_after = headless_client.eval_script(script)
        assert expected in message and counts_after == counts, code


def test_move_to_contact_stops_at_the_surface(headless_client):
    shelf = f"shelf = create_prism('Shelf', {[(x, 0, z) for x, z, _ in L_OUTLINE]}, (0, 2, 0))\n"
    for corner, arguments, expected in [
        ((1.5, 0, 5), "", (1.5, 0, 1)),
        ((1, 0.5, 1.3), "", (1, 0.5, 1)),  # sliding along the wall
        ((1.5, 0, 1), "", (1.5, 0, 1)),  # already in contact
        ((1.5, 0.5, 0.8), "", (1.5, 0.5, 1)),  # intersecting
        ((1.5, 0.5, 0.2), ", gap=0.25", (1.5, 0.5, 1.25)),  # inside
        ((2, 0.5, 1), ", direction=(-3, 0, 0)", (1, 0.5, 1)),  # sliding along the floor
    ]:
        book = f"book = create_box('Book', {corner}, Vector({corner}) + Vector((0.5,) * 3), parent=inner)\n"
        code = CLEAR_SCENE + ADD_SHEARED_PARENT + shelf + book + f"move_to_contact(book, shelf{arguments})"
        assert headless_client.run_script(code)["bounds"]["Book"]["min"] == pytest.approx(expected, abs=1e-5), corner
    # Two crossed ridges meet edge to edge, where no vertex of either is above the other.
    ridges = """
lower = create_prism('Lower', [(-1, -5, 0), (1, -5, 0), (0, -5, 1)], (0, 10, 0))
upper = create_prism('Upper', [(-5, -1, 4), (-5, 1, 4), (-5, 0, 3)], (10, 0, 0))
move_to_contact(upper, [lower])"""
    assert headless_client.run_script(CLEAR_SCENE + ridges)["bounds"]["Upper"]["min"][2] == pytest.approx(1, abs=1e-4)


def test_frame_camera_leaves_the_margin(headless_client):
    measure = """
from bpy_extras.object_utils import world_to_camera_view
box = create_box('Sign', (400, 0, 0), (460, 10, 5))
camera = frame_camera(box, '30,20', margin=0.1)
points = [world_to_camera_view(bpy.context.scene, camera, box.matrix_world @ vertex.co) for vertex in box.data.vertices]
assert all(camera.data.clip_start < point.z < camera.data.clip_end for point in points)
[min(point.x for point in points), max(point.x for point in points)], [point.y for point in points]"""
    camera = "bpy.context.scene.camera"
    for setup in (
        f"{camera}.data.shift_x = 0.2",
        f"{camera}.data.type = 'ORTHO'; {camera}.data.shift_y = 0.1",
        CLEAR_SCENE + "bpy.context.scene.render.resolution_y = 4000",
    ):
        x_range, y_values = headless_client.eval_script(setup + measure)
        assert x_range == pytest.approx([0.1, 0.9], abs=1e-3), setup
        assert 0.1 < min(y_values) and max(y_values) < 0.9, setup
    tracking = f"{camera}.constraints.new('TRACK_TO').target = bpy.data.objects['Sign']; frame_camera('Sign')"
    assert "constraint" in headless_client.expect_script_error(f"{camera}.data.shift_x = 0.4; {tracking}")


def test_material_sets_the_shader_and_the_viewport_color(headless_client):
    code = """
material = create_material('Lamp', '#ff8000', roughness=0.25, emission_color=(0, 0, 1), IOR=2)
inputs = material.node_tree.nodes['Principled BSDF'].inputs
values = [inputs[name].default_value for name in ('Roughness', 'Emission Strength', 'IOR')]
[*inputs['Base Color'].default_value, *material.diffuse_color, *values]"""
    orange = [1, ((128 / 255 + 0.055) / 1.055) ** 2.4, 0, 1]
    assert headless_client.eval_script(code) == pytest.approx([*orange, *orange, 0.25, 1, 2], abs=1e-3)


def test_script_definition_takes_precedence_and_api_gives_signatures(headless_client):
    assert "'Cube.001'" in headless_client.get_script_warnings("create_box('Cube', (2, 2, 2), (3, 3, 3))")
    assert headless_client.eval_script("def create_box(): return 'own'\ncreate_box()") == "own"
    assert headless_client.eval_script("create_box()") == "own"
    description = headless_client.call_tool("api", query="create_tube")
    assert description["function"] == "create_tube(name, points, radius, segments=16, material=None, parent=None)"
    assert "move_to_contact" in headless_client.call_tool("api", query="contact with a support surface")["hits"]
