"""Shots of rendered scenes."""

from functools import lru_cache

import torch

from mvdet.detectors.data.batch import Batch
from mvdet.detectors.data.shots import Shot
from mvdet.detectors.data.workload import set_job_compilation
from mvdet.render.draws import Draws
from mvdet.render.layout import SceneSettings
from mvdet.render.scenes import SceneMaker

LIKE_PHOTOS = SceneSettings(width=512, height=384, object_size=[0.25, 0.9], empty=0.1)
CACHED_BATCH_COUNT = 4


class SceneShots:
    """`count` scenes, which follow from the `Draws` key `key` and are rendered on demand, `batch_size` at a time."""

    def __init__(self, maker: SceneMaker, count: int, key: tuple[int, ...], batch_size: int = 1) -> None:
        self.maker = maker
        self.count = count
        self.key = key
        self.batch_size = batch_size
        self._get_batch = lru_cache(CACHED_BATCH_COUNT)(self._render_batch)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Shot:
        if not 0 <= index < self.count:
            raise IndexError(index)
        batch_index, row = divmod(index, self.batch_size)
        return self._get_batch(batch_index)[row]

    def _render_batch(self, batch_index: int) -> list[Shot]:
        scene_count = min(self.batch_size, self.count - batch_index * self.batch_size)
        with set_job_compilation(self.count, LIKE_PHOTOS):
            batch = Batch.of(self.maker(scene_count, LIKE_PHOTOS, Draws(*self.key, batch_index)))
        return [batch.shot(row).to(torch.device("cpu")) for row in range(scene_count)]
