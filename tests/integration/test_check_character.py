"""blender_check with `purpose: "character"`: colliding bones, foot sliding and skin weights."""

import pytest
from pytest import approx
from support.scenes import BOX_SCENE_PRELUDE

# A figure of boxes, 1.8 high, with one bone for each box. A bone's local axes are the world's.
FIGURE_PRELUDE = (
    BOX_SCENE_PRELUDE
    + """
BOXES = {
    "hips": ((-0.2, -0.1, 0.8), (0.2, 0.1, 1.4)), "head": ((-0.15, -0.15, 1.5), (0.15, 0.15, 1.8)),
    "hand.L": ((0.8, -0.05, 1.6), (1, 0.05, 1.7)), "hand.R": ((-1, -0.05, 1.6), (-0.8, 0.05, 1.7)),
    "foot.L": ((0.1, -0.15, 0), (0.2, 0.15, 0.1)), "foot.R": ((-0.2, -0.15, 0), (-0.1, 0.15, 0.1)),
}
bpy.ops.object.armature_add(enter_editmode=True)
rig = bpy.context.object
rig.name = "Rig"
rig.data.edit_bones.remove(rig.data.edit_bones[0])
for name, (low, high) in BOXES.items():
    bone = rig.data.edit_bones.new(name)
    bone.head = (Vector(low) + Vector(high)) / 2
    bone.tail = bone.head + Vector((0, 0.1, 0))
    bone.parent = None if name == "hips" else rig.data.edit_bones["hips"]
bpy.ops.object.mode_set(mode="OBJECT")
def add_skin(name, boxes):
    obj = add_box(name, *boxes.values())
    obj.modifiers.new("Skin", "ARMATURE").object = rig
    for index, bone_name in enumerate(boxes):
        obj.vertex_groups.new(name=bone_name).add(range(8 * index, 8 * index + 8), 1, "REPLACE")
    return obj
def animate(target, values, path="location"):
    target = rig.pose.bones[target] if isinstance(target, str) else target
    for frame, value in enumerate(values, 1):
        setattr(target, path, value)
        target.keyframe_insert(path, frame=frame)
def walk(body_speed):
    # A planted foot moves back by 0.05 a frame for 8 frames, relative to the body.
    cycle = [(0, 0.2 - 0.05 * i, 0) for i in range(9)] + [(0, 0.05 * i - 0.2, 0.1) for i in range(1, 8)]
    animate("foot.L", cycle * 2)
    animate("foot.R", (cycle[8:] + cycle[:8]) * 2)
    animate(rig, [(0, body_speed * frame, rig.location.z) for frame in range(32)])
"""
)
ADD_BODY = "body = add_skin('Body', BOXES); body.parent = rig\n"
# In frames 3 and 4, the tip of the hand is 0.05 inside the head.
MOVE_HAND_INTO_HEAD = "animate('hand.L', [(x, 0, 0) for x in (0, 0, -0.7, -0.7, 0)])\n"


def check_figure(client, script, **arguments):
    client.run_script(FIGURE_PRELUDE + script)
    return client.call_tool("check", purpose="character", **arguments)


def list_findings(result):
    return [
        entry for kind in ("pairs", "self_intersections", "foot_slide", "weights") for entry in result.get(kind, ())
    ]


def test_collision_names_bones_for_mesh_rig_or_scene(shared_headless_client):
    client = shared_headless_client
    client.run_script(FIGURE_PRELUDE + ADD_BODY + MOVE_HAND_INTO_HEAD)
    client.call_tool("history", mark="posed")
    for objects in (["Body"], ["Rig"], []):
        (entry,) = list_findings(client.call_tool("check", objects=objects, frames=["1-5"], purpose="character"))
        assert (entry["object"], entry["bones"], entry["frames"]) == ("Body", ["hand.L", "head"], ["3-4"])
        assert entry["depth"] == approx(0.05, abs=0.002)
    assert list_findings(client.call_tool("check", purpose="character")) == []
    assert client.call_tool("check", frame=3, purpose="character")["self_intersections"][0]["bones"] == entry["bones"]
    assert client.call_tool("history", compare="posed")["changes"] == {}

    client.run_script("bpy.data.objects['Rig'].pose.bones['hand.L'].location.x = -0.7")  # an unkeyed pose
    assert client.call_tool("check", purpose="character")["self_intersections"][0]["bones"] == entry["bones"]


@pytest.mark.version_independent
def test_child_bone_collides_with_parent_far_from_their_joint(shared_headless_client):
    script = """
bpy.ops.object.mode_set(mode='EDIT')
rig.data.edit_bones['hand.L'].head, rig.data.edit_bones['hand.L'].tail = (0.3, 0, 1.7), (0.3, 0.1, 1.7)
bpy.ops.object.mode_set(mode='OBJECT')
BOXES['hand.L'] = (0.28, -0.05, 0.9), (0.38, 0.05, 1)
animate('hand.L', [(0, 0, 0), (-0.16, 0, 0)])
"""
    (entry,) = list_findings(check_figure(shared_headless_client, script + ADD_BODY, frames=["1-2"]))
    assert (entry["bones"], entry["frames"], entry["depth"]) == (["hand.L", "hips"], ["2"], approx(0.08, rel=0.02))


@pytest.mark.version_independent
def test_separate_meshes_collide_only_beyond_rest_pose(shared_headless_client):
    script = """
glove = add_skin('Glove', {'hand.L': BOXES.pop('hand.L')})
add_skin('Body', BOXES).modifiers.new('Subdivide', 'SUBSURF').subdivision_type = 'SIMPLE'
add_skin('Belt', {'hips': ((-0.25, -0.15, 0.9), (0.25, 0.15, 1))})
hat = add_box('Hat', ((-0.1, -0.1, 1.75), (0.1, 0.1, 2)))
hat.parent, hat.parent_type, hat.parent_bone = rig, 'BONE', 'head'
bpy.context.view_layer.update()
hat.matrix_world = Matrix()
add_box('Wall', ((-2, -1, 0), (-1.1, 1, 3)))
animate('hand.R', [(0, 0, 0), (-0.15, 0, 0), (0, 0, 0), (0, 0, 0), (0.75, 0, 0.25)])
"""
    client = shared_headless_client
    result = check_figure(client, script + MOVE_HAND_INTO_HEAD, objects=["Rig"], frames=["1-5"])
    assert {(entry["a"], entry["b"]): (entry["bones"], entry["frames"]) for entry in list_findings(result)} == {
        ("Body", "Glove"): (["head", "hand.L"], ["3-4"]),
        ("Body", "Hat"): (["hand.R", "head"], ["5"]),
        ("Body", "Wall"): (["hand.R"], ["2"]),
    }
    assert list_findings(client.call_tool("check", objects=["Belt"], frames=["1-5"], purpose="character")) == []


@pytest.mark.version_independent
def test_foot_slide(shared_headless_client):
    def find_slides(script, frames=("1-32",)):
        result = check_figure(shared_headless_client, ADD_BODY + script, objects=["Rig"], frames=frames)
        assert "warnings" not in result
        return {entry["bone"]: (entry["distance"], entry["frames"]) for entry in result.get("foot_slide", ())}

    assert find_slides("walk(0.05)") == {}
    assert find_slides("walk(0)") == {}
    assert find_slides("walk(0)", frames=["2-6"]) == {}
    pivot = "animate('foot.L', [Euler((0, 0, 0.2 * i)).to_quaternion() for i in range(8)], 'rotation_quaternion')"
    assert find_slides(pivot) == {}
    skating = {"foot.L": (approx(0.24), ["1-9", "17-25"]), "foot.R": (approx(0.24), ["9-17", "25-32"])}
    assert find_slides("walk(0.08)", frames=["17-32", "1-16"]) == skating
    assert find_slides("add_box('Roof', ((-2, -2, 0), (2, 5, 3))); rig.location.z = 3; walk(0.08)") == skating
    drag = "animate('foot.R', [(0, y, 0) for y in (0, 0, 0.1, 0.2, 0.3, 0.3)])"
    assert find_slides(drag) == {"foot.R": (approx(0.3), ["2-5"])}
    glide = "animate(rig, [(0.05 * i, 0, 0) for i in range(5)])"
    assert find_slides(glide) == dict.fromkeys(("foot.L", "foot.R"), (approx(0.2), ["1-5"]))

    result = check_figure(shared_headless_client, ADD_BODY + "rig.location.z = 3; walk(0.08)", frames=["1-9"])
    assert "foot_slide" not in result
    assert "no foot is on the ground" in result["warnings"][0]


def test_weight_faults(shared_headless_client):
    script = """
groups = body.vertex_groups
groups['hand.L'].remove([16, 17])
groups.new(name='Mask').add([16], 1, 'REPLACE')
groups['head'].add([8, 9, 10], 0.5, 'REPLACE')
groups['foot.R'].add([40], 0.7, 'REPLACE')
groups['foot.L'].add([40], 0.3, 'REPLACE')
body.modifiers.new('Smooth', 'SUBSURF')
rig.rotation_euler.z = math.pi / 2
"""
    client = shared_headless_client
    result = check_figure(client, ADD_BODY + script, objects=["Rig"])
    assert result["weights"] == [
        {"object": "Body", "problem": "unweighted", "vertices": 2, "at": approx([0.05, 0.8, 1.6])},
        {"object": "Body", "problem": "cross-side", "vertices": 1, "bones": ["foot.L"], "at": approx([0.15, -0.2, 0])},
        {"object": "Body", "problem": "unnormalized", "vertices": 3, "at": approx([0.15, -0.15, 1.5])},
    ]
    assert client.call_tool("check", frames=["1-2"], purpose="character")["weights"] == result["weights"]


@pytest.mark.version_independent
def test_mirror_modifier_supplies_weights_of_other_side(shared_headless_client):
    script = """
body = add_skin('Body', {name: BOXES[name] for name in ('hand.L', 'foot.L')})
body.modifiers.new('Mirror', 'MIRROR')
body.modifiers.move(1, 0)
body.vertex_groups.new(name='hand.R')
"""
    (entry,) = list_findings(check_figure(shared_headless_client, script))
    assert (entry["problem"], entry["vertices"], entry["bones"]) == ("cross-side", 8, ["foot.L"])


@pytest.mark.version_independent
def test_object_without_rig_is_reported(shared_headless_client):
    result = shared_headless_client.call_tool("check", objects=["Cube"], purpose="character")
    assert "no armature" in result["warnings"][0]


@pytest.mark.version_independent
def test_rig_in_rest_position_is_reported(shared_headless_client):
    script = ADD_BODY + MOVE_HAND_INTO_HEAD + "rig.data.pose_position = 'REST'"
    assert "Rest Position" in check_figure(shared_headless_client, script, frames=["1-5"])["warnings"][0]


@pytest.mark.version_independent
def test_bent_joint_is_no_collision(shared_headless_client):
    # The head sinks 0.1 into the top of its parent, from which it is 0.1 apart at rest.
    script = ADD_BODY + "animate('head', [(0, 0, 0), (0, 0, -0.2)])"
    assert list_findings(check_figure(shared_headless_client, script, frames=["1-2"])) == []
    assert shared_headless_client.call_tool("check", frames=["1-2"])["self_intersections"][0]["frames"] == ["2"]
