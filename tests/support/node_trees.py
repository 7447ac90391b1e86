"""Comparison of node trees. It shares no code with the server."""

DEFINE_TREE_READERS = """
import hashlib
import numpy

UI_PROPERTIES = set(bpy.types.Node.bl_rna.properties.keys()) - {"mute", "label", "bl_idname"}
UI_PROPERTIES |= {"enum_definition", "textbox_state"}

def read_value(value):
    if isinstance(value, (bpy.types.ID, bpy.types.Node)):
        return value.name
    if isinstance(value, bpy.types.bpy_struct):
        return read_struct(value, {"rna_type", "select", "frame_current", "description"})
    if value is None or isinstance(value, (str, int, float, set)):
        return value
    return [read_value(item) for item in value]

def read_struct(struct, skipped_names):
    names = [name for name in struct.bl_rna.properties.keys() if name not in skipped_names and "active" not in name]
    return {name: read_value(getattr(struct, name)) for name in names if name != "identifier"}

def list_origins(target):
    origins = []
    for link in target.links:
        if link.is_muted or not link.from_socket.enabled:
            continue
        if link.from_node.type == "REROUTE":
            origins += list_origins(link.from_node.inputs[0])
        else:
            name = "" if link.from_node.type == "GROUP_INPUT" else link.from_node.name
            origins.append([name, list(link.from_node.outputs).index(link.from_socket)])
    return origins

def hash_geometry(geometry):
    if not isinstance(geometry, bpy.types.GeometrySet):
        return [geometry.name] if geometry else []
    hashes = [item for reference in geometry.instance_references() for item in hash_geometry(reference)]
    instances = geometry.instances_pointcloud()
    for component in filter(None, (geometry.mesh, geometry.curves, geometry.pointcloud, instances)):
        for attribute in sorted(component.attributes, key=lambda attribute: attribute.name):
            if component == instances and attribute.name == "position":
                continue  # Blender does not initialize it
            if len(attribute.data) and attribute.data_type != "STRING" and not attribute.name.startswith(".a_"):
                field = next(name for name in ("vector", "color", "value") if hasattr(attribute.data[0], name))
                values = numpy.zeros(len(attribute.data) * numpy.size(getattr(attribute.data[0], field)), "f4")
                attribute.data.foreach_get(field, values)
                hashes.append([attribute.name, hashlib.md5(values.round(4) + 0).hexdigest()])
    return hashes

def create_sample_tree(tree):
    '''Return a tree that passes a sphere with curves to `tree`, and stores its field outputs.'''
    sample = bpy.data.node_groups.new("Sample", "GeometryNodeTree")
    sample.interface.new_socket("Geometry", in_out="OUTPUT", socket_type="NodeSocketGeometry")
    names = ("MeshIcoSphere", "MeshToCurve", "JoinGeometry", "Group", "JoinGeometry")
    sphere, curves, source, group, result = (sample.nodes.new("GeometryNode" + name) for name in names)
    group.node_tree = tree
    links = [(sphere, curves), (sphere, source), (curves, source), (result, sample.nodes.new("NodeGroupOutput"))]
    for start, end in links:
        sample.links.new(start.outputs[0], end.inputs[0])
    for target in [item for item in group.inputs if item.type == "GEOMETRY"]:
        sample.links.new(source.outputs[0], target)
    for index, output in enumerate(group.outputs):
        if output.type in ("VALUE", "INT", "BOOLEAN", "VECTOR", "RGBA", "ROTATION"):
            store = sample.nodes.new("GeometryNodeStoreNamedAttribute")
            store.data_type = "FLOAT_VECTOR"
            store.inputs["Name"].default_value = f"output{index}"
            sample.links.new(source.outputs[0], store.inputs["Geometry"])
            sample.links.new(output, store.inputs["Value"])
            output = store.outputs[0]
        if output.type == "GEOMETRY":
            sample.links.new(output, result.inputs[0])
    return sample

def evaluate_tree(tree):
    scene = bpy.data.scenes.new("Sample")
    sample = create_sample_tree(tree)
    mesh = bpy.data.meshes.new("Sample")
    users = [obj for obj in bpy.data.objects if tree in (getattr(item, "node_group", None) for item in obj.modifiers)]
    objects = [bpy.data.objects.new("Sample", mesh), *(obj.copy() for obj in users[:2])]
    objects[0].modifiers.new("Sample", "NODES").node_group = sample
    for obj in objects:
        obj.hide_viewport = False
        scene.collection.objects.link(obj)
    hashes = []
    with bpy.context.temp_override(scene=scene, view_layer=scene.view_layers[0]):
        for frame in (1, 2, 3):
            scene.frame_set(frame)
            depsgraph = bpy.context.evaluated_depsgraph_get()
            for obj in objects:
                hashes += hash_geometry(obj.evaluated_get(depsgraph).evaluated_geometry())
    bpy.data.batch_remove([*objects, mesh, sample, scene])
    return hashes

def read_tree(owner):
    tree = getattr(owner, "node_tree", owner)
    values = {"evaluated": evaluate_tree(tree)} if tree.type == "GEOMETRY" else {}
    for node in tree.nodes:
        if node.type not in ("REROUTE", "FRAME", "GROUP_INPUT"):
            values.update({f"{node.name}: {name}": value for name, value in read_struct(node, UI_PROPERTIES).items()})
            if node.type in ("VALUE", "RGB"):
                values[f"{node.name}: output"] = read_value(node.outputs[0].default_value)
            for index, target in enumerate(item for item in node.inputs if item.enabled):
                value = read_value(getattr(target, "default_value", None))
                values[f"{node.name}: input {index}"] = list_origins(target) or value
    return values

def list_differences(expected, actual):
    keys = sorted(key for key in expected.keys() | actual.keys() if expected.get(key) != actual.get(key))
    return [f"{key}: {expected.get(key)!s:.150} != {actual.get(key)!s:.150}" for key in keys[:5]]
"""


def read_tree_source(client, name):
    """Return all pages of the `source` of the node tree `name`."""
    source = ""
    page = {"next_offset": 0}
    while "next_offset" in page:
        page = client.wait_for_job(client.call_tool("state", node_tree=name, offset=page["next_offset"]))
        source += page["source"]
    return source
