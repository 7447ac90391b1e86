"""Benchmarks of the server. Times are medians.

    python tests/bench.py peer                compare with the official server
    python tests/bench.py scripts FILE ...    run bpy scripts through both servers, from request to response
    python tests/bench.py tools [WORD ...]    time every tool over every interface, on scenes whose name contains a WORD
    python tests/bench.py files FILE ...      the same on model files, and compare `check` with trimesh and python-fcl

They need Linux, Xvfb, and bpy in this Python. Environment variables: BLENDER (the executable), LAB_ADDON (the add-on's
directory), OFFICIAL_SERVER (the official server's command) and SERVER_PYTHON (the Python that runs this server).
"""

import contextlib
import http.client
import json
import math
import os
import random
import shlex
import statistics
import sys
import tempfile
import time
from functools import partial

from support.blender import BPY_PYTHON, BlenderProcess, find_free_port, open_display, wait_until
from support.client import McpClient, run_command
from support.scenes import SCENE_HELPERS, build_scene_script

ADDON_POLL_INTERVAL_MS = 250
MAX_REPEATED_CALL_MS = 2000  # a slower call is timed only once
IMAGE_LABEL = "one image (ms)"

GRID_TEMPLATE = "bpy.ops.mesh.primitive_grid_add(x_subdivisions={0}, y_subdivisions={0}, rotation=(0.3, 0.5, 0.7))"
BOXES_TEMPLATE = """
box_mesh = cube(1)
for index in range({count}):
    add(f'Box{{index}}', {mesh}, location=(index % 100 * 2, index // 100 * 2, 0.5), rotation_euler=(0, 0, index))
add('Floor', create_plane_mesh(5000))
"""
SCATTER_TEMPLATE = """
tree, _, output_socket = node_tree(add('Scatter', mesh([])))
grid, instancer, instance, rotation = map(tree.nodes.new, ('GeometryNodeMeshGrid', 'GeometryNodeInstanceOnPoints',
    'GeometryNode{primitive}', 'FunctionNodeRandomValue'))
for node_socket, value in zip(grid.inputs, (900, 900, {count} // 250, 250)): node_socket.default_value = value
instance.inputs[0].default_value = {segments}
rotation.data_type = 'FLOAT_VECTOR'; rotation.inputs['Max'].default_value = 6, 6, 6
for node, input_name in ((grid, 'Points'), (instance, 'Instance'), (rotation, 'Rotation')):
    tree.links.new(node.outputs[0], instancer.inputs[input_name])
tree.links.new(instancer.outputs[0], output_socket)
"""
SCENES = {
    "default": "add_box('Cube')",
    "1M vertices": GRID_TEMPLATE.format(999),
    "10,000 objects": BOXES_TEMPLATE.format(count=10_000, mesh="box_mesh"),
    "100,000 instances": SCATTER_TEMPLATE.format(count=100_000, primitive="MeshCone", segments=500),
    "tenfold: 10M vertices": GRID_TEMPLATE.format(3161),
    "tenfold: 100,000 objects": BOXES_TEMPLATE.format(count=100_000, mesh="box_mesh"),
    "tenfold: 1M instances": SCATTER_TEMPLATE.format(count=1_000_000, primitive="MeshCone", segments=500),
    "other: 10,000 meshes": BOXES_TEMPLATE.format(count=10_000, mesh="box_mesh.copy()"),
    "other: 100,000 balls": SCATTER_TEMPLATE.format(count=100_000, primitive="MeshUVSphere", segments=32),
    "other: a heap of 500 monkeys": """
import random; random.seed(1); monkey_mesh = primitive(bmesh.ops.create_monkey)
def create_random_vector(): return [random.uniform(0, 15) for _ in 'xyz']
for index in range(500):
    add(f'Monkey{index}', monkey_mesh, location=create_random_vector(), rotation_euler=create_random_vector())
""",
    "other: 3,000 collection instances": """
kit = bpy.data.collections.new('Kit')
add('Ball', create_sphere_mesh(), kit); add('Base', cube(), kit, location=(0, 0, -2))
for index in range(3000):
    location = index % 60 * 3, index // 60 * 3, 0
    add(f'Kit{index}', location=location, instance_type='COLLECTION', instance_collection=kit)
""",
}
SCATTER_SCENE_NAMES = tuple(name for name, script in SCENES.items() if "'Scatter'" in script)
ADD_CAMERA = """
bpy.context.scene.camera = add('zCamera', bpy.data.cameras.new('Camera'))
bpy.context.scene.render.engine = 'BLENDER_WORKBENCH'
"""
# Software OpenGL takes 10 s to draw 100,000 full instances, so the tools that draw get instances with three segments.
SIMPLIFY_INSTANCES = """
for tree in bpy.data.node_groups:
    for node in tree.nodes:
        if node.name in ('Cone', 'UV Sphere'): node.inputs[0].default_value = 3
"""
TIME_PYTHON_BOUNDS = """
import time
start_time = time.perf_counter()
low, high = [1e30] * 3, [-1e30] * 3
for instance in bpy.context.evaluated_depsgraph_get().object_instances:
    matrix = instance.matrix_world.copy()
    if instance.object.type == 'MESH':
        for vertex in instance.object.data.vertices:
            for axis, coordinate in enumerate(matrix @ vertex.co):
                if coordinate < low[axis]: low[axis] = coordinate
                if coordinate > high[axis]: high[axis] = coordinate
value = 1000 * (time.perf_counter() - start_time)
"""
MOVE_OBJECT = "bpy.data.objects[0].location.z += 0.001"
DRILL_BOX = "apply_boolean(create_box('Box', (0, 0, 0), (2, 2, 1)), create_cylinder('Hole', (1, 1, 0), (1, 1, 1), 0.5))"
TIME_DIRECT_EDIT = f"""
import time
start_time = time.perf_counter(); {MOVE_OBJECT}; bpy.context.view_layer.update(); bpy.ops.ed.undo_push()
value = 1000 * (time.perf_counter() - start_time)
"""
MOVE_MESH_TEMPLATE = """
meshes = [obj for obj in bpy.context.visible_objects if obj.type == 'MESH']
meshes[int({fraction} * len(meshes))].location.x += 0.001
"""
GET_FIRST_MESH_NAME = "next(obj.name for obj in bpy.context.scene.objects if obj.type == 'MESH' or obj.is_instancer)"


# ---- Measurement ----


def measure_ms(function, run_count=9, delay_seconds=0.0):
    """Return the median duration of `function()`. The delay before each run has jitter, to avoid timer aliasing."""
    durations = []
    for _ in range(run_count):
        time.sleep(delay_seconds + random.uniform(0, min(delay_seconds / 2, 1)))
        start_time = time.perf_counter()
        function()
        durations.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(durations)


def read_memory_mib(pid, field="VmRSS"):
    with open(f"/proc/{pid}/status") as file:
        return next(int(line.split()[1]) / 1024 for line in file if line.startswith(field))


def read_cpu_seconds(pid):
    with open(f"/proc/{pid}/stat") as file:
        return sum(map(int, file.read().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def measure_idle_cpu_percent(pid, duration_seconds=10):
    time.sleep(5)  # let redraws and recovery copies finish
    initial_cpu_seconds = read_cpu_seconds(pid)
    time.sleep(duration_seconds)
    return 100 * (read_cpu_seconds(pid) - initial_cpu_seconds) / duration_seconds


def print_comparison(label, baseline, measured):
    print(f"| {label} | {baseline:.1f} | {measured:.1f} | {baseline / measured:.1f}x |", flush=True)


@contextlib.contextmanager
def start_gui_blender(home_directory, display_env, scene_script=""):
    blender = BlenderProcess(home_directory, display_env)
    try:
        if scene_script:
            blender.run_code(build_scene_script(scene_script) + "\nbpy.context.view_layer.update()")
            # Close the viewport, because software OpenGL would add seconds of redraw time on a large scene.
            blender.run_code("for area in bpy.context.window.screen.areas: area.type = 'CONSOLE'")
        yield blender
    finally:
        blender.kill()


# ---- The `peer` command ----


def call_any_tool(client, name, **arguments):
    """Call the tool with the full name `name`, on either server, and assert that it succeeds."""
    result = client.call_method("tools/call", name=name, arguments=arguments)["result"]
    assert not result.get("isError"), result


def initialize_session(client):
    client_info = {"name": "bench", "version": "1"}
    client.call_method("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client_info)
    client.write_message({"jsonrpc": "2.0", "method": "notifications/initialized"})
    client.call_method("tools/list")
    return client


def start_official_server(blender):
    command = shlex.split(os.environ["OFFICIAL_SERVER"])
    variables = {"BLENDER_MCP_HOST": "127.0.0.1", "BLENDER_MCP_PORT": str(blender.port)}
    return initialize_session(McpClient(blender.home_directory, command=command, **variables))


def start_server(blender):
    return initialize_session(McpClient(blender.home_directory, BLENDER_MCP_PORT=str(blender.port)))


def measure_startup_ms(start_client, blender):
    clients = []
    durations = []
    for _ in range(15):
        durations.append(measure_ms(lambda: clients.append(start_client(blender)), 1, 0.1))
        clients.pop().close()
    return statistics.median(durations)


def measure_small_calls(blender, client, start_client, exec_tool, capture_image):
    """Return one server's figures on the default scene, by label. `client` must not have called a tool yet."""

    def measure_script_ms(code, *timing):
        return measure_ms(partial(call_any_tool, client, exec_tool, code=code), *timing)

    long_script = "".join(f"v{index} = {random.random()}\n" for index in range(780))
    blender.run_code("pass")  # the add-on's next poll is now one full interval away
    first_call_ms = measure_script_ms("result = {}", 1) - ADDON_POLL_INTERVAL_MS
    return {
        "small call, back to back (ms)": measure_script_ms("import bpy; result = {'n': len(bpy.data.objects)}", 21),
        "small call after a 6 s pause (ms)": measure_script_ms("result = {}", 9, 6),
        "an edit after a 0.6 s pause (ms)": measure_script_ms("import bpy; " + MOVE_OBJECT, 15, 0.6),
        "20 KB script (ms)": measure_script_ms(long_script, 5),
        "start to tool list (ms)": measure_startup_ms(start_client, blender),
        "memory (MiB)": read_memory_mib(client.process.pid),
        "peak memory (MiB)": read_memory_mib(client.process.pid, "VmHWM"),
        IMAGE_LABEL: measure_ms(capture_image, 9, 0.3),
        "first call, beyond one poll interval (ms)": first_call_ms,
    }


def compare_on_default_scene(blender):
    # The official server runs first, because this server changes the add-on's poll interval.
    with contextlib.ExitStack() as exit_stack:
        peer = exit_stack.enter_context(contextlib.closing(start_official_server(blender)))
        screenshot = partial(call_any_tool, peer, "get_screenshot_of_area_as_image", area_ui_type="VIEW_3D")
        peer_figures = measure_small_calls(blender, peer, start_official_server, "execute_blender_code", screenshot)
        peer_idle_cpu = measure_idle_cpu_percent(blender.process.pid)

        client = exit_stack.enter_context(contextlib.closing(start_server(blender)))
        figures = measure_small_calls(blender, client, start_server, "blender_exec", partial(client.call_tool, "look"))
        for label, peer_figure in peer_figures.items():
            print_comparison(label, peer_figure, figures[label])

        def measure_tool_ms(tool, run_count=9, **arguments):
            return measure_ms(partial(client.call_tool, tool, **arguments), run_count, 0.3)

        six_views_ms = measure_tool_ms("look", views=["front", "back", "left", "right", "top", "iso"])
        print_comparison("one image, and our six views (ms)", peer_figures[IMAGE_LABEL], six_views_ms)
        plain_view_ms = measure_tool_ms("look", views="top")
        for arguments in ({"section": "z=0"}, {"labels": True}):
            view_ms = measure_tool_ms("look", views="top", **arguments)
            print_comparison(f"a plain view, and one with {arguments} (ms)", plain_view_ms, view_ms)
        print_comparison("idle Blender (% of a core)", peer_idle_cpu, measure_idle_cpu_percent(blender.process.pid))

        client.run_script("scene = bpy.context.scene; scene.render.engine, scene.cycles.samples = 'CYCLES', 1")
        render_ms = measure_tool_ms("render", 5, path=f"{blender.home_directory}/tiny.png", percent=4, overwrite=True)
        preview_ms = measure_tool_ms("look", 5, views="camera", shading="rendered", size=77)
        print_comparison("a tiny render, and a rendered look (ms)", render_ms, preview_ms)


def measure_edit_overhead(blender, client):
    """Return Blender's time for an edit, and how much longer blender_exec takes than sending it to the add-on."""
    blender_durations = []
    direct_ms = measure_ms(lambda: blender_durations.append(blender.run_code(TIME_DIRECT_EDIT)), 21)
    exec_ms = measure_ms(partial(client.run_script, MOVE_OBJECT), 21)
    return statistics.median(blender_durations), exec_ms - direct_ms


def compare_on_many_objects(blender):
    with (
        contextlib.closing(start_official_server(blender)) as peer,
        contextlib.closing(start_server(blender)) as client,
    ):
        summary_ms = measure_ms(partial(call_any_tool, peer, "get_objects_summary"), 5, 0.3)
        for tool in ("bounds", "state"):
            tool_ms = measure_ms(partial(client.call_tool, tool))
            print_comparison(f"10,000 objects: their summary, our {tool} (ms)", summary_ms, tool_ms)
        samples = [measure_edit_overhead(blender, client) for _ in range(5)]
        blender_ms, overhead_ms = map(statistics.median, zip(*samples))
        print_comparison("10,000 objects: Blender's update and undo push, our overhead (ms)", blender_ms, overhead_ms)


def compare_bounds_with_python_loop(blender, scene_name):
    with contextlib.closing(start_server(blender)) as client:
        loop_ms = blender.run_code(TIME_PYTHON_BOUNDS)
        bounds_ms = measure_ms(partial(client.call_tool, "bounds"))
        print_comparison(f"{scene_name}: a Python loop, our bounds (ms)", loop_ms, bounds_ms)


def benchmark_peer(home_directory, display_env, _arguments):
    print("| | other | ours | ratio |\n|---|---|---|---|")
    with start_gui_blender(home_directory, display_env) as blender:
        compare_on_default_scene(blender)
    with start_gui_blender(home_directory, display_env, SCENES["10,000 objects"]) as blender:
        compare_on_many_objects(blender)
    for scene_name in ("1M vertices", "100,000 instances"):
        with start_gui_blender(home_directory, display_env, SCENES[scene_name]) as blender:
            compare_bounds_with_python_loop(blender, scene_name)


# ---- The `scripts` command ----


def measure_scripts_ms(blender, client, exec_tool, paths):
    """Return the duration of each script in an empty scene, by path. A script that fails is omitted."""
    durations = {}
    call_any_tool(client, exec_tool, code="result = {}")
    for path in paths:
        blender.apply_edit("bpy.data.batch_remove([*bpy.data.objects, *bpy.data.meshes, *bpy.data.materials])")
        with open(path, encoding="utf-8") as file, contextlib.suppress(AssertionError):
            duration_ms = measure_ms(partial(call_any_tool, client, exec_tool, code=file.read()), 1, 0.6)
            assert blender.eval_expression("len(bpy.data.objects)")
            durations[path] = duration_ms
    return durations


def benchmark_scripts(home_directory, display_env, paths):
    results = []
    for start_client, exec_tool in ((start_official_server, "execute_blender_code"), (start_server, "blender_exec")):
        with start_gui_blender(home_directory, display_env, "pass") as blender:
            with contextlib.closing(start_client(blender)) as client:
                results.append(measure_scripts_ms(blender, client, exec_tool, paths))
    common_paths = results[0].keys() & results[1].keys()
    print(f"Completed: {len(results[0])} by the official server and {len(results[1])} by ours, of {len(paths)}")
    for label, aggregate in (("median", statistics.median), ("total", sum)):
        peer_ms, own_ms = (aggregate(durations[path] for path in common_paths) for durations in results)
        print_comparison(f"{len(common_paths)} scripts, {label} (ms)", peer_ms, own_ms)


# ---- The `tools` command ----
# Each `connect_*` context manager yields `call_tool(tool, **arguments)`, which returns the result as JSON text.


@contextlib.contextmanager
def connect_stdio(blender):
    with contextlib.closing(McpClient(blender.home_directory, "--port", blender.port)) as client:
        yield lambda tool, **arguments: json.dumps(client.wait_for_job(client.call_tool(tool, **arguments)))


@contextlib.contextmanager
def connect_http(blender):
    port = find_free_port()
    options = "--port", blender.port, "--http", port, "--wait", 900
    server = McpClient(blender.home_directory, *options, BLENDER_MCP_TOKEN="bench")
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def call_tool(tool, **arguments):
        params = {"name": "blender_" + tool, "arguments": arguments}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        connection.request("POST", "/mcp", body, {"Authorization": "Bearer bench", "Content-Type": "application/json"})
        result = json.load(connection.getresponse())["result"]
        assert not result["isError"], result
        return result["content"][0]["text"]

    try:
        wait_until(lambda: f":{port}/mcp" in (server.home_directory / "server.log").read_text())
        yield call_tool
    finally:
        server.process.terminate()


@contextlib.contextmanager
def connect_session(home_directory, *options):
    """Each call runs the CLI with --session, so its time includes Python's startup."""
    session_options = "--session", f"bench-{time.time_ns()}"

    def call_tool(tool, **arguments):
        command = *session_options, "--blender", BPY_PYTHON, *options, "call", tool, json.dumps(arguments)
        completed = run_command(home_directory, *command, TMPDIR=home_directory, timeout=900)
        assert completed.returncode == 0, completed.stdout
        return completed.stdout.partition("\n")[0]

    try:
        yield call_tool
    finally:
        run_command(home_directory, *session_options, "close")


def build_workload(object_name, output_directory):
    """Return a mapping from column name to (tool, arguments). Order matters: each call sees the earlier changes."""
    image_path = f"{output_directory}/bench.png"
    model_path = f"{output_directory}/bench.stl"
    return {
        "exec": ("exec", {"code": MOVE_OBJECT}),
        "undo": ("undo", {}),
        "exec+check": ("exec", {"code": MOVE_OBJECT, "check": True}),
        "state": ("state", {}),
        "detail": ("state", {"objects": object_name}),
        "bounds": ("bounds", {}),
        "check": ("check", {}),
        "sweep": ("check", {"frames": "1-5"}),
        "print": ("check", {"objects": object_name, "purpose": "print"}),
        "game": ("check", {"objects": object_name, "purpose": "game"}),
        "audit": ("check", {"purpose": "audit"}),
        "character": ("check", {"purpose": "character"}),
        "export": ("exec", {"code": f"bpy.ops.wm.stl_export(filepath={model_path!r})"}),
        "file": ("check", {"file": model_path}),
        "look": ("look", {}),
        "aimed": ("look", {"objects": object_name}),
        "hide": ("look", {"hide": object_name}),
        "eye": ("look", {"eye": [9, -9, 9]}),
        "section": ("look", {"section": "z=0.01"}),
        "labels": ("look", {"labels": True}),
        "zoom": ("look", {"views": "front", "width": 2, "dimensions": [[0, 0, 0, 1, 0, 0]]}),
        "ghost": ("look", {"ghost": object_name}),
        "svg": ("look", {"objects": object_name, "isolate": True, "path": f"{output_directory}/{time.time_ns()}.svg"}),
        "normals": ("look", {"shading": "normals"}),
        "light": ("look", {"light": "30,40", "size": 256}),
        "rendered": ("look", {"shading": "rendered", "size": 256}),
        "render": ("render", {"path": image_path, "overwrite": True, "percent": 5}),
        "image": ("look", {"image": image_path, "views": "front"}),
        "mark": ("history", {"mark": "bench"}),
        "compare": ("history", {"compare": "bench"}),
        "model": ("exec", {"code": DRILL_BOX}),
        "own_edits": ("history", {"restore": "bench", "own_edits": True}),
        "restore": ("history", {"restore": "bench"}),
        "api": ("api", {"query": "bevel edges"}),
        "job": ("job", {}),
        "assets": ("assets", {"query": "forest"}),
        "import": ("import", {"source": "local:forest"}),
        "save": ("save", {"path": f"{output_directory}/bench.blend", "overwrite": True}),
    }


def print_workload_header():
    print("| ms | " + " | ".join(build_workload("", "")) + " | MiB |")


def run_workload(label, call_tool, output_directory):
    """Print one table row: the milliseconds of each call in the workload, then Blender's peak memory."""
    object_name = json.loads(call_tool("exec", code=GET_FIRST_MESH_NAME))["result"]
    cells = []
    for column, (tool, arguments) in build_workload(object_name, output_directory).items():
        if column == "look" and label.startswith(SCATTER_SCENE_NAMES):
            call_tool("exec", code=SIMPLIFY_INSTANCES)
        call = partial(call_tool, tool, **arguments)
        try:
            duration_ms = measure_ms(call, 1)
        except AssertionError as error:  # such as a scene that exceeds a limit of the tool
            print(f"{label}, {column}: {error}", file=sys.stderr)
            duration_ms = math.nan
        if duration_ms <= MAX_REPEATED_CALL_MS and column not in ("undo", "import", "own_edits"):
            duration_ms = measure_ms(call, 3)
        cells.append(duration_ms)
    cells.append(read_memory_mib(json.loads(call_tool("state"))["pid"], "VmHWM"))
    print(f"| {label} | " + " | ".join(f"{cell:.0f}" for cell in cells) + " |", flush=True)


def benchmark_tools(home_directory, display_env, name_filters):
    print_workload_header()
    for scene_name, scene_script in SCENES.items():
        if name_filters and not any(name_filter in scene_name for name_filter in name_filters):
            continue
        script = scene_script + ADD_CAMERA
        for interface, connect in (("stdio", connect_stdio), ("HTTP", connect_http)):
            with start_gui_blender(home_directory, display_env, script) as blender, connect(blender) as call_tool:
                run_workload(f"{scene_name}, {interface}", call_tool, home_directory)
        with connect_session(home_directory) as call_tool:
            call_tool("exec", code=build_scene_script(script))
            run_workload(f"{scene_name}, session", call_tool, home_directory)


# ---- The `files` command ----


def measure_trimesh_check_ms(path):
    """Return trimesh's time for collisions, volumes and watertightness, excluding the time to load `path`."""
    import trimesh

    scene = trimesh.load_scene(path)

    def check_scene():
        manager, _ = trimesh.collision.scene_to_collision(scene)
        manager.in_collision_internal(return_names=True)
        for mesh in scene.geometry.values():
            mesh.merge_vertices(merge_tex=True, merge_norm=True)
            _ = mesh.is_watertight, mesh.volume  # computed on access

    return measure_ms(check_scene, 1)


def compare_check_with_trimesh(call_tool, path):
    """Import `path`, and time blender_check with an empty cache and after moving each of five objects."""
    check_scene = partial(call_tool, "check")
    cold_durations = []
    for _ in range(3):
        call_tool("exec", code="bpy.data.batch_remove([obj for obj in bpy.data.objects if obj.type != 'CAMERA'])")
        call_tool("exec", code="bpy.data.orphans_purge(do_recursive=True)")
        check_scene()  # evicts the removed objects from the cache
        call_tool("import", source=path)
        cold_durations.append(measure_ms(check_scene, 1))
    warm_durations = []
    for fraction in (0, 0.2, 0.4, 0.6, 0.8):
        call_tool("exec", code=MOVE_MESH_TEMPLATE.format(fraction=fraction))
        warm_durations.append(measure_ms(check_scene, 1))
    if not path.endswith((".blend", ".fbx")):
        trimesh_ms = statistics.median(measure_trimesh_check_ms(path) for _ in range(3))
        name = os.path.basename(path)
        print_comparison(f"{name}: trimesh, our first check (ms)", trimesh_ms, statistics.median(cold_durations))
        print_comparison(f"{name}: trimesh, our check after a move (ms)", trimesh_ms, statistics.median(warm_durations))


def benchmark_files(home_directory, display_env, paths):
    print_workload_header()
    for path in map(os.path.abspath, paths):
        name = os.path.basename(path)
        with start_gui_blender(home_directory, display_env, ADD_CAMERA) as blender:
            with connect_stdio(blender) as call_tool:
                compare_check_with_trimesh(call_tool, path)
                run_workload(f"{name}, stdio", call_tool, home_directory)
            with connect_http(blender) as call_tool:
                run_workload(f"{name}, HTTP", call_tool, home_directory)
        with connect_session(home_directory, "--open", path) as call_tool:
            call_tool("exec", code=SCENE_HELPERS + ADD_CAMERA)
            run_workload(f"{name}, session", call_tool, home_directory)


def main(command="", *arguments):
    benchmarks = {
        "peer": benchmark_peer,
        "scripts": benchmark_scripts,
        "tools": benchmark_tools,
        "files": benchmark_files,
    }
    if command not in benchmarks:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as home_directory, open_display() as display_env:
        benchmarks[command](home_directory, display_env, arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
