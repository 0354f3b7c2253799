"""The manual's commands and snippets, run on small files of the names that it uses, with their budgets cut."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mvdet.commands.main import main
from mvdet.feature_maps.learned.settings import LearnedSettings
from mvdet.feature_maps.settings import FeatureMapSettings, SearchSettings
from mvdet.io.photos import find_photos
from mvdet.pipelines import train

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_BENCHMARK_DATA = ("results.md", "experiments.md")
TESTED_ELSEWHERE = ("conventions.md", "synthesis.md")
CUTS = {"synth": ["count=2"], "backgrounds": ["samples=300", "words=4"], "demo": ["--cfg", "job"]}


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(block):
    """Each one's arguments, and whether it needs a launcher or several processes."""
    for line in block.replace("\\\n", " ").splitlines():
        if found := re.search(r"\bmvdet ([a-z]+ [^#;]*)", line):
            yield shlex.split(re.sub(r"\$\w+", "0", found[1])), found.start() > 0 or "trainer.devices" in line


@pytest.fixture(scope="module")
def files(cad_folder, labelled_photos, quick_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name, source in {"meshes": cad_folder, "SET": labelled_photos, "model": quick_model}.items():
        shutil.copytree(source, folder / name)
    for name in ("photos", "holiday"):
        (folder / name).mkdir()
        shutil.copy(find_photos(labelled_photos)[0], folder / name)
    shutil.copy(find_photos(labelled_photos)[0], folder / "street.jpg")
    cars = [f"data.cad={cad_folder / 'car.ply'}", "views.elevation=[0,5]", "views.roll=[0,0]", "views.azimuth=[0,180]"]
    cars += ["scene.neighbours=0", "scene.occluders=0", "scene.halved=0"]
    scene = ["scene.width=160", "scene.height=128", "scene.groups=1", "scene.object_size=[0.6,0.7]", "count=4"]
    assert main(["synth", *cars, *scene, f"out={folder / 'cars'}"]) == 0
    assert main(["synth", *cars, *scene, "format=voc", f"out={folder / 'VOC2007'}"]) == 0
    names = "\n".join(file.stem for file in (folder / "VOC2007/Annotations").iterdir())
    (folder / "VOC2007/ImageSets/Main/val.txt").write_text(names)
    fit = [
        "potemkin_fit.steps=0",
        "potemkin_fit.views=[[0,0],[45,0],[90,0],[135,0],[180,0]]",
        "potemkin_fit.cache=null",
    ]
    assert main(["train", "method=potemkin", cars[0], *fit, f"out={folder / 'car_model'}"]) == 0
    return folder


@pytest.fixture
def small_budgets(monkeypatch):
    whole, search = train.train, SearchSettings(levels=[112], zoom=56, second_looks=2, pose_looks=1)
    budget = {"close_scenes": 4, "wide_scenes": 0, "steps": 2, "width": 8, "batch_patches": 64}
    budget["close"] = replace(LearnedSettings().close, width=56, height=56)

    def cut(settings):
        return whole(
            replace(
                settings,
                feature_maps=FeatureMapSettings(learned=LearnedSettings(**budget), search=search, atlas_views=9),
                dense=replace(settings.dense, search=search, **budget),
                potemkin_fit=replace(settings.potemkin_fit, steps=0, cache=None),
                mix=replace(settings.mix, held_out=1),
            )
        )

    monkeypatch.setattr(train, "train", cut)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_page_runs(page, files, small_budgets, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    for language, block in blocks(page):
        if language == "python" and page.name not in TESTED_ELSEWHERE:
            if named := re.match(r"# (\w+\.py)", block):
                Path(named[1]).write_text(block)
                continue
            for out in re.findall(r'out="(\w+)"', block):
                shutil.rmtree(out, ignore_errors=True)
            exec(block, {})
        for arguments, launched in commands(block) if language == "sh" else ():
            only_composed = launched or page.name in ON_BENCHMARK_DATA
            extra = ["--cfg", "job"] if only_composed else ["overwrite=true", *CUTS.get(arguments[0], [])]
            assert main([*arguments, *extra]) == 0, arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings]
