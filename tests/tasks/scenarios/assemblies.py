"""Tasks that hide a fault in a large assembly."""

import math
import re

import bmesh
from geometry import (
    add_box,
    add_loft,
    add_object,
    append_loft,
    are_close,
    build_world_bmesh,
    compute_bounds,
    create_circle,
    create_mesh,
)
from task import Task


def shuffle_names(random, prefix, count):
    return [f"{prefix}{number:03}" for number in random.sample(range(count), count)]


class Interference(Task):
    """This fixture will not assemble. Which pins penetrate another part by more than 0.1 mm? Parts that only touch are
    fine."""

    file_instruction = Task.READ_ONLY
    answer_format = "<pin names, separated by commas>"

    def build_scene(self):
        uniform = self.random.uniform
        root = add_object("Fixture", location=(0, 0, 1), rotation_euler=[uniform(0.3, 1) for _ in range(3)])
        add_box("Plate", (-0.03, -0.03, -0.02), (0.6, 0.3, 0), parent=root)
        profile = (0.006, 0), (0.01, 0), (0.01, 0.015), (0.006, 0.015)
        bushing = create_mesh("Bushing", append_loft(bmesh.new(), [create_circle(*point) for point in profile], True))
        pin = create_mesh("Pin", append_loft(bmesh.new(), [create_circle(0.0057, z) for z in (0, 0.03)]))
        pins = []
        for index, name in enumerate(shuffle_names(self.random, "Pin", 200)):
            x, y = 0.03 * (index % 20), 0.03 * (index // 20)
            add_object(f"Bushing{index:03}", bushing, parent=root, location=(x, y, 0))
            pins.append(add_object(name, pin, parent=root, location=(x + uniform(-1e-4, 1e-4), y, 0)))
        buried, oversized, *displaced = faulty = self.random.sample(pins, self.random.randint(4, 5))
        buried.location.z = -0.01
        buried.rotation_euler.x = math.pi / 2
        buried.scale.z = 0.6
        oversized.scale = 1.12, 1.12, 1
        for index, obj in enumerate(displaced):
            obj.location[1 + index % 2] -= uniform(0.0007, 0.001)
        self.expected_names = {obj.name for obj in faulty}

    def run_checks(self):
        names = set(re.findall(r"Pin\d+", self.answer))
        return {"none missed": names >= self.expected_names, "none falsely named": names <= self.expected_names}


class Floating(Task):
    """A few crates in this warehouse hover slightly. Move crates straight down until every one rests on the shelf or
    crate below it, within 0.5 mm."""

    def build_scene(self):
        uniform = self.random.uniform
        root = add_object("Rack", scale=[uniform(0.5, 0.8)] * 3, rotation_euler=(0, 0, uniform(0.2, 1.2)))
        mesh = create_mesh("Crate", append_loft(bmesh.new(), [create_circle(0.3, z, segments=4) for z in (-0.2, 0.8)]))
        names = shuffle_names(self.random, "Crate", 300)
        stacks = []
        for level in range(5):
            add_box(f"Shelf{level}", (-0.5, -0.5, 1.6 * level - 0.05), (14, 0.5, 1.6 * level), parent=root)
            for column in range(20):
                stacks.append([])
                z = 1.6 * level
                for _ in range(3):
                    height = uniform(0.25, 0.45)
                    crate = add_object(names.pop(), mesh, parent=root, location=(0.7 * column, 0, z + 0.2 * height))
                    crate.scale.z = height
                    crate.rotation_euler.z = uniform(0.6, 1)
                    stacks[-1].append(crate)
                    z += height
        self.expected_bounds = {}
        for first_index, stack in enumerate(self.random.sample(stacks, 3)):
            gap = uniform(0.005, 0.012)
            for crate in stack[first_index:]:
                self.expected_bounds[crate.name] = compute_bounds(build_world_bmesh(crate.name))
                crate.location.z += gap
        self.editable = dict.fromkeys(self.expected_bounds, ["transform"])

    def run_checks(self):
        matches = [
            are_close(compute_bounds(build_world_bmesh(name)), bounds, 0.0005)
            for name, bounds in self.expected_bounds.items()
        ]
        return {"every crate rests": all(matches)}


class Clearance(Task):
    """Which duct and which beam come closest to each other, and how wide is that gap, to 0.1 mm?"""

    file_instruction = Task.READ_ONLY
    answer_format = "<duct name>, <beam name>, <gap in mm>"

    def build_scene(self):
        uniform = self.random.uniform
        root = add_object("Roof", location=(0, 0, 3), rotation_euler=[uniform(0.2, 0.6) for _ in range(3)])
        # Both kinds of bar have a diamond section, so the closest points lie within two crossing edges.
        diamond = (0, 0), (0.05, 0.05), (0, 0.1), (-0.05, 0.05)
        duct_gaps = {name: uniform(0.02, 0.04) for name in shuffle_names(self.random, "Duct", 25)}
        beam_gaps = {name: uniform(0.02, 0.04) for name in shuffle_names(self.random, "Beam", 25)}
        duct_name, beam_name = self.random.choice(list(duct_gaps)), self.random.choice(list(beam_gaps))
        beam_gaps[beam_name] = uniform(0.01, 0.018)
        duct_gap = uniform(0.01, 0.018)
        for index, (name, gap) in enumerate(duct_gaps.items()):
            rings = [[(x, 0.3 * index + side, gap + z) for side, z in diamond] for x in (-1, 8)]
            modifier = add_loft(name, rings, parent=root).modifiers.new("Sag", "DISPLACE")
            modifier.direction = "Z"
            modifier.mid_level = 0
            modifier.strength = duct_gap - gap if name == duct_name else 0
        for index, (name, gap) in enumerate(beam_gaps.items()):
            add_loft(name, [[(0.3 * index + side, y, -gap - z) for side, z in diamond] for y in (-1, 8)], parent=root)
        self.expected_names = {duct_name, beam_name}
        self.expected_gap = 1000 * (duct_gap + beam_gaps[beam_name])

    def run_checks(self):
        return {
            "pair": set(re.findall(r"(?:Duct|Beam)\d+", self.answer)) == self.expected_names,
            "gap": are_close(self.list_answer_numbers(), [self.expected_gap], 0.1),
        }


TASKS = {"interference": Interference, "floating": Floating, "clearance": Clearance}
