"""How labels that the photos lack are inferred."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InferSettings:
    outlines: bool | None = None
    """Whether boxes without an outline are segmented. Left out: only for virtual views, which need them."""
    segmenter: str = "facebook/sam2.1-hiera-tiny"
    """A SAM 2 model's name or folder."""
    most_photos: int = 250
    """How many photos are segmented at most."""
    model: str | None = None
    """A trained model that gives missing viewpoints and labels `data.unlabelled`. Left out: one of the meshes."""
    cache: str | None = "~/.cache/mvdet"
    """Where outlines are kept between runs."""
