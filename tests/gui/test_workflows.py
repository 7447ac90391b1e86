"""Modeling workflows that need a GUI Blender."""

from support.helpers import get_object_state


def test_loop_cut_operator_adds_faces(shared_gui_client):
    shared_gui_client.run_script("""
        bpy.ops.object.mode_set(mode='EDIT')
        bpy.ops.mesh.loopcut_slide(MESH_OT_loopcut={'number_cuts': 2, 'object_index': 0, 'edge_index': 0})
    """)
    assert get_object_state(shared_gui_client, "Cube")["evaluated"]["faces"] == 14
