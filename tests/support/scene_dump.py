"""Test oracle that runs inside Blender and dumps RNA values, geometry and pixels. It shares no code with the server."""

import bmesh
import bpy

# Selection state, internal bookkeeping, derived values and UI-only state.
SKIPPED_PROPERTIES = set(
    """rna_type original users session_uid tag preview depsgraph is_runtime_data library_weak_reference is_editmode
    all_objects pixels filepath filepath_raw is_dirty has_data resolution packed_file packed_files source file_format
    use_extra_user matrix_world matrix_local dimensions bound_box mode texspace_location texspace_size paint_curve
    image_paint sculpt vertex_paint weight_paint gpencil_paint curves_sculpt uv_sculpt particle_edit shading
    linear_colorspace_settings active_layer_collection objects""".split()
)


def dump_struct(struct, path, values, visited):
    visited.add(struct)
    for prop in struct.bl_rna.properties:
        name = prop.identifier
        if name in SKIPPED_PROPERTIES or (prop.is_readonly and prop.type not in ("POINTER", "COLLECTION")):
            continue
        value = getattr(struct, name)
        if prop.type in ("POINTER", "COLLECTION"):
            for index, item in enumerate(value if prop.type == "COLLECTION" else [value]):
                if isinstance(item, bpy.types.ID) and not item.is_embedded_data:
                    values[f"{path}.{name}[{index}]"] = item.name
                elif item is not None and item not in visited:
                    dump_struct(item, f"{path}.{name}[{index}]", values, visited)
        elif getattr(prop, "is_array", False):
            values[f"{path}.{name}"] = str(
                [component if isinstance(component, (int, float)) else component[:] for component in value]
            )
        else:
            values[f"{path}.{name}"] = str(sorted(value) if isinstance(value, set) else value)


def dump_mesh(mesh):
    bm = bmesh.from_edit_mesh(mesh).copy() if mesh.is_editmode else bmesh.new()
    if not mesh.is_editmode:
        bm.from_mesh(mesh)
    return str([[vertex.co[:] for vertex in bm.verts], [[vertex.co[:] for vertex in face.verts] for face in bm.faces]])


def dump_scene():
    """Return a flat mapping from data path to value for the open file."""
    values = {"handlers": len(bpy.app.handlers.render_pre), "members": str(sorted(bpy.context.scene.objects.keys()))}
    for collection_name in (
        "objects",
        "materials",
        "lights",
        "cameras",
        "collections",
        "scenes",
        "worlds",
        "actions",
        "texts",
    ):
        for datablock in getattr(bpy.data, collection_name):
            if datablock.users:
                dump_struct(datablock, f"{collection_name}[{datablock.name}]", values, set())
                values[f"{collection_name}[{datablock.name}].note"] = [datablock.get("note"), datablock.get("scale")]
    values |= {f"meshes[{mesh.name}]": dump_mesh(mesh) for mesh in bpy.data.meshes if mesh.users}
    values |= {
        f"images[{image.name}]": str(image.pixels[:])
        for image in bpy.data.images
        if image.type != "RENDER_RESULT" and image.use_fake_user
    }
    values |= {f"brushes[{brush.name}]": brush.spacing for brush in bpy.data.brushes if not brush.library}
    return values
