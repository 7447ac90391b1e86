"""blender_api."""

import pytest

EXPECTED_HIT_BY_QUERY = {
    "export stl": "bpy.ops.wm.stl_export",
    "add uv sphere": "bpy.ops.mesh.primitive_uv_sphere_add",
    "voronoi texture node": "bpy.types.ShaderNodeTexVoronoi",
    "focal length": "bpy.types.Camera.lens",
    "bpy.ops.import_scene.obj": "bpy.ops.wm.obj_import",
}


def query_api(client, query):
    return client.call_tool("api", query=query)


def test_api_describes_operators_types_paths_and_nodes(client):
    bevel = query_api(client, "mesh.bevel")
    assert bevel == query_api(client, "bpy.ops.mesh.bevel()")
    assert bevel["can_run_now"] is False
    assert bevel["arguments"]["affect"].startswith('enum VERTICES|EDGES, default "EDGES"')
    assert query_api(client, "view3d.view_selected")["can_run_now"]
    assert "export_format" in query_api(client, "export_scene.gltf")["arguments"]

    assert "int 4..65536, now 1920" in query_api(client, "bpy.context.scene.render")["properties"]["resolution_x"]
    assert "CYCLES" in query_api(client, "bpy.context.scene.render.engine")["property"]
    assert "new(name, type)" in query_api(client, "bpy.data.objects['Cube'].modifiers")["functions"]

    assert "from_pydata" in query_api(client, "Mesh")["also"]
    assert "shade_smooth" in str(query_api(client, "bpy.types.Mesh"))
    assert query_api(client, "Object.ray_cast")["function"].startswith("ray_cast(origin, direction, distance=")
    assert "segments" in query_api(client, "bmesh.ops.bevel")["doc"]
    assert "lerp" in query_api(client, "mathutils.Vector")["members"]

    noise_node = query_api(client, "ShaderNodeTexNoise")
    assert "Scale: VALUE = 5.0" in noise_node["inputs"]
    assert "RIDGED_MULTIFRACTAL" in noise_node["properties"]["noise_type"]
    assert "Mesh: GEOMETRY" in query_api(client, "GeometryNodeMeshCube")["outputs"]


def test_api_search_ranks_the_expected_hit_and_does_not_modify_the_scene(client):
    for query, expected_hit in EXPECTED_HIT_BY_QUERY.items():
        assert expected_hit in list(query_api(client, query)["hits"])[:5], query
    assert "hits" in query_api(client, "bpy.data.objects.remove(bpy.data.objects['Cube'])")
    query_api(client, "bpy.context.object")
    assert "got 301 characters" in client.expect_tool_error("api", query="x" * 301)
    assert "Cube" in client.get_object_names()
    assert not client.call_tool("state")["unsaved"]


@pytest.mark.blender5
def test_menu_socket_lists_its_options(headless_client):
    inputs = headless_client.call_tool("api", query="GeometryNodeResampleCurve")["inputs"]
    assert 'Mode: MENU Evaluated|Count|Length = "Count"' in inputs
    inputs = headless_client.call_tool("api", query="CompositorNodeGlare")["inputs"]
    assert "Fog Glow" in next(text for text in inputs if text.startswith("Type"))
    inputs = headless_client.call_tool("api", query="GeometryNodeMenuSwitch")["inputs"]
    assert inputs[0].startswith("Menu: MENU A|B")


def test_secrets_are_not_shown(headless_client):
    headless_client.run_script("""
        bpy.types.Scene.login = bpy.props.StringProperty(subtype='PASSWORD')
        bpy.types.Scene.service_api_key = bpy.props.StringProperty()
        bpy.types.Scene.account = bpy.props.StringProperty()
        scene = bpy.context.scene
        scene.login = scene.service_api_key = 'hidden-value'
        scene.account = 'shown-value'""")
    for query in ("bpy.context.scene", "bpy.context.scene.login", "bpy.context.scene.service_api_key"):
        assert "hidden-value" not in str(headless_client.call_tool("api", query=query))
    assert "shown-value" in str(headless_client.call_tool("api", query="bpy.context.scene.account"))
