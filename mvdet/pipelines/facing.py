"""The contact sheet that shows which way training took each mesh to face."""

from pathlib import Path

import torch

from mvdet.evaluation.drawing import contact_sheet
from mvdet.geometry.camera import intrinsics
from mvdet.geometry.viewpoint import view_to_rotation
from mvdet.io.photos import write_picture
from mvdet.render.bank import MeshBank
from mvdet.render.catalogue import Catalogue
from mvdet.render.renderer import render
from mvdet.utils.compilation import set_compilation

VIEWS = {"front": (0.0, 10.0, 0.0), "facing left": (90.0, 10.0, 0.0)}
SIDE = 160
PER_SHEET = 120
PLAIN, REMARKED = (0.92, 0.92, 0.92), (1.0, 0.85, 0.5)


def write_facing_sheets(catalogue: Catalogue, folder: Path, bank: MeshBank | None = None) -> None:
    """Write meshes.jpg, and meshes-2.jpg and so on for a large catalogue. Rotated and doubtful meshes are on amber.

    Args:
        bank: Starts with the catalogue's meshes. Passing it saves packing them again, and renders on its device.
    """
    bank = bank or MeshBank.pack(catalogue.meshes)
    for page, first in enumerate(range(0, len(catalogue.meshes), PER_SHEET), 1):
        meshes = catalogue.meshes[first : first + PER_SHEET]
        index = torch.arange(len(meshes)).repeat_interleave(len(VIEWS))
        rotation = view_to_rotation(torch.tensor(list(VIEWS.values()))).repeat(len(meshes), 1, 1)
        camera = intrinsics(torch.full((len(index),), 2.4 * SIDE), torch.tensor([SIDE / 2, SIDE / 2]))
        position = torch.tensor([0.0, 0.0, 5.0]).expand(len(index), 3)
        mesh_indices, rotation, position, camera = (
            tensor.to(bank.device) for tensor in (first + index, rotation, position, camera)
        )
        with set_compilation(False):
            shot = render(bank, mesh_indices, rotation, position, camera, (SIDE, SIDE))
        remarks = [catalogue.remarks.get(number) for number in range(first, first + len(meshes))]
        captions = [
            f"{view}: {mesh.name}" + (f"\n{remark}" if remark else "")
            for mesh, remark in zip(meshes, remarks, strict=True)
            for view in VIEWS
        ]
        behind = torch.tensor([REMARKED if remark else PLAIN for remark in remarks])[index, :, None, None]
        sheet = contact_sheet(shot.over(behind.to(bank.device)).cpu(), captions, 12)
        write_picture(folder / ("meshes.jpg" if page == 1 else f"meshes-{page}.jpg"), sheet)
