"""Edits that are hard to detect. EDIT_CASES maps a name to (script, probe expression)."""

EDIT_SETUP = """
obj, material = bpy.data.objects['Cube'], bpy.data.materials['Material']
material.use_nodes = True; shader = material.node_tree.nodes['Principled BSDF']
obj.keyframe_insert('location', frame=1); obj.keyframe_insert('location', frame=5)
shader.inputs[1].keyframe_insert('default_value', frame=1)
obj.data.uv_layers.new(); obj.shape_key_add(); obj.vertex_groups.new().add([0], 1, 'REPLACE'); obj['color'] = 'red'
bpy.data.materials.new('Other').use_fake_user = True; bpy.context.scene.view_layers.new('Back')
bpy.context.scene.collection.children.link(bpy.data.collections.new('Spare'))
image = bpy.data.images.new('Photo', 2, 2); image.use_fake_user = True
image.filepath_raw = bpy.app.tempdir + 'photo.png'; image.save()
"""
EDIT_BINDINGS = """obj, material = bpy.data.objects['Cube'], bpy.data.materials['Material']
shader, layer = material.node_tree.nodes['Principled BSDF'], bpy.context.scene.view_layers['Back']
"""
KEYFRAME_COUNT = """sum(len(curve.keyframe_points) for action in bpy.data.actions
    for bag in action.layers[0].strips[0].channelbags for curve in bag.fcurves)"""
VERTEX_WEIGHT = "obj.data.vertices[0].groups[0].weight"
SET_WEIGHT_IN_BMESH = """bm = bmesh.new(); bm.from_mesh(obj.data)
next(iter(bm.verts))[bm.verts.layers.deform.active][0] = 0.25; bm.to_mesh(obj.data)"""
EDIT_CASES = {
    "keyframe_insert": ("obj.keyframe_insert('location', frame=9)", KEYFRAME_COUNT),
    "keyframe_delete": ("obj.keyframe_delete('location', frame=5)", KEYFRAME_COUNT),
    "node_socket_keyframe": ("shader.inputs[1].keyframe_insert('default_value', frame=7)", KEYFRAME_COUNT),
    "shape_key_add": ("obj.shape_key_add()", "len(obj.data.shape_keys.key_blocks)"),
    "user_remap": ("material.user_remap(bpy.data.materials['Other'])", "obj.data.materials[0].name"),
    "custom_property_with_rna_name": ("obj['color'] = 'green'", "obj['color']"),
    "custom_property_with_addon_name": ("obj.data.shape_keys['cycles'] = 3", "'cycles' in obj.data.shape_keys"),
    "image_file_format": ("bpy.data.images['Photo'].file_format = 'JPEG'", "bpy.data.images['Photo'].file_format"),
    "image_resolution": ("bpy.data.images['Photo'].resolution = 9, 9", "bpy.data.images['Photo'].resolution"),
    "node_custom_property": ("shader['note'] = 1", "'note' in shader"),
    "vertex_weight": (VERTEX_WEIGHT + " = 0.5", VERTEX_WEIGHT),
    "vertex_weight_in_bmesh": (SET_WEIGHT_IN_BMESH, VERTEX_WEIGHT),
    "render_uv_map": ("obj.data.uv_layers[1].active_render = True", "obj.data.uv_layers[1].active_render"),
    "active_uv_map": ("obj.data.uv_layers.active_index = 1", "obj.data.uv_layers.active_index"),
    "active_collection": (
        "layer.active_layer_collection = layer.layer_collection.children['Spare']",
        "layer.active_layer_collection.name",
    ),
    "hide_in_other_view_layer": ("obj.hide_set(True, view_layer=layer)", "obj.hide_get(view_layer=layer)"),
    "exclude_empty_collection": (
        "layer.layer_collection.children['Spare'].exclude = True",
        "layer.layer_collection.children['Spare'].exclude",
    ),
}
