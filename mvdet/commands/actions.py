"""Each command's call into the library, and what it tells the user. Each imports only what it needs."""

from typing import Any

from mvdet.io.skipping import noting_skips

SOME_SKIPPED = 3


def train(settings: Any) -> int:
    from mvdet.pipelines.train import train

    with noting_skips() as skipped:
        print(f"The {'results are' if settings.study.name else 'model is'} in {train(settings)}")
    return SOME_SKIPPED if skipped else 0


def detect(settings: Any) -> int:
    from mvdet.pipelines.detect import detect

    result = detect(settings)
    return _report(f"Photos: {result.photos}, detections: {result.detections}", result)


def synth(settings: Any) -> int:
    from mvdet.pipelines.synthesis.run import synthesise

    result = synthesise(settings)
    return _report(f"Pictures: {result.pictures}, objects: {result.objects}", result)


def _report(figures: str, result: Any) -> int:
    where = f"See {result.path}" if result.published else f"The last shard to finish publishes {result.path}"
    print(f"{figures}, skipped: {len(result.skipped)}. {where}")
    # torchrun would end the other shards as soon as this one failed.
    return SOME_SKIPPED if result.skipped and result.published else 0


def demo(settings: Any) -> int:
    from mvdet.evaluation.tables import format_metrics
    from mvdet.pipelines.demo import demo

    print(format_metrics(demo(settings)))
    print(f"The pictures are in {settings.out}")
    return 0


def backgrounds(settings: Any) -> int:
    from mvdet.pipelines.backgrounds import fit_backgrounds

    with noting_skips() as skipped:
        print(f"Use them with feature_maps.statistics={fit_backgrounds(settings)}")
    return SOME_SKIPPED if skipped else 0
