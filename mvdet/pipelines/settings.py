"""Where the training data is, and which of it to use."""

from dataclasses import dataclass, field

from mvdet.errors import MvdetError
from mvdet.render.catalogue import Catalogue, load_catalogue


@dataclass(frozen=True)
class DataSettings:
    cad: str | None = None
    """A mesh or a folder. Each sub-folder is a class, and so is each loose mesh."""
    name: str | None = None
    """Makes the loose meshes one class of this name."""
    up: str | None = None
    """The meshes' upward axis (`y`, `z`, `-x`, …). Left out: what the file declares, else `y`."""
    front: str | None = None
    """The axis that the meshes face. Left out: `z`, or `-y` where `z` is up."""
    align: bool = True
    """Whether a mesh that clearly lies otherwise than the rest of its class is turned to match them."""
    axes: list[str] = field(default_factory=list)
    """`FILE:UP:FRONT` for single meshes, such as `stool.obj:z:-y`. Alignment leaves these as they are."""
    backgrounds: str | None = None
    """Photos that show none of the classes."""
    unlabelled: str | None = None
    """Photos without labels, to adapt to."""
    photos: str | None = None
    """A labelled set."""
    images: str | None = None
    """The set's photos, where they lie elsewhere."""
    split: str | None = None
    classes: list[str] | None = None
    instances: list[str] | None = None
    shots: int | None = None
    """This many photos are drawn for each class, by `seed`."""
    azimuths: list[float] | None = None
    """Only objects within 20° of one of these are examples."""
    validation: str | None = None
    """The split of `photos` to validate on. Left out: held-out photos or scenes."""

    def catalogue(self) -> Catalogue:
        """The classes of `cad`, read and turned into the object frame."""
        if self.cad is None:
            raise MvdetError("there are no meshes to read: give data.cad=FOLDER")
        return load_catalogue(self.cad, self.name, self.up, self.front, self.classes, self.axes, self.align)
