"""Rebuild every node tree of .blend files from the `source` of blender_state, and compare it with the original.

Usage: python tests/node_round_trip.py FILE.blend ...        (BPY_PYTHON or BLENDER selects the Blender)

Every tree is compared by structure: node types, settings, values and links, but not tooltips.
A Geometry Nodes tree is also evaluated at three frames, on a sample mesh with curves and on the objects that use it.
No file is saved.
"""

import sys
import tempfile
from collections import Counter

from support.blender import BLENDER_EXECUTABLE, BPY_PYTHON
from support.client import McpClient
from support.node_trees import DEFINE_TREE_READERS, read_tree_source

LIST_TREES = """
[[data_type, owner.name] for data_type in ("node_groups", "materials", "worlds")
 for owner in getattr(bpy.data, data_type) if not owner.library and getattr(owner, "node_tree", owner)]
"""


def compare_round_trip(client, data_type, name):
    """Return the differences after a rebuild, whether the tree evaluated to geometry, and its source."""
    owner = f"bpy.data.{data_type}[{name!r}]"
    client.wait_for_job(client.run_script(f"original = read_tree({owner})"))
    source = read_tree_source(client, f"{data_type}/{name}")
    try:
        client.wait_for_job(client.call_tool("exec", code=source))
    except AssertionError as error:
        return [str(error)[:400]], False, source
    script = f"rebuilt = read_tree({owner})\n[list_differences(original, rebuilt), bool(original.get('evaluated'))]"
    differences, is_evaluated = client.wait_for_job(client.run_script(script))["result"]
    return differences, is_evaluated, source


def main(paths):
    totals = Counter()
    with tempfile.TemporaryDirectory() as home_directory:
        client = McpClient(home_directory, "--headless", "--blender", BPY_PYTHON or BLENDER_EXECUTABLE)
        for path in paths:
            client.wait_for_job(client.run_script(f"bpy.ops.wm.open_mainfile(filepath={path!r})"))
            client.run_script(DEFINE_TREE_READERS)
            for data_type, name in client.eval_script(LIST_TREES):
                differences, is_evaluated, source = compare_round_trip(client, data_type, name)
                omissions = [line for line in source.splitlines() if line.startswith("# Not rebuilt")]
                totals.update(trees=1, equal=not differences, evaluated=is_evaluated, with_omissions=bool(omissions))
                totals.update(source_chars=len(source), nodes=source.count("add_node("))
                if differences or omissions:
                    print(name, differences[:2], omissions[:2], flush=True)
            print(path, dict(totals), flush=True)
        client.close()
    print(f"{totals['equal']} of {totals['trees']} trees are equal after the round trip.")
    return totals["equal"] < 0.9 * totals["trees"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
