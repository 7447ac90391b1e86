"""Script fragments that several test modules share."""

CREATE_ASSET_FILES = """
import os
def save_image(name, pixels, width, **options):
    image = bpy.data.images.new(name, width, len(pixels) // width, **options)
    image.pixels = [channel for pixel in pixels for channel in (*pixel, 1)]
    image.file_format = 'HDR' if options else 'PNG'
    image.save(filepath='./' + name)
save_image('stripes_diff_1k.png', [(1, 0, 0)] * 32 + [(0, 0, 1)] * 32, 64)
save_image('stripes_rough_1k.png', [(0.9, 0.9, 0.9)], 1); save_image('stripes_nor_gl_1k.png', [(0.5, 0.5, 1)], 1)
save_image('dusk.hdr', [(0, 0, 2)] * 32, 8, float_buffer=True)
crate = add_box('Crate', ((1, 1, 1), (1.5, 2, 3)), color=(1, 0, 0))
ops = bpy.ops
ops.export_scene.gltf(filepath='crate.glb')
ops.export_scene.gltf(filepath=os.path.abspath('crate.gltf'), export_format='GLTF_SEPARATE')
ops.wm.obj_export(filepath='crate.obj'); ops.wm.stl_export(filepath='crate.stl')
ops.wm.ply_export(filepath='crate.ply')
ops.export_scene.fbx(filepath='crate.fbx'); ops.wm.usd_export(filepath='crate.usdc')
collection = bpy.data.collections.new('crate_01'); collection.objects.link(crate)
collection.asset_mark(); collection.asset_data.tags.new('timber')
ops.wm.save_as_mainfile(filepath='crate.blend', copy=True)
"""
LIGHT_ENERGY = "bpy.data.lights['Light'].energy"
KILL_BLENDER = "import os; os.kill(os.getpid(), 9)"
ADD_CONE = "bpy.ops.mesh.primitive_cone_add()"
BIND_CUBE = "cube = bpy.data.objects['Cube']\n"


def build_move_script(x):
    return f"# Move to {x}\nbpy.data.objects['Cube'].location.x = {x}"


ADD_CONE_AND_MARKER = "bpy.ops.mesh.primitive_cone_add(); open(args['mark'], 'w').close()\n"
INFINITE_LOOP = ADD_CONE_AND_MARKER + "import time\nwhile True:\n    try: time.sleep(0.01)\n    except: pass"
WAIT_FOR_MARKER_REMOVAL = ADD_CONE_AND_MARKER + "import os\nwhile os.path.exists(args['mark']): pass\n'through'"
ADD_OBJECT = "bpy.context.scene.collection.objects.link(bpy.data.objects.new('UserWork', None))"
SAVE_SCRIPT = "bpy.ops.wm.save_mainfile()"
MOVE_LIGHT = "bpy.data.objects['Light'].location.x = 1"
LIGHT_X = "bpy.data.objects['Light'].location.x"
MEASURE_VOLUME = "bm = bmesh.new(); bm.from_mesh(bpy.data.meshes['Cube']); bm.calc_volume()"
