"""What a model keeps of the classes that are one exact part: a mesh and an atlas."""

from collections.abc import Mapping
from dataclasses import fields

import torch
from torch import Tensor, nn

from mvdet.feature_maps.compare.atlas import Atlas
from mvdet.feature_maps.compare.meshes import mesh_of, mesh_tensors, simplified
from mvdet.render.bank import MeshBank
from mvdet.render.catalogue import Catalogue


class Parts(nn.Module):
    """Built from the tensors of its own `state_dict`."""

    numbers: Tensor
    """(C,) each class's part, or -1"""
    upright: Tensor
    """() whether the parts roll so little that the votes can be trusted with their pose"""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, values in tensors.items():
            self.register_buffer(name, values)
        prefixes = [f"mesh{number}_" for number in range(len(self.atlas.means))]
        meshes = [{k.removeprefix(p): values for k, values in tensors.items() if k.startswith(p)} for p in prefixes]
        # Packing checks every index, so a damaged model is refused here and never reaches a kernel.
        self._bank = MeshBank.pack([mesh_of(mesh) for mesh in meshes])

    @classmethod
    def of(cls, catalogue: Catalogue, atlas: Atlas, upright: bool) -> "Parts":
        numbers, meshes = torch.full((len(catalogue.names),), -1), catalogue.exact_parts
        numbers[catalogue.shapes.labels[meshes]] = torch.arange(len(meshes))
        tensors = {"numbers": numbers, "upright": torch.tensor(upright), **vars(atlas)}
        for number, index in enumerate(meshes):
            tensors |= {f"mesh{number}_{k}": x for k, x in mesh_tensors(simplified(catalogue.meshes[index])).items()}
        return cls(tensors)

    @property
    def atlas(self) -> Atlas:
        return Atlas(*(self.get_buffer(item.name) for item in fields(Atlas)))

    @property
    def bank(self) -> MeshBank:
        self._bank = self._bank.to(self.numbers.device)
        return self._bank
