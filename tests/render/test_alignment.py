import pytest
import torch
import trimesh

from mvdet.commands.main import main
from mvdet.errors import MvdetError
from mvdet.geometry.sphere import spread_directions
from mvdet.io.mesh_record import Mesh
from mvdet.io.photos import read_photo
from mvdet.pipelines.facing import write_facing_sheets
from mvdet.pipelines.settings import DataSettings
from mvdet.render.alignment import TURNS, misfits
from mvdet.render.axes import axis_names, object_axes
from mvdet.render.catalogue import normalise
from mvdet.render.shapes.builtin import make_shape

WRONG = {"on its side": ("x", "z"), "upside down": ("-y", "z"), "facing away": ("y", "-z"), "Z up": ("z", "-y")}


def chairs(folder, *axes):
    """Writes one chair for each (up, front), as a file with those axes."""
    (folder / "Chair").mkdir()
    for seed, (up, front) in enumerate(axes):
        mesh = make_shape("chair", seed).moved(object_axes(up, front).T, torch.zeros(3))
        trimesh.Trimesh(mesh.vertices.numpy(), mesh.faces.numpy()).export(folder / f"Chair/椅 {seed}.ply")
    return str(folder)


def upright(catalogue):
    truths = [normalise(make_shape("chair", seed))[0] for seed in range(len(catalogue.meshes))]
    reaches = [[(m.vertices @ spread_directions(32).T).amax(0) for m in group] for group in (catalogue.meshes, truths)]
    return [torch.allclose(ours, true, atol=1e-3) for ours, true in zip(*reaches, strict=True)]


@pytest.mark.parametrize("case", WRONG)
def test_a_mesh_is_turned_to_match_its_class_and_named(tmp_path, caplog, case):
    catalogue = DataSettings(chairs(tmp_path, WRONG[case], *[("y", "z")] * 4)).catalogue()
    assert all(upright(catalogue)) and catalogue.remarks == {0: f"turned to {':'.join(WRONG[case])}"}
    assert "data.axes=[Chair/椅 0.ply:y:z]" in caplog.text


def test_the_sheet_marks_what_was_turned(tmp_path):
    write_facing_sheets(DataSettings(chairs(tmp_path, ("z", "-y"), *[("y", "z")] * 4)).catalogue(), tmp_path)
    red, _, blue = read_photo(tmp_path / "meshes.jpg")[:, 10].int()
    assert (red - blue)[[20, 190, 350]].gt(60).tolist() == [True, True, False]


@pytest.mark.parametrize("keys", [{"align": False}, {"axes": ["椅 0:y:z"]}, {"axes": ["chair\\椅 0.PLY:Y:+z"]}])
def test_alignment_can_be_overruled(tmp_path, keys):
    catalogue = DataSettings(chairs(tmp_path, ("z", "-y"), *[("y", "z")] * 4), **keys).catalogue()
    assert upright(catalogue) == [False, True, True, True, True] and not catalogue.remarks


def test_without_a_majority_nothing_is_turned_until_the_user_says(tmp_path, caplog):
    folder = chairs(tmp_path, ("y", "z"), ("z", "-y"))
    catalogue = DataSettings(folder).catalogue()
    assert upright(catalogue) == [True, False] and catalogue.remarks == {1: "should it be z:-y?"}
    assert "data.axes=[Chair/椅 1.ply:z:-y]" in caplog.text
    assert all(upright(DataSettings(folder, axes=["Chair/椅 1.ply:z:-y"]).catalogue()))


def test_the_majority_decides(tmp_path):
    assert all(upright(DataSettings(chairs(tmp_path, *[("y", "-z")] * 3, *[("y", "z")] * 5)).catalogue()))


def test_a_round_shape_is_stood_up_but_not_spun():
    def bottle(radius, turn):
        outline = [[0, 0], [radius, 0], [radius, 2], [0.3, 2.5], [0.3, 3.5], [0, 3.5]]
        shape = trimesh.creation.revolve(outline, sections=32)
        return normalise(Mesh(torch.tensor(shape.vertices).float(), torch.tensor(shape.faces)), turn)[0]

    standing = [bottle(0.8 + n / 20, object_axes("z", front)) for n, front in enumerate(["x", "y", "-x", "-y", "y"])]
    assert misfits(standing, [False] * 5) == []
    ((index, turn, is_clear),) = misfits([*standing, bottle(0.9, torch.eye(3))], [False] * 6)
    assert (index, turn[1].tolist(), is_clear) == (5, [0, 0, 1], True)


def test_unlike_shapes_are_not_turned():
    meshes = [normalise(make_shape("clutter", seed))[0] for seed in range(24)]
    assert not any(is_clear for *_, is_clear in misfits(meshes, [False] * 24))


def test_axis_names_read_back():
    assert all(torch.equal(object_axes(*axis_names(turn).split(":")), turn) for turn in TURNS) and len(TURNS) == 24


@pytest.mark.parametrize(
    ("entry", "cause"), [("椅 0:z", "FILE:UP:FRONT"), ("0:z:x", "no mesh"), ("椅 0:z:z", "two of")]
)
def test_a_bad_override_is_named(tmp_path, entry, cause):
    with pytest.raises(MvdetError, match=rf"data\.axes.*{cause}"):
        DataSettings(chairs(tmp_path, ("y", "z")), axes=[entry]).catalogue()


@pytest.mark.parametrize("typed", ["[a/椅 0.ply:z:-y, b=(1):x:y]", "a/椅 0.ply:z:-y"])
def test_overrides_need_no_quoting(capsys, typed):
    assert main(["synth", f"data.axes={typed}", "--cfg", "job"]) == 0
    assert "- a/椅 0.ply:z:-y\n" in capsys.readouterr().out


def test_classes_are_chosen_whatever_their_case(tmp_path):
    assert DataSettings(chairs(tmp_path, ("y", "z")), classes=[" chAIR"]).catalogue().names == ("chAIR",)


def test_no_benchmark_mesh_is_turned(benchmark_data):
    catalogue = DataSettings(str(benchmark_data / "cad")).catalogue()
    assert len(catalogue.meshes) == 70 and not any("turned" in remark for remark in catalogue.remarks.values())
