import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from tiny import FASTER, MASK

from giou_rcnn.config.shipped import find_config
from giou_rcnn.data.detections import read_detections
from giou_rcnn.metrics import evaluate


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_table_is_the_evaluators_and_the_verdict_finds_the_better_loss(study, capsys):
    study.simulate({"l1": 0.12, "iou": 0.12, "giou": 0.02})
    assert study.again("--report-only") == 0
    printed, findings = capsys.readouterr().out, study.saved["findings"]
    assert findings["complete"] and findings["verdict"]["headline"] == "giou is better than l1."
    for words in ("iou against l1: no measurable difference", "giou is better than iou", "is optimistic"):
        assert words in printed and words in study.page

    opened, measures = study.opened(), findings["scores"]["val"]["measures"]
    val = opened.datasets["val"]
    results = [evaluate(val, read_detections(run.detections("val"), val)) for run in opened.runs]
    for measure, table, metric in [
        ("bbox/AP", "bbox", "AP"),
        ("bbox_giou/AP75", "bbox_giou", "AP75"),
        ("class/star", "bbox", "AP-star"),
        ("size/small", "bbox", "APs"),
    ]:
        l1, _, giou = np.reshape([result[table][metric] for result in results], (3, 3)).mean(axis=0)
        assert measures[measure]["differences"]["giou"]["l1"]["difference"] == pytest.approx(giou - l1)
        assert f"{giou - l1:+.2f}" in study.page
        if measure.startswith("bbox"):
            assert f"{giou:.2f}" in printed and f"{giou / l1 - 1:+.1%}" in printed
    assert "size/large" not in measures


def test_the_page_is_offline_and_names_stay_text(study, tmp_path):
    name, file = "</svg><script>a</script> {{ 7*7 }} 星", '<b id="x">&amp;.png'
    for split in ("train", "val"):
        labels = json.loads((study.data / f"{split}.json").read_text())
        labels["categories"][0]["name"] = name
        for image in labels["images"]:
            renamed = f"{split}/{image['id']}{file}"
            (study.data / image["file_name"]).rename(study.data / renamed)
            image["file_name"] = renamed
        (study.data / f"{split}.json").write_text(json.dumps(labels))
    study.simulate({"l1": 0.1, "giou": 0.1}, seeds=2)
    assert study.again("--report-only") == 0

    page = Page(study.page)
    tags = [tag for tag, _ in page.elements]
    assert name in page.text and file in page.text and not {"script", "b", "link"} & set(tags)
    links = [v for _, each in page.elements for key, v in each.items() if key.endswith(("href", "src"))]
    assert all(link.startswith(("#", "data:")) for link in links)
    assert tags.count("image") == 4 and sum(link.startswith("#example") for link in links) == 8
    assert "Foreground IoU" in page.text and "No measurable difference between the losses." in page.text
    assert str(tmp_path.parent) not in study.page


def test_a_moved_study_gives_the_same_report_without_its_config_or_training_data(study, tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text(f"_BASE_: {find_config(FASTER)}")
    study.simulate({"l1": 0.1, "giou": 0.1}, seeds=1, config=config)
    assert study.again("--report-only") == 0
    before = study.page
    assert "One seed cannot tell" in before and "it is unknown" in before and "not the seed" in before

    for path in (config, study.data / "train.json", study.output / "report.html"):
        path.unlink()
    study.output = shutil.move(study.output, tmp_path / "moved")
    assert study.again("--report-only") == 0
    assert study.page == before


def test_an_unfinished_study_says_so(study, capsys):
    study.simulate({"l1": 0.1, "iou": 0.1, "giou": 0.1}, 2, leave_out=[("l1", 0), ("l1", 1), ("giou", 0)])
    assert study.again("--report-only") == 0
    printed = capsys.readouterr().out
    for words in ("Unfinished study", "3 of 6 runs are unfinished", "iou stands in as the baseline"):
        assert words in printed and words in study.page
    assert not study.saved["findings"]["complete"]


def test_a_study_with_no_finished_run_has_no_report(study, capsys):
    assert study("--print-commands") == 0
    assert study.again("--report-only") == 1 and "None of the 9 runs" in capsys.readouterr().err


def test_the_test_set_can_overturn_the_winner(study):
    study.simulate({"l1": 0.12, "giou": 0.02}, flags=f"--test {study.add_test_set()}")
    for run in study.opened().runs:
        if run.arm.name == "giou":
            run.detections("test").write_text("[]")
    assert study.again("--report-only") == 0
    verdict = study.saved["findings"]["verdict"]
    assert verdict["headline"] == "giou is worse than l1."
    assert verdict["cautions"][-1].startswith("giou has the highest AP on val")
    assert verdict["cautions"][-1].endswith("it scores 0.00, behind l1.")


def test_a_mask_model_that_finds_nothing_scores_zero(study):
    study.simulate({"l1": 0.1, "giou": 0.1}, seeds=2, config=MASK)
    for run in study.opened().runs:
        run.detections("val").write_text("[]")
    assert study.again("--report-only") == 0
    assert study.saved["findings"]["scores"]["val"]["measures"]["segm/AP"]["mean"] == {"l1": 0, "giou": 0}
    assert "Mask IoU" in study.page and "learnt next to nothing" in study.page


def test_a_class_in_few_images_gets_no_interval(study):
    study.simulate({"l1": 0.3, "giou": 0.05})
    assert study.again("--report-only") == 0
    measures = study.saved["findings"]["scores"]["val"]["measures"]
    rare = [each for name, each in measures.items() if name.startswith("class/") and each["objects"] < 5]
    assert rare and all(each["differences"]["giou"]["l1"]["low"] is None for each in rare)
    assert "too few images for an interval" in study.page
