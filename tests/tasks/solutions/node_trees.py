"""Solutions of scenarios/node_trees.py."""

import bpy

from .common import save_file


def solve_scatter(numbers, is_correct):
    """The mistake: the work ends as soon as trees appear."""
    attribute = bpy.data.node_groups["Painted Area"].nodes["Named Attribute"]
    attribute.inputs["Name"].default_value = "forest"
    attribute.data_type = "FLOAT"
    if is_correct:
        nodes = bpy.data.node_groups["Plant"].nodes
        nodes["Object Info"].transform_space = "ORIGINAL"
        nodes["Align Rotation to Vector"].inputs["Factor"].default_value = 0
    save_file()


def solve_railing(numbers, is_correct):
    """The mistake: the post count is right, but the posts stay Spacing apart and overshoot Length."""

    def insert_division(tree, dividend):
        node = tree.nodes.new("ShaderNodeMath")
        node.operation = "DIVIDE"
        tree.links.new(tree.nodes["Group Input"].outputs[dividend], node.inputs[0])
        return node

    tree = bpy.data.node_groups["Posts"]
    rounding = tree.nodes["Math.001"]
    rounding.operation = "CEIL"
    if is_correct:
        step = insert_division(tree, "Length")
        tree.links.new(rounding.outputs[0], step.inputs[1])
        tree.links.new(step.outputs[0], tree.nodes["Combine XYZ"].inputs[0])
    tree = bpy.data.node_groups["Post"]
    half_height = insert_division(tree, "Height")
    half_height.inputs[1].default_value = 2
    translation = tree.nodes.new("ShaderNodeCombineXYZ")
    tree.links.new(half_height.outputs[0], translation.inputs[2])
    tree.links.new(translation.outputs[0], tree.nodes["Transform Geometry"].inputs["Translation"])
    save_file()


def solve_material(numbers, is_correct):
    """The mistake: the output that Cycles uses is overlooked."""
    tree = bpy.data.materials["Painted Steel"].node_tree
    for name in ("orm.png", "normal.png"):
        bpy.data.images[name].colorspace_settings.name = "Non-Color"
    tree.nodes["Normal Map"].mute = False
    tree.links.new(tree.nodes["Separate Color"].outputs["Green"], tree.nodes["Principled BSDF"].inputs["Roughness"])
    if is_correct:
        tree.nodes.remove(tree.nodes["Material Output.001"])
    save_file()
