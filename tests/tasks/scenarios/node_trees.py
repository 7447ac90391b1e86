"""Tasks on node trees that yield the wrong thing. The checks read a tree's output, never its structure."""

import itertools
import math

import bmesh
import bpy
from geometry import (
    add_loft,
    add_object,
    are_close,
    are_same_points,
    build_world_bmesh,
    create_circle,
    create_mesh,
    list_points,
    write_image,
)
from mathutils import Vector
from task import Task


def create_group(name, inputs, output_type="Geometry"):
    """Return a node group with `inputs` ({name: socket type}), its input sockets, and its one output socket."""
    tree = bpy.data.node_groups.new(name, "GeometryNodeTree")
    for input_name, socket_type in inputs.items():
        tree.interface.new_socket(input_name, socket_type=f"NodeSocket{socket_type}")
    tree.interface.new_socket(output_type, in_out="OUTPUT", socket_type=f"NodeSocket{output_type}")
    return tree, tree.nodes.new("NodeGroupInput").outputs, tree.nodes.new("NodeGroupOutput").inputs[0]


def insert_node(tree, node_type, inputs=(), **properties):
    """Add a node and return its outputs. A value of `inputs` is a socket to link, or a default value."""
    node = tree.nodes.new(node_type)
    node.location.x = 200 * len(tree.nodes)
    for key, value in properties.items():
        setattr(node, key, value)
    for key, value in dict(inputs).items():
        if isinstance(value, bpy.types.NodeSocket):
            tree.links.new(value, node.inputs[key])
        else:
            node.inputs[key].default_value = value
    return node.outputs


def insert_math(tree, operation, *operands):
    return insert_node(tree, "ShaderNodeMath", enumerate(operands), operation=operation)[0]


def set_modifier_inputs(obj, **values):
    modifier = obj.modifiers[0]
    for item in modifier.node_group.interface.items_tree:
        if item.name in values:
            getattr(modifier.properties.inputs, item.identifier).value = values[item.name]
    obj.update_tag()


def list_realized_points(obj):
    tree, inputs, output = create_group("Realize", {"Geometry": "Geometry"})
    tree.links.new(insert_node(tree, "GeometryNodeRealizeInstances", {0: inputs[0]})[0], output)
    obj.modifiers.new("Realize", "NODES").node_group = tree
    return list_points(build_world_bmesh(obj.name))


class Scatter(Task):
    """The Terrain's Geometry Nodes should keep the ground, and stand one upright, unscaled copy of the Pine on each
    vertex whose `forest` weight is above {threshold}. I get no trees. Fix the nodes, so that it still works when I
    repaint the weights."""

    editable = dict.fromkeys(["Scatter", "Painted Area", "Plant"], ["*"]) | {"Terrain": ["modifiers"]}

    def build_scene(self):
        self.threshold = self.random.choice([0.4, 0.5, 0.6])
        faults = {self.random.choice(["name", "type"]), self.random.choice(["space", "rotation"])}
        bm = bmesh.new()
        for vertex in bmesh.ops.create_grid(bm, x_segments=15, y_segments=15, size=10)["verts"]:
            vertex.co.z = math.sin(vertex.co.x / 3) * math.cos(vertex.co.y / 4)
        self.ground_points = list_points(bm)
        terrain = add_object("Terrain", create_mesh("Terrain", bm))
        terrain.vertex_groups.new(name="forest")
        self.weights = self.paint_weights(terrain)
        rings = [create_circle(0.3, 0, segments=6), create_circle(0.02, 1.5, segments=6)]
        pine = add_loft("Pine", rings, location=(0, 0, -0.4) if "space" in faults else (14, 0, 0))
        self.pine_points = [vertex.co.copy() for vertex in pine.data.vertices]

        area, _, output = create_group("Painted Area", {}, "Bool")
        name = "Forest" if "name" in faults else "forest"
        data_type = "INT" if "type" in faults else "FLOAT"
        weight = insert_node(area, "GeometryNodeInputNamedAttribute", {"Name": name}, data_type=data_type)[0]
        area.links.new(insert_math(area, "GREATER_THAN", weight, self.threshold), output)

        plant, inputs, output = create_group("Plant", {"Points": "Geometry", "Selection": "Bool"})
        space = "RELATIVE" if "space" in faults else "ORIGINAL"
        model = insert_node(plant, "GeometryNodeObjectInfo", {"Object": pine}, transform_space=space)["Geometry"]
        normal = insert_node(plant, "GeometryNodeInputNormal")[0]
        alignment = {"Vector": normal, "Factor": 0.3 if "rotation" in faults else 0}
        rotation = insert_node(plant, "FunctionNodeAlignRotationToVector", alignment)[0]
        sockets = {"Points": inputs[0], "Selection": inputs[1], "Instance": model, "Rotation": rotation}
        plant.links.new(insert_node(plant, "GeometryNodeInstanceOnPoints", sockets)[0], output)

        tree, inputs, output = create_group("Scatter", {"Geometry": "Geometry"})
        selection = insert_node(tree, "GeometryNodeGroup", node_tree=area)[0]
        pines = insert_node(tree, "GeometryNodeGroup", {0: inputs[0], 1: selection}, node_tree=plant)[0]
        joined = insert_node(tree, "GeometryNodeJoinGeometry", {0: pines})[0]
        tree.links.new(insert_node(tree, "GeometryNodeSetShadeSmooth", {0: inputs[0]})[0], joined.node.inputs[0])
        tree.links.new(joined, output)
        terrain.modifiers.new("Scatter", "NODES").node_group = tree

    def paint_weights(self, terrain):
        weights = [self.random.randrange(10) / 10 + 0.05 for _ in self.ground_points]
        for index, weight in enumerate(weights):
            terrain.vertex_groups["forest"].add([index], weight, "REPLACE")
        return weights

    def is_output_correct(self, terrain, weights):
        roots = [point for point, weight in zip(self.ground_points, weights) if weight > self.threshold]
        expected = self.ground_points + [root + point for root in roots for point in self.pine_points]
        return are_same_points(list_realized_points(terrain), expected, 0.001)

    def run_checks(self):
        terrain = bpy.data.objects["Terrain"]
        is_correct = self.is_output_correct(terrain, self.weights)
        return {"trees, also repainted": is_correct and self.is_output_correct(terrain, self.paint_weights(terrain))}


class Railing(Task):
    """The Railing's node group looks right now, but goes wrong when I change its inputs. For any Length, Spacing and
    Height, it should give as few posts as possible, evenly spaced at most Spacing apart, with the first centered on
    x = 0 and the last on x = Length. Each should reach from z = 0 to Height. Fix the group."""

    editable = {"Posts": ["*"], "Post": ["*"]}

    def build_scene(self):
        spacing = self.random.choice([0.5, 0.75, 1.25])
        height = self.random.choice([0.9, 1, 1.1])
        self.inputs = {"Length": spacing * self.random.randint(4, 9), "Spacing": spacing, "Height": height}
        post, inputs, output = create_group("Post", {"Height": "Float"})
        size = insert_node(post, "ShaderNodeCombineXYZ", {0: 0.06, 1: 0.06, 2: inputs[0]})[0]
        cube = insert_node(post, "GeometryNodeMeshCube", {"Size": size})[0]
        placement = {"Geometry": cube, "Translation": (0, 0, height / 2)}
        post.links.new(insert_node(post, "GeometryNodeTransform", placement)[0], output)

        tree, inputs, output = create_group("Posts", dict.fromkeys(self.inputs, "Float"))
        ratio = insert_math(tree, "DIVIDE", inputs["Length"], inputs["Spacing"])
        span_count = insert_math(tree, self.random.choice(["FLOOR", "ROUND", "TRUNC"]), ratio)
        offset = insert_node(tree, "ShaderNodeCombineXYZ", {0: inputs["Spacing"]})[0]
        line = {"Count": insert_math(tree, "ADD", span_count, 1), "Offset": offset}
        points = insert_node(tree, "GeometryNodeMeshLine", line)[0]
        model = insert_node(tree, "GeometryNodeGroup", {0: inputs["Height"]}, node_tree=post)[0]
        posts = insert_node(tree, "GeometryNodeInstanceOnPoints", {"Points": points, "Instance": model})[0]
        tree.links.new(posts, output)
        railing = add_object("Railing", bpy.data.meshes.new("Railing"))
        railing.modifiers.new("Posts", "NODES").node_group = tree
        set_modifier_inputs(railing, **self.inputs)

    def is_output_correct(self, railing, length, spacing, height):
        span_count = math.ceil(length / spacing)
        corners = [Vector(corner) for corner in itertools.product((-0.03, 0.03), (-0.03, 0.03), (0, height))]
        roots = [Vector((length * index / span_count, 0, 0)) for index in range(span_count + 1)]
        expected = [root + corner for root in roots for corner in corners]
        return are_same_points(list_realized_points(railing), expected, 0.001)

    def run_checks(self):
        railing = bpy.data.objects["Railing"]
        checks = {"current inputs": self.is_output_correct(railing, *self.inputs.values())}
        height = self.inputs["Height"]
        cases = {"spacing": [(5.2, 1, height), (0.4, 1, height), (4, 0.5, height)], "height": [(3, 1, 1.7)]}
        for name, rows in cases.items():
            matches = []
            for row in rows:
                set_modifier_inputs(railing, **dict(zip(self.inputs, row)))
                matches.append(self.is_output_correct(railing, *row))
            checks[name] = all(matches)
        return checks


class Material(Task):
    """The Panel looks wrong in Cycles. Its material should take the base color from color.png, the roughness from the
    green channel of orm.png, and the normals from the OpenGL tangent-space map normal.png, all at full strength and
    unmodified. Fix the material."""

    editable = {"Painted Steel": ["*"]}

    def build_scene(self):
        uniform = self.random.uniform
        self.color = uniform(0.7, 0.9), uniform(0.4, 0.5), uniform(0.1, 0.3)
        self.roughness = uniform(0.4, 0.6)
        self.normal = Vector((uniform(0.2, 0.4), uniform(0.2, 0.4), 1)).normalized() / 2 + Vector((0.5, 0.5, 0.5))
        faults = self.random.sample(["channel", "roughness space", "normal space", "muted"], 3)
        bpy.ops.mesh.primitive_plane_add()
        bpy.context.object.name = "Panel"
        bpy.context.scene.render.engine = "CYCLES"
        material = bpy.data.materials.new("Painted Steel")
        bpy.context.object.data.materials.append(material)
        tree = material.node_tree

        def insert_texture(name, color, is_srgb):
            write_image(self.directory / name, 4, lambda x, y: color)
            image = bpy.data.images.load(str(self.directory / name))
            image.colorspace_settings.name = "sRGB" if is_srgb else "Non-Color"
            return insert_node(tree, "ShaderNodeTexImage", image=image)[0]

        color = insert_texture("color.png", self.color, True)
        orm = insert_texture("orm.png", (1, self.roughness, 0), "roughness space" in faults)
        normal = insert_texture("normal.png", self.normal, "normal space" in faults)
        shader = tree.nodes["Principled BSDF"]
        channels = insert_node(tree, "ShaderNodeSeparateColor", {0: orm})
        tree.links.new(channels["Red" if "channel" in faults else "Green"], shader.inputs["Roughness"])
        normal = insert_node(tree, "ShaderNodeNormalMap", {"Color": normal}, mute="muted" in faults)[0]
        tree.links.new(normal, shader.inputs["Normal"])
        tree.links.new(color, shader.inputs["Base Color"])
        # Cycles prefers an output that targets it to the active one.
        tinted = insert_node(tree, "ShaderNodeHueSaturation", {"Color": color, "Hue": 0.8})[0]
        inputs = {"Base Color": tinted, "Roughness": shader.inputs["Roughness"].links[0].from_socket, "Normal": normal}
        draft = insert_node(tree, "ShaderNodeBsdfPrincipled", inputs)[0]
        insert_node(tree, "ShaderNodeOutputMaterial", {0: draft}, target="CYCLES")

    def bake_color(self, panel, bake_type, **options):
        bpy.ops.object.bake(type=bake_type, target="VERTEX_COLORS", **options)
        return panel.data.color_attributes["Baked"].data[0].color[:3]

    def run_checks(self):
        panel = bpy.context.view_layer.objects.active = bpy.data.objects["Panel"]
        panel.select_set(True)
        attributes = panel.data.color_attributes
        attributes.active_color = attributes.new("Baked", "FLOAT_COLOR", "POINT")
        bpy.context.scene.cycles.samples = 1
        linear_color = [((channel + 0.055) / 1.055) ** 2.4 for channel in self.color]
        return {
            # The specular layer takes a few percent from the diffuse color.
            "color": are_close(self.bake_color(panel, "DIFFUSE", pass_filter={"COLOR"}), linear_color, 0.06),
            "roughness": are_close(self.bake_color(panel, "ROUGHNESS"), [self.roughness] * 3, 0.03),
            "normal": are_close(self.bake_color(panel, "NORMAL"), self.normal, 0.02),
        }


TASKS = {"scatter": Scatter, "railing": Railing, "material": Material}
