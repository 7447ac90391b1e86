"""blender_check and blender_look on objects that exceed a triangle limit."""

import pytest
from support.scenes import BOX_SCENE_PRELUDE

TRIANGLE_LIMITS = {"MAX_TRIANGLES": 5000, "MAX_SELF_CHECK_TRIANGLES": 1000}
# Field instances 256 adjacent tiles of 32 triangles each, from -16 to 16 at z = 1.
ADD_OVERSIZED_FIELD = """
bpy.ops.mesh.primitive_grid_add(x_subdivisions=4, y_subdivisions=4); tile = bpy.context.object
bpy.ops.mesh.primitive_grid_add(x_subdivisions=16, y_subdivisions=16, size=32); field = tile.parent = bpy.context.object
field.name, field.instance_type, field.location.z = 'Field', 'FACES', 1
add_box('Cellar', ((-2, 4, -1), (2, 8, 0)))
"""


@pytest.fixture
def low_limit_client(start_patched_client, headless_options):
    return start_patched_client(TRIANGLE_LIMITS, *headless_options)


@pytest.fixture
def field_client(low_limit_client):
    low_limit_client.run_script(BOX_SCENE_PRELUDE + ADD_OVERSIZED_FIELD)
    return low_limit_client


def test_check_reports_skipped_measurements(field_client):
    comparison_warning, search_warning = field_client.call_tool("check")["warnings"]
    assert "Field has too many triangles to be compared with others (8,704; limit 5,000)" in comparison_warning
    assert "own faces, over 1,000 triangles (1): 'Field'" in search_warning
    report = field_client.call_tool("check", objects="Field", purpose="print")["objects"]["Field"]
    assert "thinnest" not in report
    assert "too many triangles" in report["problems"][-1] and "overhangs" in report["problems"][-1]


def test_objects_that_oversized_object_may_support_are_not_floating(field_client):
    # Field is between Kite and Cellar, so the gap between those two would be misleading.
    field_client.run_script("""
        add_box('Table', ((0, 6, 1), (1, 7, 2))); add_box('Cup', ((0.4, 6.4, 2.25), (0.6, 6.6, 2.5)))
        add_box('Kite', ((-1.5, 4.5, 3), (-1, 5, 4)))
    """)
    (entry,) = field_client.call_tool("check")["floating"]
    assert (entry["object"], entry["gap"], entry["below"]) == ("Cup", 0.25, "Table")


def test_assembly_with_oversized_member_has_no_gap(field_client):
    field_client.run_script("""
        add_box('Post', ((0, 6, 0.5), (1, 7, 2)))
        bpy.context.scene.collection.objects.link(farm := bpy.data.objects.new('Farm', None))
        bpy.data.objects['Field'].parent = bpy.data.objects['Cellar'].parent = farm
    """)
    result = field_client.call_tool("check", objects=["Farm", "Post"])
    assert "pairs" not in result
    assert "Field has too many triangles" in result["warnings"][0]


def test_skipped_self_intersection_search_is_reported(low_limit_client):
    low_limit_client.run_script("bpy.data.objects['Cube'].modifiers.new('Row', 'ARRAY').count = 84")  # 1,008 triangles
    problems = low_limit_client.call_tool("check", objects="Cube")["objects"]["Cube"]["problems"]
    assert "too many triangles to be searched for self-intersections (1,008 triangles, limit 1,000)" in problems


def test_frame_range_names_oversized_deforming_mesh(low_limit_client):
    low_limit_client.run_script("""
        modifiers = bpy.data.objects['Cube'].modifiers
        modifiers.new('Row', 'ARRAY').count = 84
        modifiers.new('Twist', 'SIMPLE_DEFORM')
    """)
    (warning,) = low_limit_client.call_tool("check", frames="1-2")["warnings"]
    assert "Cube was not checked for self-intersections" in warning
    assert "1,008 triangles (limit 1,000). Frames: 1-2" in warning


def test_visibility_is_omitted_or_upper_bound(field_client):
    assert field_client.call_tool("look", objects="Field", views="top", size=64)["views"] == [{"view": "top"}]
    (view,) = field_client.call_tool("look", objects="Cellar", views="top", size=64)["views"]
    assert "visible" not in view
    assert view["visible_at_most"] == 1


@pytest.mark.parametrize("arguments", [{"section": "x=9"}, {"shading": "normals", "hide": "Cellar"}])
def test_look_warns_only_about_triangle_limit(field_client, arguments):
    (warning,) = field_client.call_tool("look", size=64, **arguments)["warnings"]
    assert "5,000 triangles" in warning and "Field" in warning


def test_silhouette_match_is_omitted(field_client):
    field_client.run_script("""
        reference = bpy.data.images.new('Reference', 8, 8, alpha=True)
        reference.pixels[:] = [float(1 < index // 4 % 8 < 6 and 1 < index // 32 < 6) for index in range(256)]
    """)
    arguments = {"image": "Reference", "views": "top", "size": 96}
    assert "match" in field_client.call_tool("look", hide="Field", **arguments)["views"][0]
    assert "match" not in field_client.call_tool("look", **arguments)["views"][0]
