import json
import struct
import sys

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from mvdet.errors import MvdetError
from mvdet.io import mesh_limits
from mvdet.io.meshes import declared_up, find_meshes, load_mesh
from mvdet.render.catalogue import load_catalogue

SQUARE = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"
QUAD = "f 1/1 2/2 3/3 4/4\n"


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path


def bounds(mesh):
    return torch.stack(mesh.bounds()).numpy()


def face_normals(mesh):
    a, b, c = mesh.vertices[mesh.faces].unbind(1)
    return torch.nn.functional.normalize(torch.linalg.cross(b - a, c - a), dim=1)


def agreement(mesh):
    """The least cosine between a corner's normal and its face's."""
    return (mesh.normals[mesh.faces] * face_normals(mesh)[:, None]).sum(-1).min()


def edit_glb(path, change):
    data = path.read_bytes()
    end = 20 + struct.unpack("<I", data[12:16])[0]
    header = json.loads(data[20:end])
    change(header)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 4)
    body = struct.pack("<I4s", len(text), b"JSON") + text + data[end:]
    path.write_bytes(data[:8] + struct.pack("<I", 12 + len(body)) + body)


@pytest.mark.parametrize("name", ["a.glb", "a.gltf", "a.obj", "a.ply", "a.stl", "a.off", "a.dae", "é [1], x=2.STL"])
def test_every_format_keeps_its_axes_origin_and_units(tmp_path, name):
    trimesh.creation.box(bounds=[[10, 20, 30], [110, 220, 330]]).export(tmp_path / name)
    mesh = load_mesh(tmp_path / name)
    assert bounds(mesh) == pytest.approx(np.array([[10, 20, 30], [110, 220, 330]]))
    assert mesh.faces.shape == (12, 3) and mesh.faces.dtype == torch.int64 and mesh.vertices.dtype == torch.float32
    assert mesh.part_names == ("whole",) and mesh.uv is None
    assert agreement(mesh) > 0


def test_made_up_normals_are_smooth_on_curves_and_sharp_at_creases(tmp_path):
    cylinder = trimesh.creation.cylinder(1, 2, sections=24)
    cylinder.faces[::3] = cylinder.faces[::3, ::-1]  # the winding must not matter
    cylinder.export(tmp_path / "a.stl")
    mesh = load_mesh(tmp_path / "a.stl")
    on_cap = mesh.normals[:, 2].abs() > 0.999
    radial = (mesh.normals[~on_cap, :2] * mesh.vertices[~on_cap, :2]).sum(1).abs()
    assert on_cap.any() and radial.min() > 0.998  # a flat facet would give 0.991
    assert agreement(mesh) > 0.98


def test_the_files_normals_are_kept_and_flipped_ones_follow_the_face(tmp_path):
    mesh = load_mesh(written(tmp_path / "a.obj", SQUARE + "vn 0.6 0 -0.8\nf 1//1 2//1 3//1\n"))
    assert mesh.normals.numpy() == pytest.approx(np.array([[-0.6, 0, 0.8]] * 3))


def test_degenerate_faces_and_stray_vertices_are_dropped(tmp_path):
    text = SQUARE + "v 99 99 99\nv nan 0 0\nv 2 0 0\nf 1 2 3\nf 1 1 2\nf 1 2 7\nf 1 2 6\n"
    mesh = load_mesh(written(tmp_path / "a.obj", text))
    assert len(mesh.faces) == 1 and bounds(mesh).max() == 1 and mesh.normals.isfinite().all()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("\n", "\n  "),
        lambda text: text.replace("2/2 ", "2/2 \\\n").replace("\n", "\r\n"),
        lambda text: text.replace(QUAD, "f -4 -3 -2 -1\n"),
    ],
)
def test_an_obj_quad_however_it_is_typed(tmp_path, change):
    mesh = load_mesh(written(tmp_path / "a.obj", change(SQUARE + QUAD)))
    assert len(mesh.faces) == 2 and bounds(mesh).tolist() == [[0, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize("ending", ["\r", "\r\n"])
@pytest.mark.parametrize(("suffix", "options"), [("ply", {"encoding": "ascii"}), ("stl_ascii", {}), ("off", {})])
def test_text_meshes_with_any_line_ending(tmp_path, suffix, options, ending):
    text = trimesh.creation.box().export(file_type=suffix, **options)
    text = text if isinstance(text, str) else text.decode()
    assert len(load_mesh(written(tmp_path / f"a.{suffix[:3]}", text.replace("\n", ending))).faces) == 12


def test_each_solid_of_a_text_stl_is_a_part_however_it_is_cut_into_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("mvdet.io.mesh_stl._BYTES_AT_ONCE", 100)
    facets = trimesh.creation.box().export(file_type="stl_ascii").split("\n", 1)[1].rpartition("endsolid")[0]
    text = f"solid Lid\n{facets}endsolid Lid\nSOLID Vertex base\n{facets.upper()}ENDSOLID\n"
    mesh = load_mesh(written(tmp_path / "a.stl", text))
    assert sorted(mesh.part_names) == ["Lid", "Vertex base"] and mesh.face_parts.bincount().tolist() == [12, 12]
    assert bounds(mesh).tolist() == [[-0.5] * 3, [0.5] * 3]
    with pytest.raises(MvdetError, match="three vertices"):
        load_mesh(written(tmp_path / "b.stl", text.replace("vertex", "", 1)))


def textured_square(path, **options):
    corners = np.array([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=Image.new("RGB", (4, 4), "red"))
    visual = trimesh.visual.TextureVisuals(corners[:, :2] * [1, -1] + [0, 1], material)
    trimesh.Trimesh(corners, [[0, 1, 2], [0, 2, 3]], visual=visual).export(path, **options)
    return path


def test_a_gltf_texture_transform_on_a_second_set_of_uvs(tmp_path):
    def change(header):
        # The extension's own example: the lower left quarter of the picture, turned.
        transform = {"offset": [0, 1], "rotation": np.pi / 2, "scale": [0.5, 0.5]}
        texture = header["materials"][0]["pbrMetallicRoughness"]["baseColorTexture"]
        texture.update(texCoord=1, extensions={"KHR_texture_transform": transform})
        attributes = header["meshes"][0]["primitives"][0]["attributes"]
        attributes["TEXCOORD_1"] = attributes.pop("TEXCOORD_0")

    plain = load_mesh(textured_square(tmp_path / "a.glb"))
    assert torch.equal(plain.uv, plain.vertices[:, :2])
    edit_glb(tmp_path / "a.glb", change)
    mesh = load_mesh(tmp_path / "a.glb")
    x, y, _ = mesh.vertices.T
    torch.testing.assert_close(mesh.uv, torch.stack([y / 2, 1 - x / 2], 1))


def test_draco_is_read_with_its_extra_and_named_without(tmp_path, monkeypatch):
    path = textured_square(tmp_path / "a.glb")
    edit_glb(path, lambda header: header.update(extensionsRequired=["KHR_draco_mesh_compression"]))
    with monkeypatch.context() as without, pytest.raises(MvdetError, match=r"mvdet\[draco\]"):
        without.setitem(sys.modules, "DracoPy", None)
        load_mesh(path)
    pytest.importorskip("DracoPy")
    assert b"KHR_draco" in textured_square(path, extension_draco=True).read_bytes()
    mesh = load_mesh(path)
    assert len(mesh.faces) == 2 and bounds(mesh) == pytest.approx(np.array([[0, 0, 0], [1, 1, 0]]), abs=1e-3)
    torch.testing.assert_close(mesh.uv, mesh.vertices[:, :2], atol=1e-3, rtol=0)


def test_quads_and_empty_accessors_count_before_parsing(tmp_path, monkeypatch):
    hollow = {"count": 10**9, "type": "VEC3", "componentType": 5126}
    edit_glb(textured_square(tmp_path / "a.glb"), lambda header: header["accessors"].append(hollow))
    monkeypatch.setattr(mesh_limits, "MAX_TRIANGLES", 11)
    monkeypatch.delattr(trimesh, "load_scene")
    for path, count in [(tmp_path / "a.glb", "333,333,333"), (written(tmp_path / "a.obj", SQUARE + QUAD * 6), 12)]:
        with pytest.raises(MvdetError, match=f"{count} triangles is past the limit"):
            load_mesh(path)


def test_a_z_up_file_in_inches_stands_upright_and_is_posed_in_inches(tmp_path):
    trimesh.creation.box((10, 20, 40)).export(tmp_path / "a.dae")
    text = (tmp_path / "a.dae").read_text()
    written(tmp_path / "a.dae", text.replace("<up_axis>Y_UP", '<unit name="inch" meter="0.0254"/><up_axis>Z_UP'))
    shapes = load_catalogue(tmp_path).shapes
    assert (shapes.sizes[0] * shapes.radii[0]).tolist() == pytest.approx([10, 40, 20])


def test_off_with_its_header_glued_to_the_counts(tmp_path):
    assert len(load_mesh(written(tmp_path / "a.off", "OFF4 1 0\n0 0 0\n1 0 0\n1 1 0\n0 1 0\n4 0 1 2 3\n")).faces) == 2


def test_obj_textures_by_windows_paths_are_found_shared_and_upright(tmp_path):
    (tmp_path / "textures").mkdir()
    Image.new("RGB", (4, 4), "red").save(tmp_path / "textures" / "red paint.png")
    Image.new("L", (2, 2), 7).save(tmp_path / "grey.png")
    materials = (
        "newmtl a\nKd 0.5 0.5 0.5\nmap_Kd C:\\Users\\me\\Red Paint.PNG\n"
        "newmtl b\nNs 900\nmap_Kd -s 1 1 1 .\\textures\\red paint.png\nnewmtl c\nmap_Kd grey.png\n"
    )
    written(tmp_path / "a.mtl", materials)
    groups = f"g door\nusemtl a\n{QUAD}usemtl b\n{QUAD}g roof\nusemtl c\n{QUAD}"
    mesh = load_mesh(written(tmp_path / "a.obj", f"mtllib a.mtl\n{SQUARE}{groups}"))
    assert sorted(mesh.part_names) == ["door", "roof"]
    door = mesh.face_parts == mesh.part_names.index("door")
    first, second = (mesh.materials[index] for index in mesh.face_materials[door].unique())
    assert first.texture is second.texture and first.texture[:, 0, 0].tolist() == [255, 0, 0]
    assert first.colour.tolist() == second.colour.tolist() == [1, 1, 1, 1]
    assert mesh.materials[mesh.face_materials[~door][0]].texture.unique().tolist() == [7]
    assert torch.equal(mesh.uv, torch.stack([mesh.vertices[:, 0], 1 - mesh.vertices[:, 1]], 1))


def test_a_missing_texture_is_named_and_the_srgb_colour_stands_in(tmp_path, caplog):
    written(tmp_path / "a.mtl", "newmtl a\nKd 0.5 0 1\nd 0.25\nmap_Kd model://car/paint.png\n")
    mesh = load_mesh(written(tmp_path / "a.obj", f"mtllib a.mtl\n{SQUARE}usemtl a\n{QUAD}"))
    assert "paint.png is missing" in caplog.text
    assert mesh.materials[0].colour.tolist() == pytest.approx([0.214, 0, 1, 0.25], abs=0.005)


def test_a_damaged_texture_is_named(tmp_path, caplog):
    (tmp_path / "paint.png").write_bytes(b"")
    written(tmp_path / "a.mtl", "newmtl a\nmap_Kd paint.png\n")
    mesh = load_mesh(written(tmp_path / "a.obj", f"mtllib a.mtl\n{SQUARE}usemtl a\n{QUAD}"))
    assert "paint.png is damaged" in caplog.text and mesh.materials[0].texture is None


@pytest.mark.parametrize(
    ("name", "kind", "linear"), [("a.ply", "vertex", 0.216), ("a.ply", "face", 0.216), ("a.glb", "vertex", 0.502)]
)
def test_vertex_and_face_colours_become_linear(tmp_path, name, kind, linear):
    box = trimesh.creation.box()
    setattr(box.visual, f"{kind}_colors", [128, 0, 255, 255])
    box.export(tmp_path / name)
    mesh = load_mesh(tmp_path / name)
    assert (mesh.colours * mesh.materials[0].colour[:3]).mean(0).tolist() == pytest.approx([linear, 0, 1], abs=0.002)


@pytest.mark.parametrize(
    ("extra", "opacity"),
    [
        ({"alphaMode": "OPAQUE"}, 1),
        ({"alphaMode": "BLEND"}, 0.4),
        ({"extensions": {"KHR_materials_transmission": {"transmissionFactor": 1}}}, 0.3),
    ],
)
def test_gltf_colour_is_linear_and_glass_is_see_through(tmp_path, extra, opacity):
    box = trimesh.creation.box()
    box.visual = trimesh.visual.TextureVisuals(
        material=trimesh.visual.material.PBRMaterial(baseColorFactor=[0.2, 0.4, 0.6, 0.4], roughnessFactor=0.25)
    )
    box.export(tmp_path / "a.glb")
    edit_glb(tmp_path / "a.glb", lambda header: header["materials"][0].update(extra))
    (material,) = load_mesh(tmp_path / "a.glb").materials
    assert material.colour.tolist() == pytest.approx([0.2, 0.4, 0.6, opacity], abs=0.003) and material.gloss == 0.75


def test_nested_mirrored_instances_are_placed_and_named(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(trimesh.creation.box(), node_name="left", geom_name="wheel")
    scene.graph.update("axle", matrix=trimesh.transformations.translation_matrix([10, 0, 0]))
    scene.graph.update("right", "axle", matrix=np.diag([-2.0, 1, 1, 1]), geometry="wheel")
    scene.export(tmp_path / "a.glb")
    mesh = load_mesh(tmp_path / "a.glb")
    right = mesh.faces[mesh.face_parts == mesh.part_names.index("right")]
    assert mesh.vertices[right][..., 0].unique().tolist() == [9, 11] and len(mesh.faces) == 24
    assert ((mesh.vertices[right] - torch.tensor([10, 0, 0])) * mesh.normals[right]).sum(-1).min() > 0
    assert agreement(mesh) > 0.99


def step_assembly(unit):
    """One tetrahedron of side 10, placed twice, 100 apart in z."""
    lines = []

    def add(text):
        lines.append(f"#{len(lines) + 1}={text};")
        return f"#{len(lines)}"

    def vector(kind, values):
        return add(f"{kind}('',({','.join(f'{value:.6f}' for value in values)}))")

    def frame(origin, normal=(0, 0, 1), along=(1, 0, 0)):
        axes = vector("CARTESIAN_POINT", origin), vector("DIRECTION", normal), vector("DIRECTION", along)
        return add(f"AXIS2_PLACEMENT_3D('',{','.join(axes)})")

    def product(name, representation):
        item = add(f"PRODUCT('{name}','{name}','',({add(f'PRODUCT_CONTEXT({blank},{application},{blank})')}))")
        version = add(f"PRODUCT_DEFINITION_FORMATION('','',{item})")
        stage = add(f"PRODUCT_DEFINITION_CONTEXT('part definition',{application},'design')")
        definition = add(f"PRODUCT_DEFINITION('design','',{version},{stage})")
        shape = add(f"PRODUCT_DEFINITION_SHAPE('','',{definition})")
        add(f"SHAPE_DEFINITION_REPRESENTATION({shape},{representation})")
        return definition

    blank, application = "''", add("APPLICATION_CONTEXT('automotive design')")
    length = add("(LENGTH_UNIT() NAMED_UNIT(*) SI_UNIT(.MILLI.,.METRE.))")
    if unit == "inch":
        measure = add(f"LENGTH_MEASURE_WITH_UNIT(LENGTH_MEASURE(25.4),{length})")
        dimensions = add("DIMENSIONAL_EXPONENTS(1.,0.,0.,0.,0.,0.,0.)")
        length = add(f"(CONVERSION_BASED_UNIT('INCH',{measure}) LENGTH_UNIT() NAMED_UNIT({dimensions}))")
    angle = add("(NAMED_UNIT(*) PLANE_ANGLE_UNIT() SI_UNIT($,.RADIAN.))")
    units = f"GLOBAL_UNIT_ASSIGNED_CONTEXT(({length},{angle}))"
    context = add(f"(GEOMETRIC_REPRESENTATION_CONTEXT(3) {units} REPRESENTATION_CONTEXT('',''))")
    corners = np.array([[0, 0, 0], [10, 0, 0], [0, 10, 0], [0, 0, 10]])
    points, faces = [vector("CARTESIAN_POINT", corner) for corner in corners], []
    for face in ([0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]):
        a, b, c = corners[face]
        loop = add(f"POLY_LOOP('',({','.join(points[index] for index in face)}))")
        bound, plane = (
            add(f"FACE_OUTER_BOUND('',{loop},.T.)"),
            add(f"PLANE('',{frame(a, np.cross(b - a, c - a), b - a)})"),
        )
        faces.append(add(f"FACE_SURFACE('',({bound}),{plane},.T.)"))
    shell = add(f"CLOSED_SHELL('',({','.join(faces)}))")
    solid, origin, places = add(f"FACETED_BREP('',{shell})"), frame([0, 0, 0]), [frame([0, 0, z]) for z in (0, 100)]
    part = add(f"FACETED_BREP_SHAPE_REPRESENTATION('',({origin},{solid}),{context})")
    whole = add(f"SHAPE_REPRESENTATION('',({','.join(places)}),{context})")
    child, parent = product("spike", part), product("pair", whole)
    for name, place in zip(("lower", "upper"), places, strict=True):
        use = add(f"NEXT_ASSEMBLY_USAGE_OCCURRENCE('{name}','{name}','',{parent},{child},$)")
        move = add(f"ITEM_DEFINED_TRANSFORMATION('','',{origin},{place})")
        link = add(
            f"(REPRESENTATION_RELATIONSHIP('','',{part},{whole}) "
            f"REPRESENTATION_RELATIONSHIP_WITH_TRANSFORMATION({move}) SHAPE_REPRESENTATION_RELATIONSHIP())"
        )
        add(f"CONTEXT_DEPENDENT_SHAPE_REPRESENTATION({link},{add(f'PRODUCT_DEFINITION_SHAPE({blank},{blank},{use})')})")
    header = "FILE_DESCRIPTION((''),'2;1');FILE_NAME('','',(''),(''),'','','');FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));"
    return "\n".join(["ISO-10303-21;HEADER;", header, "ENDSEC;DATA;", *lines, "ENDSEC;END-ISO-10303-21;\n"])


@pytest.mark.parametrize("unit", ["millimetre", "inch"])
def test_a_step_assembly_keeps_its_units_and_parts(tmp_path, unit):
    pytest.importorskip("cascadio")
    mesh = load_mesh(written(tmp_path / "pair.STEP", step_assembly(unit)))
    assert bounds(mesh) == pytest.approx(np.array([[0, 0, 0], [10, 10, 110]]), abs=1e-3)
    assert len(mesh.faces) == 8 and sorted(mesh.part_names) == ["lower", "upper"]


@pytest.mark.parametrize("suffix", ["glb", "gltf", "obj", "ply", "stl", "off", "dae", "step", "fbx"])
@pytest.mark.parametrize("content", ["", "not a mesh\n"])
def test_a_broken_file_is_named_in_one_line(tmp_path, suffix, content):
    with pytest.raises(MvdetError, match=rf"^[^\n]*broken\.{suffix}: [^\n]*$"):
        load_mesh(written(tmp_path / f"broken.{suffix}", content))


def test_gltf_faults_name_their_cause(tmp_path):
    for name in ("a.gltf", "a.glb"):
        trimesh.creation.box().export(tmp_path / name)
    for buffer in tmp_path.glob("*.bin"):
        buffer.unlink()
    edit_glb(tmp_path / "a.glb", lambda header: header.update(extensionsRequired=["EXT_meshopt_compression"]))
    for name, cause in [("a.gltf", r"\.bin, is missing"), ("a.glb", "meshopt")]:
        with pytest.raises(MvdetError, match=cause):
            load_mesh(tmp_path / name)


@pytest.mark.parametrize("suffix", ["glb", "obj", "ply", "stl", "off", "dae"])
def test_too_many_triangles_are_refused_before_parsing(tmp_path, monkeypatch, suffix):
    trimesh.creation.box().export(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(mesh_limits, "MAX_TRIANGLES", 11)
    monkeypatch.delattr(trimesh, "load_scene")
    with pytest.raises(MvdetError, match="12 triangles is past the limit"):
        load_mesh(tmp_path / f"a.{suffix}")


def test_classes_come_from_folders_and_loose_files(tmp_path):
    for name in ("car/a.glb", "car/deep/b.OBJ", "car/b.mtl", "Car /c.ply", "mug.stl", "cup.stl", "._mug.stl"):
        written(tmp_path / name, "")
    assert {name: len(files) for name, files in find_meshes(tmp_path).items()} == {"Car": 3, "cup": 1, "mug": 1}
    assert {name: len(files) for name, files in find_meshes(tmp_path, "cups").items()} == {"Car": 3, "cups": 2}
    assert find_meshes(tmp_path / "mug.stl") == {"mug": [tmp_path / "mug.stl"]}
    with pytest.raises(MvdetError, match="no such mesh"):
        find_meshes(tmp_path / "bus")


def test_declared_up(tmp_path):
    dae = written(tmp_path / "a.dae", "<COLLADA><asset><up_axis>Z_UP</up_axis></asset></COLLADA>")
    assert [declared_up(path) for path in (dae, "a.GLB", "a.obj", "a.step")] == ["z", "y", None, None]


def test_meshes_from_other_tools(benchmark_data):
    files = [file for group in find_meshes(benchmark_data / "files" / "meshes").values() for file in group]
    meshes = {file.stem: load_mesh(file) for file in files}
    assert len(meshes) == 12 and all(agreement(mesh) > -1e-3 for mesh in meshes.values())
    textures = {name: sum(m.texture is not None for m in mesh.materials) for name, mesh in meshes.items()}
    assert (textures["spider"], textures["pickup"], textures["hatchback"]) == (4, 2, 0)
    assert len(meshes["CesiumMilkTruck"].faces) == 3624  # both axles
