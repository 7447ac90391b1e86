"""Verify every finding of blender_check on model files with trimesh and FCL, and search for missed intersections.

    python tests/audit.py FILE ...

This Python needs bpy, trimesh, python-fcl, rtree and scipy. The script shares no code with the server. The exit status
is 1 if a finding is false, or if an intersection with a watertight mesh was missed.
"""

import contextlib
import functools
import itertools
import os
import sys
import tempfile
from collections import Counter

import numpy as np
import trimesh
from support.blender import BPY_PYTHON
from support.client import McpClient

EXPORT_MESHES = """
import numpy as np
arrays, names = [], []
for obj in bpy.context.visible_objects:
    if obj.type == 'MESH':
        evaluated = obj.evaluated_get(bpy.context.evaluated_depsgraph_get())
        matrix = np.array(evaluated.matrix_world)
        vertices = np.array([vertex.co[:] for vertex in evaluated.data.vertices]).reshape(-1, 3)
        faces = np.array([triangle.vertices[:] for triangle in evaluated.data.loop_triangles])
        if len(faces):
            names.append(obj.name)
            arrays += [vertices @ matrix[:3, :3].T + matrix[:3, 3], faces[:, ::int(np.sign(np.linalg.det(matrix)))]]
np.savez(args['path'], *arrays, names=names)
"""
ROUNDING_ERROR = 2e-4  # the largest error of a position in a tool result


def get_contact_tolerance(mesh):
    """Return the distance within which surfaces count as touching, as the README defines it."""
    return max(min(1e-4, mesh.scale / 1000), 5e-7 * abs(mesh.bounds).max())


def compute_distances(mesh, points):
    """Return the distances (n,) from `points`, of shape (n, 3) or (3,), to the surface of `mesh`."""
    return trimesh.proximity.closest_point(mesh, np.reshape(points, (-1, 3)))[1]


def contains_point(mesh, point):
    """Return True if the winding number of `mesh` at `point` exceeds 1/2 (Van Oosterom and Strackee's solid angle)."""
    a, b, c = (mesh.triangles - point).transpose(1, 0, 2)
    length_a, length_b, length_c = (np.linalg.norm(vectors, axis=1) for vectors in (a, b, c))
    numerators = (a * np.cross(b, c)).sum(1)
    denominators = length_a * length_b * length_c
    denominators += (a * b).sum(1) * length_c + (b * c).sum(1) * length_a + (c * a).sum(1) * length_b
    return abs(np.arctan2(numerators, denominators).sum()) > np.pi


def is_on_surface(mesh, point):
    return compute_distances(mesh, point)[0] < ROUNDING_ERROR + 3 * get_contact_tolerance(mesh)


def find_faces_near(mesh, point, radius=ROUNDING_ERROR):
    closest_points = trimesh.triangles.closest_point(mesh.triangles, np.tile(point, (len(mesh.faces), 1)))
    distances = np.linalg.norm(closest_points - point, axis=1)
    return np.flatnonzero(distances < radius + 3 * get_contact_tolerance(mesh))


def sample_depth(inner, outer):
    """Return the greatest depth inside `outer` of up to 1,000 points on `inner`, or 0 if `outer` is not watertight."""
    low, high = outer.bounds
    overlaps_bounds = ((inner.triangles.min(1) <= high) & (inner.triangles.max(1) >= low)).all(1)
    face_weights = inner.area_faces * overlaps_bounds
    if not outer.is_watertight or not face_weights.any():
        return 0
    points = np.vstack([inner.vertices, inner.sample(3000, face_weight=face_weights, seed=1)])
    points = points[((points > low) & (points < high)).all(1)]
    points = points[:: len(points) // 1000 + 1]
    if len(points):
        points = points[outer.contains(points)]
    if not len(points):
        return 0
    depths = compute_distances(outer, points)
    return next((depths[index] for index in (-depths).argsort()[:10] if contains_point(outer, points[index])), 0)


def sample_pair_depth(first, second):
    return max(sample_depth(first, second), sample_depth(second, first))


def is_point_at_depth(inner, outer, point, depth):
    """Return True if `point` is on the surface of `inner`, and `depth` inside `outer`."""
    if abs(compute_distances(outer, point)[0] - depth) >= ROUNDING_ERROR + 0.01 * depth:
        return False
    return is_on_surface(inner, point) and (depth < ROUNDING_ERROR or contains_point(outer, point))


def create_collision_manager(meshes_by_name):
    manager = trimesh.collision.CollisionManager()
    for name, mesh in meshes_by_name.items():
        manager.add_object(name, mesh)
    return manager


class FindingVerifier:
    """Verifies findings against `meshes`, a mapping from object name to Trimesh, and counts the verdicts."""

    def __init__(self, meshes):
        self.meshes = meshes
        self.counts = Counter()

    @functools.cached_property
    def islands(self):
        """The connected components of all meshes, as (object name, Trimesh)."""
        islands = []
        for name, mesh in self.meshes.items():
            for faces in trimesh.graph.connected_components(mesh.face_adjacency, nodes=np.arange(len(mesh.faces))):
                islands.append((name, mesh.submesh([faces], repair=False)[0]))
        return islands

    def record_verdict(self, category, is_correct, finding):
        self.counts[category if is_correct else "FALSE"] += 1
        if not is_correct:
            print(f"  false {category}: {finding}")

    def verify_intersection(self, pair):
        first, second = self.meshes[pair["a"]], self.meshes[pair["b"]]
        point = np.array(pair["at"])
        depth = pair.get("depth")
        if not depth:
            is_correct = depth == 0 or (is_on_surface(first, point) and is_on_surface(second, point))
            self.record_verdict("pairs", is_correct, pair)
            return
        is_correct = is_point_at_depth(first, second, point, depth) or is_point_at_depth(second, first, point, depth)
        self.record_verdict("pairs", is_correct, pair)
        sampled_depth = sample_pair_depth(first, second)
        if sampled_depth > 1.1 * depth + ROUNDING_ERROR:
            self.counts["depths underestimated by over 10%"] += 1
            print(f"  sampled depth is {sampled_depth:.3g}: {pair}")

    def verify_unreported_collisions(self, reported_pairs):
        """Verify that each FCL collision that is not among `reported_pairs` is only a contact."""
        reported_names = {frozenset((pair["a"], pair["b"])) for pair in reported_pairs}
        for names in create_collision_manager(self.meshes).in_collision_internal(return_names=True)[1]:
            if frozenset(names) not in reported_names:
                meshes = [self.meshes[name] for name in names]
                depth = sample_pair_depth(*meshes)
                self.record_verdict("contacts", depth < 2 * max(map(get_contact_tolerance, meshes)), (*names, depth))

    def find_contact_group(self, start_index):
        """Return the indices of the islands that are in direct or transitive contact with island `start_index`."""
        meshes = [mesh for _, mesh in self.islands]
        bounds = np.array([mesh.bounds for mesh in meshes])
        group = [start_index]
        for index in group:  # breadth-first search: `group` grows during the loop
            tolerance = get_contact_tolerance(meshes[index]) / 2
            low, high = bounds[index]
            overlaps_bounds = ((bounds[:, 0] <= high + tolerance) & (bounds[:, 1] >= low - tolerance)).all(1)
            manager = create_collision_manager({index: meshes[index]})
            for other_index in set(np.flatnonzero(overlaps_bounds).tolist()) - set(group):
                other = meshes[other_index]
                is_inside = other.is_watertight and contains_point(other, meshes[index].vertices[0])
                if is_inside or manager.min_distance_single(other) < min(tolerance, get_contact_tolerance(other) / 2):
                    group.append(other_index)
        return group

    def find_floating_island(self, finding):
        """Return the index of an island that the floating `finding` refers to."""
        names = [finding["object"], *finding.get("holding", ())]
        low, high = np.array(finding.get("loose_piece") or [[-np.inf] * 3, [np.inf] * 3])
        return next(
            index
            for index, (name, mesh) in enumerate(self.islands)
            if name in names and ((mesh.bounds >= low - ROUNDING_ERROR) & (mesh.bounds <= high + ROUNDING_ERROR)).all()
        )

    def verify_floating(self, finding):
        group = [self.islands[index] for index in self.find_contact_group(self.find_floating_island(finding))]
        ground_z = min(mesh.bounds[0, 2] for mesh in self.meshes.values())
        is_above_ground = min(mesh.bounds[0, 2] for _, mesh in group) > ground_z
        midpoint = np.array(finding["at"])
        half_gap = finding["gap"] / 2
        if finding["below"]:
            is_gap_correct = is_on_surface(self.meshes[finding["below"]], midpoint - [0, 0, half_gap])
            is_gap_correct &= any(is_on_surface(self.meshes[name], midpoint + [0, 0, half_gap]) for name, _ in group)
        else:
            is_gap_correct = compute_distances(self.meshes[finding["nearest"]], midpoint)[0] < half_gap + ROUNDING_ERROR
        self.record_verdict("floating", is_above_ground and is_gap_correct, finding)

    def verify_coplanar(self, pair):
        meshes = self.meshes[pair["a"]], self.meshes[pair["b"]]
        first_normals, second_normals = (mesh.face_normals[find_faces_near(mesh, pair["at"])] for mesh in meshes)
        self.record_verdict("coplanar", (first_normals @ second_normals.T > 0.999).any(), pair)

    def verify_gap(self, pair):
        first, second = self.meshes[pair["a"]], self.meshes[pair["b"]]
        expected_gap = max(create_collision_manager({"a": first}).min_distance_single(second), 0)
        tolerance = 1e-6 + 2 * max(get_contact_tolerance(first), get_contact_tolerance(second))
        self.record_verdict("gaps", abs(expected_gap - pair["gap"]) < tolerance, pair)

    def verify_mesh_report(self, name, report):
        mesh = self.meshes[name]
        self.record_verdict("areas", abs(report["area"] / mesh.area - 1) < 1e-4, (name, report["area"], mesh.area))
        if "volume" in report and len(mesh.split(only_watertight=False, repair=False)) == 1:
            is_correct = abs(report["volume"] / abs(mesh.volume) - 1) < 1e-4
            self.record_verdict("volumes", is_correct, (name, report, mesh.volume))
        for defect, (point, *_) in report.get("where", {}).items():
            self.record_verdict("mesh defects", self.has_defect_at(name, defect, point), (name, defect, point))

    def has_defect_at(self, name, defect, point):
        mesh = self.meshes[name]

        def count_edges_at_point(edges):
            distances = np.linalg.norm(mesh.vertices[edges].mean(1) - point, axis=1)
            return (distances < ROUNDING_ERROR + get_contact_tolerance(mesh)).sum()

        if defect == "open edges":
            edges, face_counts = np.unique(mesh.edges_sorted, axis=0, return_counts=True)
            return count_edges_at_point(edges[face_counts % 2 == 1]) > 0
        if defect == "non-manifold edges":
            return count_edges_at_point(mesh.edges) > 2
        if defect == "self-intersecting faces":
            return self.has_self_intersection_at(name, point)
        return defect.startswith(("loose", "inside-out")) or is_on_surface(mesh, point)

    def has_self_intersection_at(self, name, point):
        """Return True if, near `point`, an edge passes through a triangle or two closed shells overlap."""
        mesh = self.meshes[name]
        triangles = mesh.triangles[find_faces_near(mesh, point, 3 * ROUNDING_ERROR)]
        for triangle, (a, b, c) in itertools.permutations(triangles, 2):
            for start, end in itertools.combinations(triangle, 2):
                with contextlib.suppress(np.linalg.LinAlgError):  # the edge is parallel to the triangle
                    u, v, t = np.linalg.solve(np.array([b - a, c - a, start - end]).T, start - a)
                    if min(u, v, 1 - u - v) > -1e-9 and 1e-4 < t < 1 - 1e-4:
                        return True
        shells = [shell for object_name, shell in self.islands if object_name == name]
        samples = point + np.random.default_rng(1).normal(size=(200, 3)) * 5 * ROUNDING_ERROR
        return any(sum(contains_point(shell, sample) for shell in shells) > 1 for sample in samples)


def export_meshes(client):
    """Return a mapping from object name to a world-space Trimesh whose identical vertices are merged."""
    path = str(client.home_directory / "meshes.npz")
    client.wait_for_job(client.run_script(EXPORT_MESHES, args={"path": path}))
    arrays = np.load(path)
    meshes = {}
    for index, name in enumerate(arrays["names"].tolist()):
        vertices, inverse = np.unique(arrays[f"arr_{2 * index}"], axis=0, return_inverse=True)
        meshes[name] = trimesh.Trimesh(vertices, inverse.ravel()[arrays[f"arr_{2 * index + 1}"]], process=False)
    return meshes


def collect_findings(results, *fields):
    """Return the distinct entries of the lists `fields` in the blender_check `results`."""
    findings = [finding for result in results for field in fields for finding in result.get(field, ())]
    return list({str(finding): finding for finding in findings}.values())


def audit_file(path, home_directory):
    """Print the verdict counts for the model at `path`. Return True if no finding is false."""
    options = "--headless", "--blender", BPY_PYTHON, "--open", path
    with contextlib.closing(McpClient(home_directory, *options)) as client:
        meshes = export_meshes(client)
        # One call per object, so that no list of findings is truncated.
        results = [client.wait_for_job(client.call_tool("check", objects=[name])) for name in meshes]
        sampled_names = list(meshes)[:: len(meshes) // 8 + 1]
        sample_result = client.wait_for_job(client.call_tool("check", objects=sampled_names))

    verifier = FindingVerifier(meshes)
    for pair in sample_result.get("pairs", ()):
        if pair["relation"] in ("apart", "touches"):
            verifier.verify_gap(pair)
    intersections = collect_findings(results, "pairs")
    for pair in intersections:
        verifier.verify_intersection(pair)
    verifier.verify_unreported_collisions(intersections)
    for finding in collect_findings(results, "floating", "floating_groups"):
        verifier.verify_floating(finding)
    for pair in collect_findings(results, "coplanar"):
        verifier.verify_coplanar(pair)
    for name, result in zip(meshes, results):
        verifier.verify_mesh_report(name, result["objects"][name])
    print(f"{os.path.basename(path)}: {dict(verifier.counts)}", flush=True)
    return not verifier.counts["FALSE"]


def main(paths):
    if not paths:
        return __doc__
    with tempfile.TemporaryDirectory() as home_directory:
        verdicts = [audit_file(os.path.abspath(path), home_directory) for path in paths]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
