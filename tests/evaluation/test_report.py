import json
import re
from dataclasses import replace

import pytest
import torch

from mvdet.commands.evaluate import EvalSettings, run
from mvdet.errors import MvdetError
from mvdet.evaluation.drawing import PALETTE, contact_sheet, draw_detections
from mvdet.evaluation.tables import format_metrics
from mvdet.io.detections import write_detections
from mvdet.io.outputs import output_folder
from mvdet.io.photos import write_picture
from mvdet.io.records import Detection
from mvdet.pipelines.evaluate import evaluate

NAME = '<b>"R&D" 車</b>'
CORNERS = tuple((40.0 + 40 * (n >> 2) + 80 * (n & 1), 90.0 - 40 * (n >> 1 & 1)) for n in range(8))
BOXED = Detection("<i>.png", 1, NAME, 1, 0.9, (10, 30, 180, 80), azimuth=180, box3d=CORNERS)


@pytest.fixture
def job(tmp_path):
    write_picture(tmp_path / "set/<i>.png", torch.rand(3, 120, 200))
    truth = {
        "images": [{"id": 1, "file_name": "<i>.png"}, {"id": 2, "file_name": "lost.png"}],
        "categories": [{"id": 1, "name": NAME}, {"id": 2, "name": "mean"}],
        "annotations": [
            {"image_id": image, "category_id": category, "bbox": BOXED.bbox, "azimuth": 0}
            for image, category in [(1, 1), (2, 1), (1, 2)]
        ],
    }
    (tmp_path / "set/labels.json").write_text(json.dumps(truth))
    with output_folder(tmp_path / "result") as folder:
        write_detections(folder / "detections.json", [BOXED, BOXED])
    return tmp_path / "result/detections.json", tmp_path / "set"


def test_the_report_is_whole_and_names_stay_text(job, tmp_path):
    metrics = evaluate(*job, out=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "out/metrics.json").read_text()) == metrics
    assert "&lt;b&gt;&#34;R&amp;D&#34; 車" in page and "<i>" not in page
    assert [source[:16] for source in re.findall(r'src="([^"]*)', page)] == ["data:image/jpeg;"] * 2
    assert all(text in page for text in ("<polyline", "AP lost", "Flips", "photo not readable", "azimuth 180°"))
    assert re.search(rf"{re.escape(NAME)} +2 +0\.545", format_metrics(metrics))


def test_a_confused_class_is_named_as_text(job, tmp_path):
    write_detections(job[0], [replace(BOXED, category="mean", file_name="lost.png")] * 3)
    evaluate(*job, out=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert page.count("confusion with &lt;b&gt;") == 1 and '<b>"R' not in page


def test_the_command_prints_the_table(job, capsys):
    assert run(EvalSettings(*map(str, job))) == 0
    assert "0.545" in capsys.readouterr().out


def test_classes_come_from_the_argument_then_the_run_then_the_detections(job):
    def scored(**options):
        return list(evaluate(job[0].parent, job[1], **options)["detection"]["classes"])

    assert scored() == [NAME]
    job[0].with_name("run.json").write_text(json.dumps({"classes": [NAME, "mean"]}))
    assert scored() == [NAME, "mean"]
    assert scored(classes=["MEAN"]) == ["MEAN"]


def test_the_report_never_replaces_the_detections(job):
    with pytest.raises(MvdetError, match="remove the input"):
        evaluate(*job, out=job[0].parent, overwrite=True)
    assert job[0].is_file()


def test_only_the_front_face_is_tinted():
    picture = torch.zeros(3, 120, 200, dtype=torch.uint8)
    drawn = draw_detections(picture, [BOXED])
    assert drawn[:, 70, 140].any() and not drawn[:, 70, 60].any() and not picture.any()
    assert torch.cosine_similarity(drawn[:, 70, 140].float(), torch.tensor(PALETTE[0]).float(), 0) > 0.99
    assert torch.equal(draw_detections(picture, []), picture)


@pytest.mark.parametrize("size", [(1, 1), (30, 2000)])
def test_boxes_far_outside_any_picture(size):
    wild = Detection("", 1, "two\nlines", 0, 0.5, (-1e5, 1e5, 0, 0), box3d=((1e12, -1e12),) * 8)
    assert draw_detections(torch.zeros(3, *size), [wild, BOXED]).shape == (3, *size)


def test_a_contact_sheet_holds_every_picture():
    pictures = torch.tensor([0.2, 0.4, 0.6])[:, None, None, None].expand(3, 3, 20, 30)
    sheet = contact_sheet(pictures, ["a", "a caption too long to fit", "two\nlines"], columns=2)
    assert sheet.dtype == torch.uint8 and sheet.shape[2] == 2 * 34 + 4
    assert all((sheet[0] == level).sum() >= 600 for level in (51, 102, 153))
    assert contact_sheet(pictures[:0], []).shape[0] == 3
