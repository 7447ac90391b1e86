"""Compare `thinnest` of blender_check with a brute-force measure, on every STL file under a directory.

    python tests/wall_audit.py DIRECTORY [SERVER_SCRIPT ...]

This Python needs trimesh, and BPY_PYTHON names a Python with bpy. The script shares no code with the server: it casts
densely sampled rays against every triangle. The reference is therefore an upper bound, which can miss a wall but cannot
invent one. The exit status is 1 if a server overstates a wall by more than 2%.
"""

import contextlib
import math
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import trimesh
from support.client import SERVER_PYTHON, McpClient
from support.paths import SERVER_SCRIPT

MIN_OPPOSING_COSINE = math.cos(math.radians(32))
RANDOM_SAMPLE_COUNT = 3000
CREASE_SAMPLE_COUNT = 1500
ZERO_FRACTION = 2e-4  # of the diagonal; a sampled ray only approaches a sharp tip
IMPORT_STL = "bpy.data.batch_remove(list(bpy.data.objects)); bpy.ops.wm.stl_import(filepath=args['path'])"


def dot_rows(u, v):
    return (u * v).sum(-1)


def cast_rays(mesh, origins, directions):
    """Return the distance to the first triangle that each ray hits, and the cosine between the ray and its normal."""
    corners, normals = mesh.triangles, mesh.face_normals
    edge_normals = trimesh.util.unitize(np.cross(normals[:, None], np.roll(corners, -1, 1) - corners).reshape(-1, 3))
    edge_normals = edge_normals.reshape(-1, 3, 3)
    edge_offsets, plane_offsets = dot_rows(edge_normals, corners), dot_rows(normals, corners[:, 0])
    lengths, cosines = [], []
    for batch in np.array_split(np.arange(len(origins)), 1 + len(origins) * len(corners) // 50_000):
        rates = directions[batch] @ normals.T
        with np.errstate(all="ignore"):
            distances = (plane_offsets - origins[batch] @ normals.T) / rates
            is_hit = (distances > 1e-6 * mesh.scale) & (abs(rates) > 1e-3)
            for edge in range(3):
                insets = origins[batch] @ edge_normals[:, edge].T + distances * (
                    directions[batch] @ edge_normals[:, edge].T
                )
                is_hit &= insets >= edge_offsets[:, edge] - 1e-9 * mesh.scale
        distances[~is_hit] = np.inf
        lengths.append(distances.min(1))
        cosines.append(rates[np.arange(len(batch)), distances.argmin(1)])
    return np.concatenate(lengths), np.concatenate(cosines)


def measure_from_faces(mesh):
    """Return the shortest inward ray from a face that exits through an opposing face."""
    random = np.random.default_rng(0)
    faces = np.arange(len(mesh.faces)).repeat(3)
    weights = np.tile(np.eye(3) + 1e-4, (len(mesh.faces), 1))
    faces = np.append(faces, random.choice(len(mesh.faces), RANDOM_SAMPLE_COUNT, p=mesh.area_faces / mesh.area))
    weights = np.vstack([weights, random.dirichlet([0.5] * 3, RANDOM_SAMPLE_COUNT) + 1e-4])
    for step in 0.3 ** np.arange(1, 10):  # each round resamples around the shortest rays
        weights /= weights.sum(1, keepdims=True)
        origins = (mesh.triangles[faces] * weights[..., None]).sum(1)
        lengths, cosines = cast_rays(mesh, origins, -mesh.face_normals[faces])
        lengths[cosines < MIN_OPPOSING_COSINE] = np.inf
        shortest = lengths.argsort()[:20].repeat(10)
        faces = faces[shortest]
        offsets = random.normal(0, step, (len(shortest), 3)) * (np.arange(len(shortest)) % 10 > 0)[:, None]
        weights = (weights[shortest] + offsets).clip(1e-5)
    return lengths.min()


def measure_from_creases(mesh, upper_bound):
    """Return the shortest segment from a concave edge to a face or another concave edge, or else `upper_bound`."""
    is_crease = ~mesh.face_adjacency_convex & (mesh.face_adjacency_angles > 2e-3)
    if not is_crease.any():
        return upper_bound
    ends = mesh.vertices[mesh.face_adjacency_edges[is_crease]]
    fractions = np.linspace(0.001, 0.999, 3 + 2 * min(CREASE_SAMPLE_COUNT // len(ends) // 2, 100))
    points = (ends[:, :1] + (ends[:, 1:] - ends[:, :1]) * fractions[:, None]).reshape(-1, 3)
    tangents = trimesh.util.unitize(ends[:, 1] - ends[:, 0]).repeat(len(fractions), 0)
    inward = -mesh.face_normals[mesh.face_adjacency[is_crease]].repeat(len(fractions), 0)
    bisectors = trimesh.util.unitize(inward.sum(1))
    face_normals = np.unique(mesh.face_normals.round(6), axis=0)

    def is_crease_normal(index, directions):
        alignments = np.sqrt((1 - dot_rows(directions, tangents[index]) ** 2).clip(0))
        min_cosines = alignments * dot_rows(bisectors[index], inward[index, 0])
        return (alignments > 0.995) & (dot_rows(directions, bisectors[index]) >= min_cosines - 1e-6)

    for index, point in enumerate(points):
        distances = np.linalg.norm(points - point, axis=1)
        near = np.flatnonzero((distances < upper_bound) & (distances > ZERO_FRACTION * mesh.scale))
        directions = (points[near] - point) / distances[near, None]
        is_mutual = is_crease_normal(index, directions) & is_crease_normal(near, -directions)
        to_faces = face_normals[is_crease_normal(index, face_normals)]
        directions = np.vstack([directions[is_mutual], to_faces])
        if len(directions):
            lengths, cosines = cast_rays(mesh, np.tile(point, (len(directions), 1)), directions)
            distances = distances[near[is_mutual]]
            to_crease = distances[lengths[: len(distances)] > 0.999 * distances]
            upper_bound = min([upper_bound, *to_crease, *lengths[cosines > 0.99999]])
    return upper_bound


def classify_result(actual, expected, zero_length):
    """Return the verdict on the server's thickness `actual`. Either thickness is infinite if no wall was found."""
    if actual == expected or max(actual, expected) < zero_length or abs(actual / expected - 1) <= 0.02:
        return "within 2%"
    return "over" if actual > expected else "under"


def audit_server(server_script, references):
    """Print the outliers and the verdict counts of one server. Return True if it overstates no wall."""
    verdict_counts = Counter()
    options = "--headless", "--blender", os.environ["BPY_PYTHON"]
    with tempfile.TemporaryDirectory() as home_directory:
        with contextlib.closing(McpClient(home_directory, *options, command=(SERVER_PYTHON, server_script))) as client:
            for path, (expected, diagonal) in references.items():
                client.run_script(IMPORT_STL, args={"path": str(path)})
                (report,) = client.wait_for_job(client.call_tool("check", purpose="print"))["objects"].values()
                actual = report.get("thinnest", {}).get("thickness", math.inf)
                verdict = classify_result(actual, expected, ZERO_FRACTION * diagonal)
                verdict_counts[verdict] += 1
                if verdict != "within 2%":
                    print(verdict, path, f"expected {expected:.4g}", report.get("thinnest"), report.get("problems", ""))
    print(server_script, dict(verdict_counts))
    return not verdict_counts["over"]


def main():
    directory, *server_scripts = (Path(argument).resolve() for argument in sys.argv[1:])
    references = {}
    for path in sorted(directory.rglob("*.stl")):
        mesh = trimesh.load_mesh(path)
        mesh.update_faces(mesh.nondegenerate_faces())
        references[path] = measure_from_creases(mesh, measure_from_faces(mesh)), mesh.scale
    results = [audit_server(server_script, references) for server_script in server_scripts or [SERVER_SCRIPT]]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
