"""Copy to the host only what a writer needs of a batch of scenes."""

from collections.abc import Iterator

import numpy as np

from mvdet.io.writers.base import EncodedSample, Writer
from mvdet.io.writers.bop import BopWriter
from mvdet.io.writers.rle import encode_masks, find_runs
from mvdet.pipelines.synthesis.bop_geometry import compute_geometry
from mvdet.pipelines.synthesis.cad_scenes import CadScenes, compute_instance_maps
from mvdet.pipelines.synthesis.jpeg import download_images
from mvdet.pipelines.synthesis.streams import copy_to_host
from mvdet.render.scenes import Scenes


def download_scenes(source: CadScenes, scenes: Scenes, writer: Writer, with_parts: bool) -> Iterator[EncodedSample]:
    """Do the device's work at once, and return an iterator that does the host's, on any thread.

    Args:
        source: What rendered `scenes`.
        scenes: B scenes on any device. The iterator holds no reference to them.
        writer: Decides which full-size maps are copied.
        with_parts: Whether part masks are encoded.
    """
    image_count, height, width = scenes.slots.shape
    labels = source.annotate(scenes)
    runs = find_runs(scenes.slots, scenes.parts)
    instance_maps = np.empty((image_count, 0, 0), np.int16)
    if writer.requires_instance_map:
        instance_maps = copy_to_host(compute_instance_maps(scenes)).numpy()
    geometries = compute_geometry(source, scenes, labels.spans) if isinstance(writer, BopWriter) else None
    images = download_images(scenes.images, writer.quality)

    def encode_samples() -> Iterator[EncodedSample]:
        part_names = labels.part_names if with_parts else [()] * len(labels.part_names)
        masks = encode_masks(runs, labels.is_annotated.numpy(), part_names)
        for index, span in enumerate(labels.spans):
            yield EncodedSample(
                image=images[index],
                size=(width, height),
                annotations=tuple(labels.annotations[span]),
                masks=masks[span],
                instance_map=instance_maps[index],
                camera=labels.cameras[index],
                geometry=geometries[index] if geometries else None,
            )

    return encode_samples()
