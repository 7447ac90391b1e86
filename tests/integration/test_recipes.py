"""The scripts in tests/recipes."""

import configparser
import json
import math
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from pytest import approx
from support.paths import TESTS_DIRECTORY
from support.scenes import BOX_SCENE_PRELUDE, CLEAR_SCENE, build_scene_script

pytestmark = pytest.mark.version_independent
RECIPE_DIRECTORY = TESTS_DIRECTORY / "recipes"
VALIDATOR_SCRIPT = """
const fs = require('fs'), path = require('path'), file = process.argv[1];
const readBytes = uri => new Uint8Array(fs.readFileSync(path.resolve(path.dirname(file), decodeURIComponent(uri))));
require('gltf-validator').validateBytes(readBytes(file), {externalResourceFunction: async uri => readBytes(uri)})
    .then(report => console.log(JSON.stringify(report)));
"""
ADD_MODEL = """
add_box('Hull', ((-1, -1, -1), (1, 1, 1))); bpy.ops.mesh.primitive_uv_sphere_add()
glass = bpy.context.object.active_material = bpy.data.materials.new('Glass'); tree = glass.node_tree
texture, normal_map = tree.nodes.new('ShaderNodeTexImage'), tree.nodes.new('ShaderNodeNormalMap')
texture.image = bpy.data.images.new('Bumps', 4, 4, is_data=True)
texture.image.pixels = (0.5, 0.8, 1, 1) * 16; texture.image.pack()
tree.links.new(texture.outputs[0], normal_map.inputs['Color'])
tree.links.new(normal_map.outputs[0], tree.nodes['Principled BSDF'].inputs['Normal'])
"""


def validate_gltf(path):
    """Return the report of the Khronos glTF validator for `path`."""
    probe_command = ["node", "-e", "require('gltf-validator')"]
    if not shutil.which("node") or subprocess.run(probe_command, capture_output=True).returncode:
        pytest.skip("needs node, with gltf-validator in NODE_PATH")
    return json.loads(subprocess.check_output(["node", "-e", VALIDATOR_SCRIPT, path]))


def test_model_recipe_exports_lods_collision_and_extensions(shared_headless_client, tmp_path):
    pil_image = pytest.importorskip("PIL.Image")
    shared_headless_client.run_script(BOX_SCENE_PRELUDE + ADD_MODEL)
    recipe_arguments = {
        "name": "Dome",
        "folder": str(tmp_path),
        "objects": ["Sphere"],
        "collision": ["Hull"],
        "levels": [[1, 50], [0.25, 5]],
        "materials": {"Glass": {"ASOBO_material_glass": {"glassDeformationFactor": 0.1}}},
    }
    guids = []
    shared_headless_client.call_tool("history", mark="before export")
    for _ in range(2):
        shared_headless_client.call_tool("exec", path=str(RECIPE_DIRECTORY / "msfs_model.py"), args=recipe_arguments)
        assert shared_headless_client.call_tool("history", compare="before export")["changes"] == {}
        model_info = ElementTree.parse(tmp_path / "Dome.xml").getroot()
        guids.append(model_info.attrib["guid"])
    assert guids[0] == guids[1]
    assert [lod.get("minSize") for lod in model_info.iter("LOD")] == ["50", "5"]

    for lod, sphere_triangle_count in zip(model_info.iter("LOD"), (960, 240)):
        gltf_path = tmp_path / lod.get("ModelFile")
        report = validate_gltf(gltf_path)
        assert report["issues"]["numErrors"] == 0
        assert report["info"]["totalTriangleCount"] == sphere_triangle_count + 12
        gltf = json.loads(gltf_path.read_text())
        assert sorted(node["extensions"]["ASOBO_unique_id"]["id"] for node in gltf["nodes"]) == ["Hull", "Sphere"]
        assert {material["name"]: set(material["extensions"]) for material in gltf["materials"]} == {
            "Glass": {"ASOBO_material_glass"},
            "Collision": {"ASOBO_tags", "ASOBO_material_invisible"},
        }
    normal_map = pil_image.open(tmp_path / gltf["images"][0]["uri"])
    assert normal_map.getpixel((0, 0))[1] == 51  # green is inverted: 255 * (1 - 0.8)


def test_livery_recipe_writes_package(shared_headless_client, tmp_path):
    pil_image = pytest.importorskip("PIL.Image")
    source_image = pil_image.new("RGB", (64, 32))
    source_image.putdata([(4 * x, 8 * y, 255 * (y < 8)) for y in range(32) for x in range(64)])
    source_image.save(tmp_path / "paint.png")
    package_directory = tmp_path / "package"
    (package_directory / ".git").mkdir(parents=True)
    for hidden_name in (".DS_Store", ".git/HEAD"):
        (package_directory / hidden_name).touch()
    recipe_arguments = {
        "folder": str(package_directory),
        "title": "Sea Blue",
        "creator": "Tests",
        "base": "Asobo_A320_NEO",
        "textures": {"BODY_ALBD.PNG": str(tmp_path / "paint.png")},
    }
    shared_headless_client.call_tool("exec", path=str(RECIPE_DIRECTORY / "msfs_livery.py"), args=recipe_arguments)

    (dds_path,) = package_directory.rglob("TEXTURE.SEABLUE/BODY_ALBD.PNG.DDS")
    decoded_bytes = pil_image.open(dds_path).convert("RGB").tobytes()
    errors = [abs(actual - expected) for actual, expected in zip(decoded_bytes, source_image.tobytes())]
    assert sum(errors) / len(errors) < 4
    # The header has 128 bytes, and each block of each mip level has 8.
    assert dds_path.stat().st_size == 128 + 8 * (128 + 32 + 8 + 2 + 1 + 1 + 1)

    aircraft_config = configparser.ConfigParser()
    aircraft_config.read(dds_path.parents[1] / "aircraft.cfg")
    assert aircraft_config["FLTSIM.0"]["texture"] == '"SEABLUE"'
    assert aircraft_config["VARIATION"]["base_container"] == '"..\\Asobo_A320_NEO"'

    layout = json.loads((package_directory / "layout.json").read_text())
    content_paths = [path for path in package_directory.glob("*/**/*.*") if path.is_file()]
    expected_sizes = {path.relative_to(package_directory).as_posix(): path.stat().st_size for path in content_paths}
    assert {entry["path"]: entry["size"] for entry in layout["content"]} == expected_sizes


def run_recipe(client, recipe_name, **recipe_arguments):
    return client.call_tool("exec", path=str(RECIPE_DIRECTORY / f"{recipe_name}.py"), args=recipe_arguments)


def expect_recipe_error(client, recipe_name, **recipe_arguments):
    return client.expect_tool_error("exec", path=str(RECIPE_DIRECTORY / f"{recipe_name}.py"), args=recipe_arguments)


def test_model_recipe_converts_units_and_tags_animations(shared_headless_client, tmp_path):
    client = shared_headless_client
    script = """
        bpy.context.scene.unit_settings.scale_length = 0.01
        mast = create_box('Mast', (0, 0, 0), (20, 20, 600))
        door = create_box('Door', (100, 0, 0), (300, 200, 200), parent=mast)
        insert_keyframes(door, 'location', f11=(200, 100, 100), f61=(200, 100, 400))
        door.animation_data.action.name = 'door_open'
        bpy.ops.object.armature_add(location=(-500, 0, 0)); rig = bpy.context.object
        flag = create_box('Flag', (-500, 0, 100), (-400, 10, 150), parent=rig)
        flag.modifiers.new('Skin', 'ARMATURE').object = rig
        flag.vertex_groups.new(name='Bone').add(range(8), 1, 'REPLACE')
        insert_keyframes(rig.pose.bones[0], 'location', f1=(0, 0, 0), f25=(0, 50, 0))
        rig.animation_data.action.name = 'hoist'
    """
    client.run_script(build_scene_script(script))
    driver = {"variable": "EXIT OPEN:0", "scale": 0.5}
    recipe_arguments = {"name": "Gate", "folder": str(tmp_path), "objects": ["Door", "Flag"], "levels": [[1, 0]]}
    run_recipe(client, "msfs_model", **recipe_arguments, animations={"door_open": driver})
    assert validate_gltf(tmp_path / "Gate_LOD00.gltf")["issues"]["numErrors"] == 0
    model_info = ElementTree.parse(tmp_path / "Gate.xml").getroot()
    tags = {tag.get("name"): (tag.get("type"), tag.get("length")) for tag in model_info.findall("Animation")}
    assert tags == {"door_open": ("Sim", "50"), "hoist": ("Standard", "24")}
    (part_info,) = model_info.findall("PartInfo")
    assert part_info.findtext("Name") == "door_open"
    assert [field.text for field in part_info.find("Animation/Parameter/Sim")] == ["EXIT OPEN:0", "percent", "0.5", "0"]
    assert "door_open" in expect_recipe_error(client, "msfs_model", **recipe_arguments, animations={"dor": driver})

    import_script = "bpy.context.scene.unit_settings.scale_length = 1; bpy.ops.import_scene.gltf(filepath=args['path'])"
    client.run_script(CLEAR_SCENE + import_script, args={"path": str(tmp_path / "Gate_LOD00.gltf")})
    assert client.get_bounds("Door", frame=0) == approx([1, 0, 0, 3, 2, 2], abs=1e-4)
    assert client.get_bounds("Flag", frame=0) == approx([-5, 0, 1, -4, 0.1, 1.5], abs=1e-4)
    assert client.eval_script("bpy.data.objects['Mast'].type") == "EMPTY"
    script = """
        door = bpy.data.objects['Door']
        door.animation_data.action = next(a for a in bpy.data.actions if a.name.startswith('door_open.'))
        door.animation_data.action_slot = door.animation_data.action.slots[0]
    """
    client.run_script(script)
    assert client.get_bounds("Door", frame=50)[5] == approx(5, abs=1e-4)


def test_validation_recipe_reports_order_limits_and_missing_files(shared_headless_client, tmp_path):
    client = shared_headless_client
    client.run_script(BOX_SCENE_PRELUDE + ADD_MODEL + "texture.image.name = 'Hull bumps'")
    levels = [[1, 50], [0.5, 20], [0.25, 5]]
    run_recipe(client, "msfs_model", name="Sky dome", folder=str(tmp_path), objects=["Sphere"], levels=levels)
    gltf = json.loads((tmp_path / "Sky dome_LOD00.gltf").read_text())
    assert (gltf["buffers"][0]["uri"], gltf["images"][0]["uri"]) == ("Sky dome_LOD00.bin", "Hull bumps.png")
    assert ElementTree.parse(tmp_path / "Hull bumps.png.xml").findtext("BitmapSlot") == "MTL_BITMAP_NORMAL"

    xml_path = tmp_path / "Sky dome.xml"

    def validate(**limits):
        return run_recipe(client, "msfs_validate", model_xml=str(xml_path), **limits)["result"]

    triangle_counts = {f"Sky dome_LOD0{index}.gltf": count for index, count in enumerate((960, 480, 240))}
    assert validate() == {"triangles": triangle_counts, "problems": []}
    assert validate(max_triangles=[960, 400], max_texture_size=2)["problems"] == [
        "Sky dome_LOD01.gltf has 480 triangles, over the limit of 400",
        "Hull bumps.png is 4 x 4, over the limit of 2",
    ]
    client.run_script(
        "bpy.data.images.new('Odd', 6, 4).save(filepath=args['path'])", args={"path": str(tmp_path / "Hull bumps.png")}
    )
    for filename in ("Hull bumps.png.xml", "Sky dome_LOD00.bin", "Sky dome_LOD02.gltf"):
        (tmp_path / filename).unlink()
    lods = "".join(
        f'<LOD ModelFile="Sky dome_LOD0{index}.gltf" minSize="{size}"/>' for index, size in ((1, 20), (0, 50), (2, 5))
    )
    xml_path.write_text(f'<ModelInfo><LODS>{lods}</LODS><Animation name="spin"/></ModelInfo>')
    assert validate()["problems"] == [
        "Sky dome_LOD00.bin is missing",
        "Sky dome_LOD02.gltf is missing",
        "Sky dome_LOD00.gltf must have a smaller minSize than Sky dome_LOD01.gltf (20.0), got 50.0",
        "Sky dome_LOD00.gltf must have fewer triangles than Sky dome_LOD01.gltf (480), got 960",
        "Hull bumps.png.xml is missing, which the 2024 SDK requires",
        "Hull bumps.png is 6 x 4, which are not both powers of two",
        "No LOD has the animation spin",
    ]
    (tmp_path / "Hull bumps.png").unlink()
    assert "Hull bumps.png is missing" in validate()["problems"]


def test_room_recipe_cuts_openings(shared_headless_client):
    client = shared_headless_client
    client.run_script(CLEAR_SCENE)
    door = {"wall": "south", "offset": 0.5, "width": 0.9, "height": 2}
    window = {"wall": "east", "offset": 1, "width": 1.5, "height": 1, "sill": 0.9}
    run_recipe(client, "room", size=[4.1, 3, 2.5], origin=[10, 0, 1], openings=[door, window])
    assert client.get_bounds() == approx([9.8, -0.2, 0.8, 14.3, 3.2, 3.5], abs=1e-5)
    walls = client.call_tool("check", objects="Room Walls")["objects"]["Room Walls"]
    assert walls["volume"] == approx((4.5 * 3.4 - 4.1 * 3) * 2.5 - 0.2 * (1.8 + 1.5), abs=1e-4)
    assert client.call_tool("check").keys() == {"checked", "summary"}
    script = """
        depsgraph = bpy.context.evaluated_depsgraph_get()
        [bpy.context.scene.ray_cast(depsgraph, (11, 2, 2.5), ray)[0] for ray in ((0, -1, 0), (1, 0, 0), (0, 1, 0))]
    """
    assert client.eval_script(script) == [False, False, True]
    assert "south wall of 1 x 2.5" in expect_recipe_error(client, "room", size=[1, 3, 2.5], openings=[door])


def test_array_recipe_places_rows_circles_and_helices(shared_headless_client):
    client = shared_headless_client

    def compute_centers(**recipe_arguments):
        script = """
            parent = add('Base', None, location=(5, 5, 5), scale=(2, 2, 2))
            post = create_box('Post', (2.9, -0.1, 0), (3.1, 0.1, 1), parent=parent)
            create_box('Cap', (3.9, -0.1, 1), (4.1, 0.1, 2), parent=post)
        """
        client.run_script(build_scene_script(script))
        run_recipe(client, "array_copies", name="Post", **recipe_arguments)
        caps = "[obj for obj in bpy.data.objects if obj.name.startswith('Cap')]"
        assert client.eval_script(f"len({{cap.data for cap in {caps}}})") == 1
        return client.eval_script(f"[value for cap in {caps} for value in cap.matrix_world.translation]")

    assert compute_centers(count=3, offset=[0, 2, 0]) == approx([4, 0, 1.5, 4, 2, 1.5, 4, 4, 1.5], abs=1e-5)
    circle = [4, 0, 1.5, 1, 3, 1.5, -2, 0, 1.5, 1, -3, 1.5]
    assert compute_centers(count=4, center=[1, 0, 0]) == approx(circle, abs=1e-5)
    assert compute_centers(count=2, angle=90, offset=[0, 0, 1]) == approx([4, 0, 1.5, 0, 4, 2.5], abs=1e-5)


def test_bake_recipe_writes_maps_and_restores_scene(shared_headless_client, tmp_path):
    pil_image = pytest.importorskip("PIL.Image")
    client = shared_headless_client
    script = """
        metal = create_material('Metal', '#c86432', roughness=0.2, metallic=1)
        add('Low', create_plane_mesh(2))
        add('High', create_plane_mesh(4), rotation_euler=(radians(30), 0, 0)).data.materials.append(metal)
        create_box('Crate', (5, 0, 0), (6, 1, 1), material=metal)
    """
    client.run_script(build_scene_script(script))

    def bake(name, maps, **options):
        run_recipe(client, "bake_textures", name=name, output_directory=str(tmp_path), maps=maps, size=32, **options)
        images = [pil_image.open(tmp_path / f"{name}_{map_name}.png").convert("RGB") for map_name in maps]
        return [max(image.getcolors(1024))[1] for image in images]  # the most frequent color of each

    color, roughness = bake("Crate", ["color", "roughness"], samples=1)
    assert (color, roughness) == (approx((200, 100, 50), abs=1), approx((51, 51, 51), abs=1))
    assert bake("Low", ["normal"], samples=1) == [approx((128, 128, 255), abs=1)]
    client.call_tool("history", mark="unwrapped")
    color, normal = bake("Low", ["color", "normal"], sources=["High"], distance=1, samples=1)
    assert color == approx((200, 100, 50), abs=1)
    assert normal[2] == approx(255 * (1 + math.cos(math.radians(30))) / 2, abs=1)
    assert client.call_tool("history", compare="unwrapped")["changes"] == {}


def test_auto_rig_recipe_skins_figure(shared_headless_client):
    client = shared_headless_client
    script = """
        figure = create_cylinder('Figure', (3, 0, 0.85), (3, 0, 1.52), 0.17)
        parts = [create_cylinder('Head', (3, 0, 1.5), (3, 0, 1.8), 0.09)]
        for side in (-1, 1):
            parts.append(create_cylinder('Arm', (3, 0, 1.44), (3 + 0.9 * side, 0, 1.44), 0.05))
            parts.append(create_cylinder('Leg', (3 + 0.1 * side, 0, 0), (3 + 0.1 * side, 0, 0.9), 0.06))
        for part in parts:
            apply_boolean(figure, part, 'UNION')
        figure.data.remesh_voxel_size = 0.03
        bpy.context.view_layer.objects.active = figure
        bpy.ops.object.voxel_remesh()
    """
    client.run_script(build_scene_script(script))
    rest_bounds = client.get_bounds("Figure")
    joints = run_recipe(client, "auto_rig", name="Figure", joints={"elbow": [3.5, 0, 1.44]})["result"]
    assert joints["knee"] == approx([3.1, 0, 0.5], abs=0.02)
    assert client.get_bounds("Figure") == approx(rest_bounds, abs=1e-5)
    assert client.call_tool("check", objects="Figure Rig", purpose="character")["summary"]["weights"] == 0
    script = """
        bone = bpy.data.objects['Figure Rig'].pose.bones['forearm.R']
        pivot = Matrix.Translation(bone.head)
        bone.matrix = pivot @ Matrix.Rotation(math.pi / 2, 4, 'Z') @ pivot.inverted() @ bone.matrix
    """
    client.run_script(script)
    min_x, min_y, _, max_x, *_ = client.get_bounds("Figure")
    assert (min_x, min_y, max_x) == approx((2.45, -0.4, 3.9), abs=0.04)  # only the right forearm points forward
    assert "without an armature" in expect_recipe_error(client, "auto_rig", name="Figure")
