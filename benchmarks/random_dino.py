"""A plugin for `mvdet train`: DINOv2 with random weights, which need no download and change no timing."""

from mvdet.features.dino import Dino


class RandomDino(Dino, name="random_dino"):
    def fetch_weights(self) -> None:
        self.backbone.init_weights()
