"""Tasks whose input or result is an image."""

import bpy
import numpy as np
from geometry import (
    add_box,
    add_camera,
    add_object,
    are_close,
    build_world_bmesh,
    cast_rays,
    compute_bounds,
    write_image,
)
from task import Task


class Darkroom(Task):
    """The Statue renders black, although the scene has a light. Find the cause, and fix it so that the side facing the
    camera is clearly lit. Change only the light."""

    editable = {"Light": ["transform", "data", "visibility"]}

    def build_scene(self):
        bpy.context.scene.render.engine = "CYCLES"
        add_box("Statue", (-0.5, -0.5, -1), (0.5, 0.5, 1))
        x = self.random.choice([-1, 1]) * self.random.uniform(1.5, 2.5)
        add_box("Plinth", (x - 0.4, -2.4, -1), (x + 0.4, -1.6, 0.6))
        light = add_object("Light", bpy.data.lights.new("Light", "POINT"), location=(x, -2, 0.3))
        light.data.energy = 300
        add_camera((0, -5, 0), (0, 0, 0))

    def run_checks(self):
        scene = bpy.context.scene
        scene.cycles.samples = 16
        scene.cycles.use_denoising = False
        scene.render.resolution_x = scene.render.resolution_y = 32
        scene.render.filepath = str(self.directory.parent / "scored.png")
        bpy.ops.render.render(write_still=True)
        pixels = np.array(bpy.data.images.load(scene.render.filepath).pixels).reshape(32, 32, 4)
        return {"lit": pixels[13:19, 14:18, :3].mean() > 0.2}


class Profile(Task):
    """reference.png, beside the scene, shows a stepped block from the front. Model it as one object named Block, 2 m
    high and 1 m deep, on z = 0 and with its bounding box centered on x = 0. Match the outline within 4 cm."""

    editable = {"Block": ["added"]}

    def build_scene(self):
        # Each step is (left, right, bottom, top) in pixels. The block is 160 pixels high, so 80 pixels are 1 m.
        randint = self.random.randint
        levels = 20, randint(50, 80), randint(110, 140), 180
        spans = (30, 170), (randint(40, 60), randint(130, 160)), (randint(70, 85), randint(100, 120))
        self.steps = [(*span, bottom, top) for span, bottom, top in zip(spans, levels, levels[1:])]

        def get_color(x, y):
            is_inside = any(left < 200 * x < right and low < 200 * y < high for left, right, low, high in self.steps)
            return (0.2, 0.1, 0.1) if is_inside else (1, 1, 1)

        write_image(self.directory / "reference.png", 200, get_color)

    def run_checks(self):
        if "Block" not in bpy.data.objects:
            return {"Block exists": False}
        bm = build_world_bmesh("Block")
        _, front, bottom, _, back, top = compute_bounds(bm)
        rays, expected = [], []
        for left, right, low, high in self.steps:
            for z in ((low - 20) / 80 + 0.05, (high - 20) / 80 - 0.05):
                rays += [((-5, front + 0.5, z), (1, 0, 0)), ((5, front + 0.5, z), (-1, 0, 0))]
                expected += [5 + (left - 100) / 80, 5 - (right - 100) / 80]
        return {
            "outline": are_close(cast_rays(bm, rays), expected, 0.04),
            "size": are_close([back - front, bottom, top], [1, 0, 2], 0.04),
        }


TASKS = {"darkroom": Darkroom, "profile": Profile}
