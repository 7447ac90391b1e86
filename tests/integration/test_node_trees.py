"""add_node, blender_state's `node_tree`, and blender_exec's warnings about node trees."""

import pytest
from support.node_trees import DEFINE_TREE_READERS, read_tree_source

# Posts of 0.1 x 0.1 x Height, Spacing apart.
FENCE = """
fence = bpy.data.objects["Cube"]
inputs = add_node(fence, "Group Input", {"Count": 5, "Spacing": 0.5, "Height": {"default_value": 1.2, "min_value": 0.1}}).outputs
line = add_node(fence, "Mesh Line", {"Count": inputs["Count"], "Offset": add_node(fence, "Combine XYZ", [inputs["Spacing"]])})
post = add_node(fence, "Cube", {"Size": add_node(fence, "Combine XYZ", [0.1, 0.1, inputs["Height"]])})
posts = add_node(fence, "Instance on Points", {"Points": line, "Instance": post})
add_node(fence, "Group Output", add_node(fence, "Realize Instances", posts))
"""
GET_TREE = "tree = bpy.data.node_groups['Cube']\n"
REPEAT_ZONE = """
cube = bpy.data.objects["Cube"]
zone = add_node(cube, "Repeat Input", {"Iterations": 3, "Mesh": add_node(cube, "Cube"), "Step": 1},
                repeat_items=[("GEOMETRY", "Mesh"), ("FLOAT", "Step")])
offset = add_node(cube, "Combine XYZ", [zone.outputs["Step"]])
moved = add_node(cube, "Set Position", {"Geometry": zone, "Offset": offset})
doubled = add_node(cube, "Math", [zone.outputs["Step"], 2], operation="MULTIPLY")
add_node(cube, "Group Output", add_node(cube, "Repeat Output", [moved, doubled]))
"""
MIXED_TREE = """
cube = bpy.data.objects["Cube"]
inner = bpy.data.node_groups.new("Inner", "GeometryNodeTree")
add_node(inner, "Group Output", {"Half": add_node(inner, "Math", [add_node(inner, "Group Input", {"X": 4.0}), 0.5], operation="MULTIPLY")})
source = add_node(cube, "Group Input")
tree = source.id_data
ramp = add_node(tree, "Color Ramp", [add_node(tree, "Noise Texture")], color_ramp={"elements": [(0.2, (1, 0, 0)), (0.5, (0, 1, 0, 0.5)), (0.7, (0, 0, 1))], "interpolation": "EASE"})
curve = add_node(tree, "Float Curve", {"Value": ramp}, mapping=[[(0, 0.1), (0.3, 0.9, "VECTOR"), (0.6, 0.2), (1, 1)]])
capture = add_node(tree, "Capture Attribute", {"Geometry": source, "Weight": curve}, capture_items=[("FLOAT", "Weight"), ("VECTOR", "Unused")])
choice = add_node(tree, "Index Switch", [2, 0.0, 1.0, add_node(tree, inner, {"X": capture})], data_type="FLOAT", index_switch_items=3)
moved = add_node(tree, "Set Position", {"Geometry": capture, "Offset": choice}, name="Mover")
muted = add_node(tree, "Subdivide Mesh", moved, mute=True)
reroute = tree.nodes.new("NodeReroute")
tree.links.new(muted.outputs[0], reroute.inputs[0])
painted = add_node(tree, "Set Material", {"Geometry": reroute.outputs[0], "Material": bpy.data.materials["Material"]})
each = add_node(tree, "For Each Geometry Element Input", [painted], domain="FACE")
generated = add_node(tree, "For Each Geometry Element Output", [each.outputs["Element"]])
simulation = add_node(tree, "Simulation Input", [generated.outputs[2]])
step = add_node(tree, "Set Position", {"Geometry": simulation, "Offset": add_node(tree, "Value", default_value=0.25)})
joined = add_node(tree, "Join Geometry", [add_node(tree, "Simulation Output", {"Geometry": step}), add_node(tree, "Cone"), add_node(tree, "Grid")])
menu = add_node(tree, "Menu Switch", {"Full": joined}, enum_items={"Full": 4, "A": 1})
add_node(tree, menu, [add_node(tree, source, {"Menu": {"socket_type": "NodeSocketMenu"}}).outputs["Menu"]])
add_node(tree, source, {"Menu": "Full"})
add_node(tree, "Group Output", menu)
cube.modifiers.clear()
cube.modifiers.new("Nodes", "NODES").node_group = tree
"""
MATERIAL = """
material = bpy.data.materials["Material"]
noise = add_node(material, "Noise Texture", {"Scale": 7})
mix = add_node(material, "Mix", {"Factor": noise, "A": (1, 0, 0), "B": (0, 0, 1)}, data_type="RGBA")
curves = add_node(material, "RGB Curves", {"Color": mix}, mapping=[[(0, 0.2), (1, 1)]])
add_node(material, material.node_tree.nodes["Principled BSDF"], {"Base Color": curves, "Roughness": 0.25})
"""


@pytest.fixture
def client(shared_headless_client):
    return shared_headless_client


def assert_round_trip(client, data_type, name):
    """Rebuild a tree from its source, and return the source."""
    owner = f"bpy.data.{data_type}[{name!r}]"
    client.run_script(f"{DEFINE_TREE_READERS}\noriginal = read_tree({owner})")
    source = read_tree_source(client, name)
    client.run_script(f"getattr({owner}, 'node_tree', {owner}).nodes.clear()")
    client.call_tool("exec", code=source)
    assert client.eval_script(f"list_differences(original, read_tree({owner}))") == []
    return source


def test_fence_follows_its_exposed_inputs(client):
    assert not client.get_script_warnings(FENCE)
    assert client.get_bounds("Cube") == pytest.approx([-0.05, -0.05, -0.6, 2.05, 0.05, 0.6])
    client.run_script(GET_TREE + "add_node(tree, tree.nodes['Group Input'], {'Count': 9})")
    assert client.get_bounds("Cube")[3] == pytest.approx(4.05)
    fields = client.call_tool("state", node_tree="Cube")
    assert fields["geometry"]["Instance on Points"] == {"instances": 9}
    assert fields["geometry"]["Realize Instances"] == {"vertices": 72, "faces": 54}
    assert fields["node_warnings"] == []


def test_repeat_zone_is_paired_and_rebuilt(client):
    assert not client.get_script_warnings(REPEAT_ZONE)
    assert client.get_bounds("Cube")[0] == pytest.approx(1 + 2 + 4 - 0.5)
    fields = client.call_tool("state", node_tree="Cube")
    assert fields["geometry"]["Repeat Output"]["vertices"] == 8
    assert "Set Position" in fields["not_measured"]
    assert_round_trip(client, "node_groups", "Cube")


def test_multi_input_order_and_constant_for_an_implicit_field(client):
    script = """
        cube = bpy.data.objects["Cube"]
        point = add_node(cube, "Set Position", {"Geometry": add_node(cube, "Mesh Line", {"Count": 1}), "Position": (7, 8, 9)})
        add_node(cube, "Group Output", add_node(cube, "Join Geometry", [point, add_node(cube, "Grid")]))
        cube.evaluated_get(bpy.context.evaluated_depsgraph_get()).data.vertices[0].co[:]
    """
    assert client.eval_script(script) == [7, 8, 9]


def test_inputs_take_keywords_names_and_hex_colors(client):
    script = """
        grid = add_node("Cube", "Grid", size_x=2)
        points = add_node("Cube", "Distribute Points on Faces", grid)
        instances = add_node("Cube", "Instance on Points", {"points": points, "Rotation": points})
        painted = add_node("Cube", "Set Material", [instances, None, "Material"])
        joined = add_node("Cube", "Join Geometry", [painted])
        add_node("Cube", joined, grid)
        ramp = add_node("Material", "Color Ramp", color_ramp=[(0, "#ff0000"), (1, 0.5)])
        shader = add_node("Material", ramp.id_data.nodes["Principled BSDF"], base_color="#00ff00", alpha=ramp)
        [
            grid.inputs["Size X"].default_value,
            painted.inputs["Material"].default_value.name,
            len(joined.inputs[0].links),
            [target.links[0].from_socket.name for target in (instances.inputs["Rotation"], shader.inputs["Alpha"])],
            [[round(value, 2) for value in color] for color in (ramp.color_ramp.elements[0].color, shader.inputs[0].default_value)],
        ]
    """
    assert client.eval_script(script) == [2, "Material", 2, ["Rotation", "Color"], [[1, 0, 0, 1], [0, 1, 0, 1]]]


def test_errors_list_the_valid_choices(client):
    cases = {
        "'Grid', {'Width': 2}": "0: 'Size X' (VALUE)",
        "'Math', {2: 1.0}": "operation",
        "'Math', [1, 2, 3]": "1: 'Value' (VALUE).",
        "'Math', mode='ADD'": "'operation', 'use_clamp'",
        "'Set Positon'": "'Set Position'",
        "'Set Position', [add_node(cube, 'Index')]": "Its outputs: 'Index' (INT)",
        "'Grid', {'Vertices X': 'many'}": "INT input 'Vertices X' of 'Grid' cannot be 'many'",
        "'Math', [add_node(bpy.data.materials['Material'], 'Value')]": "in the same tree",
        "add_node(cube, 'Math.005').name": "tree.nodes['Math.005']",
    }
    for arguments, expected in cases.items():
        assert expected in client.expect_script_error(f"cube = bpy.data.objects['Cube']\nadd_node(cube, {arguments})")


def test_layout_retains_placed_nodes_and_avoids_overlap(client):
    read_locations = "{node.name: node.location[:] for node in bpy.data.materials['Material'].node_tree.nodes}"
    before = client.eval_script(read_locations)
    client.run_script(MATERIAL + "add_node(material, 'Value').location = 11, 2000")
    after = client.eval_script(read_locations)
    assert {name: after[name] for name in before} == before
    assert after["Value"] == [11, 2000]
    x_values = [after[name][0] for name in ("Noise Texture", "Mix", "RGB Curves", "Principled BSDF")]
    assert all(right - left >= 240 for left, right in zip(x_values, x_values[1:]))
    client.run_script(FENCE)
    locations = client.eval_script(GET_TREE + "[node.location[:] for node in tree.nodes]")
    pairs = [(a, b) for index, a in enumerate(locations) for b in locations[:index]]
    assert all(abs(a[0] - b[0]) >= 200 or abs(a[1] - b[1]) >= 120 for a, b in pairs)
    assert client.eval_script(
        GET_TREE + "all(link.from_node.location.x < link.to_node.location.x for link in tree.links)"
    )


def test_source_rebuilds_ramps_curves_zones_items_and_references(client):
    assert not client.get_script_warnings(MIXED_TREE)
    source = assert_round_trip(client, "node_groups", "Cube")
    assert client.eval_script("len(original['evaluated'])") > 0
    assert "Reroute" not in source and "Not rebuilt" not in source
    assert read_tree_source(client, "Cube") == source


def test_source_rebuilds_a_material_and_a_world(client):
    assert not client.get_script_warnings(MATERIAL)
    source = assert_round_trip(client, "materials", "Material")
    assert "add_node(tree, 'Noise Texture', {'Scale': 7})" in source
    assert_round_trip(client, "worlds", "World")


def test_names_and_labels_stay_text_and_omissions_are_named(client):
    text = "a'\"\\\nbpy.data.objects.remove(bpy.data.objects['Light'])\r#"
    script = f"""
grid = tree.nodes["Mesh Line"]
grid.parent = tree.nodes.new("NodeFrame")
grid.name = grid.label = grid.parent.label = tree.interface.items_tree["Count"].name = {text!r}
grid.inputs["Start Location"].driver_add("default_value", 0)
tree.nodes["Cube"].inputs["Size"].links[0].is_muted = True
"""
    client.run_script(FENCE + GET_TREE + script)
    source = assert_round_trip(client, "node_groups", "Cube")
    assert "Light" in client.get_object_names()
    assert "# Not rebuilt: the muted link to 'Size' of 'Cube'" in source
    assert "# Not rebuilt: the animation or driver" in source


@pytest.mark.version_independent
def test_long_source_is_paginated(client):
    client.run_script(
        "for index in range(40):\n    add_node(bpy.data.objects['Cube'], 'String', string=f'{index}\"' * 300)"
    )
    first_page = client.call_tool("state", node_tree="Cube")
    assert first_page["next_offset"] == len(first_page["source"]) and "source" in first_page["cut"]
    assert len(assert_round_trip(client, "node_groups", "Cube")) > 24_000
    assert "`offset`" in client.expect_tool_error("state", node_tree="Cube", offset=10**6)
    assert "'Cube'" in client.expect_tool_error("state", node_tree="Cub")


def test_nested_group_is_measured_on_the_named_object_without_a_trace(client):
    script = """
        inner = bpy.data.node_groups.new("Inner", "GeometryNodeTree")
        source = add_node(inner, "Group Input", {"Level": 1, "Mesh": None}).outputs
        add_node(inner, "Group Output", add_node(inner, "Subdivide Mesh", [source["Mesh"], source["Level"]]))
        cube = bpy.data.objects["Cube"]
        add_node(cube, "Group Output", add_node(cube, inner, {"Mesh": add_node(cube, "Group Input"), "Level": 2}))
        bpy.context.scene.collection.objects.link(cube.copy())
    """
    client.run_script(script)
    list_datablocks = "[[item.name, item.users] for name in ('node_groups', 'objects', 'meshes', 'scenes') for item in getattr(bpy.data, name)]"
    before = client.eval_script(list_datablocks)
    assert "'Cube.001'" in client.call_tool("state", node_tree="Inner")["not_measured"]
    geometry = client.call_tool("state", node_tree="Inner", objects=["Cube"])["geometry"]
    assert geometry == {"Group Input": {"vertices": 8, "faces": 6}, "Subdivide Mesh": {"vertices": 98, "faces": 96}}
    response = client.run_script(list_datablocks)
    assert response == {"result": before}


def test_nested_group_is_measured_in_a_use_with_geometry_and_named_where_it_goes_empty(client):
    script = """
        leaf, branch = (bpy.data.node_groups.new(name, "GeometryNodeTree") for name in ("Leaf", "Branch"))
        add_node(leaf, "Group Output", add_node(leaf, "Delete Geometry", add_node(leaf, "Group Input", {"Mesh": None})))
        source = add_node(branch, "Group Input", {"Mesh": None})
        add_node(branch, "Group Output", add_node(branch, "Join Geometry", [source, add_node(branch, leaf, source)]))
        uses = [add_node("Cube", branch), add_node("Cube", branch, add_node("Cube", "Grid"))]
        add_node("Cube", "Group Output", add_node("Cube", "Join Geometry", uses))
    """
    client.run_script(script)
    fields = client.call_tool("state", node_tree="Branch")
    assert fields["geometry"]["Join Geometry"] == {"vertices": 9, "faces": 4}
    (warning,) = client.call_tool("state", node_tree="Cube")["node_warnings"]
    assert "'Leaf'" in warning and "goes empty at 'Delete Geometry'" in warning
    assert fields["node_warnings"] == [warning]


def test_unused_tree_is_linted_and_a_shared_one_once(client):
    client.run_script(FENCE + "for _ in range(5): bpy.context.collection.objects.link(fence.copy())")
    assert len(client.run_script(GET_TREE + "add_node(tree, tree.nodes['Mesh Line'], count=0)")["warnings"]) == 1
    client.run_script("bpy.data.batch_remove(bpy.data.objects)")
    edit = "tree.links.new(tree.nodes['Combine XYZ'].outputs[0], tree.nodes['Group Output'].inputs[0])"
    assert "VECTOR does not convert to GEOMETRY" in client.get_script_warnings(GET_TREE + edit)


def test_node_group_faults_give_warnings(client):
    client.run_script(FENCE)
    attribute = "add_node(tree, 'Named Attribute', ['wieght'])"
    cases = {
        "add_node(tree, tree.nodes['Mesh Line'], {'Count': 0})": "goes empty at 'Mesh Line'",
        "add_node(tree, tree.nodes['Instance on Points'], {'Instance': []})": "input 'Instance' is not linked",
        "tree.nodes.remove(tree.nodes['Realize Instances'])": "no geometry is linked to 'Group Output'",
        "add_node(tree, tree.nodes['Cube'], {'Vertices X': add_node(tree, 'Index')})": "to 'Vertices X' of 'Cube' is invalid",
        f"add_node(tree, tree.nodes['Instance on Points'], {{'Rotation': {attribute}}})": "reads the attribute 'wieght'",
        "add_node(tree, 'Warning', [True, 'Too tall'], warning_type='WARNING')": "on 'Cube': Too tall",
    }
    for edit, expected in cases.items():
        assert expected in client.get_script_warnings(GET_TREE + edit)
        assert expected.removeprefix("on 'Cube': ") in str(client.call_tool("state", node_tree="Cube")["node_warnings"])
        assert not client.get_script_warnings("bpy.data.objects['Cube'].location.x += 1")
        client.call_tool("undo")
        client.call_tool("undo")


def test_sound_node_groups_give_no_warnings(client):
    script = """
        cube = bpy.data.objects["Cube"]
        cube.vertex_groups.new(name="weight").add([0], 1, "REPLACE")
        geometry = add_node(cube, "Store Named Attribute", {"Geometry": add_node(cube, "Group Input"), "Name": add_node(cube, "String", string="computed")})
        for name in ("weight", "computed", "UVMap", "radius"):
            geometry = add_node(cube, "Set Position", {"Geometry": geometry, "Offset": add_node(cube, "Named Attribute", [name])})
        optional = add_node(cube, "Named Attribute", ["optional"]).outputs["Exists"]
        add_node(cube, "Group Output", add_node(cube, "Delete Geometry", [geometry, optional]))
    """
    assert not client.get_script_warnings(script)
    grows_later = "add_node(tree, 'Mesh Line', {'Count': add_node(tree, 'Scene Time').outputs['Seconds']})"
    assert not client.get_script_warnings(f"{GET_TREE}add_node(tree, 'Group Output', {grows_later})")


def test_material_faults_give_warnings(client):
    get_tree = "tree = bpy.data.materials['Material'].node_tree\nshader = tree.nodes['Principled BSDF']\n"
    cases = {
        "tree.links.clear()": "Nothing is linked to 'Surface' of 'Material Output'",
        "tree.nodes.remove(tree.nodes['Material Output'])": "no output node",
        "add_node(tree, shader, {'Roughness': add_node(tree, 'Emission').outputs[0]})": "SHADER does not convert to VALUE",
        "add_node(tree, shader, {'Base Color': add_node(tree, 'Attribute', attribute_name='Tint')})": "attribute 'Tint'",
        "add_node(tree, 'Glass BSDF')": "'Glass BSDF' of 'Material' is not connected",
    }
    for edit, expected in cases.items():
        assert expected in client.get_script_warnings(get_tree + edit)
        client.call_tool("undo")
    assert not client.get_script_warnings(
        get_tree + "add_node(tree, shader, [add_node(tree, 'UV Map', uv_map='UVMap')])"
    )


@pytest.mark.version_independent
def test_lints_cover_every_datablock(client):
    script = """
        for index in range(600):
            obj = bpy.data.objects.new(f"Part{index}", None)
            bpy.context.scene.collection.objects.link(obj)
        obj.rotation_euler.z = 90
    """
    assert "'Part599'" in client.get_script_warnings(script)
