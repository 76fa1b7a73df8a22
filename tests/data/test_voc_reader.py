import re

import pytest
from PIL import Image

from giou_rcnn.data import read_dataset
from giou_rcnn.errors import UserError

XML = """<annotation><filename>old name.jpg</filename><size><width>80</width><height>60</height></size>
<object><name>zebra</name><bndbox><xmin>11</xmin><ymin>21</ymin><xmax>40.5</xmax><ymax>50</ymax></bndbox>
<part><name>head</name><bndbox><xmin>12</xmin><ymin>22</ymin><xmax>19</xmax><ymax>29</ymax></bndbox></part>
</object><object><name> ant </name><difficult>1</difficult>
<bndbox><xmin>1</xmin><xmax>80</xmax><ymin>1</ymin><ymax>60</ymax></bndbox></object></annotation>"""
NORMALISED = re.sub(r"(?<=min>|max>)[\d.]+", lambda number: str(float(number[0]) / 80), XML)


@pytest.fixture
def devkit(tmp_path, pixels):
    def write(xml=XML, split="my photo", root="set"):
        for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
            (tmp_path / root / folder).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / root / "JPEGImages/my photo.png")
        (tmp_path / root / "Annotations/my photo.xml").write_text(xml)
        (tmp_path / root / "ImageSets/Main/test.txt").write_text(split)
        return tmp_path / root / "ImageSets/Main/test.txt"

    return write


@pytest.mark.parametrize(
    "split", ["my photo", "\ufeffmy photo\r\n\r\n", "my photo -1\n", "data\\my photo.png\n"]
)
def test_a_devkit_reads_alike_by_split_root_or_folder(devkit, split):
    path = devkit(split=split)
    root = path.parents[2]
    for dataset in map(read_dataset, (path, root, root / "Annotations")):
        assert (dataset.image_ids, dataset.class_names) == (["my photo"], ["ant", "zebra"])
        assert dataset.image_files == [str(root / "JPEGImages/my photo.png")]
        assert dataset.boxes.tolist() == [[10, 20, 30.5, 30], [0, 0, 80, 60]]
        assert (dataset.class_index.tolist(), dataset.difficult.tolist()) == ([1, 0], [False, True])
        assert dataset.trainable.all()
        assert (dataset.protocol, dataset.problems) == ("voc", [])


def test_the_filename_tag_finds_an_image_beside_its_xml(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "old name.jpg")
    (tmp_path / "1.xml").write_text(XML.replace(">80</width>", ">0</width>"))
    assert read_dataset(tmp_path).image_sizes.tolist() == [[60, 80]]


@pytest.mark.parametrize(
    ("xml", "split", "cause"),
    [
        (XML[:-5], "my photo", r"my photo\.xml: not valid XML"),
        (XML.replace("40.5", "40,5"), "my photo", r"my photo\.xml: object 1: <xmax> is '40,5'"),
        (XML.replace(" ant ", ""), "my photo", "object 2: has no <name>"),
        (NORMALISED, "my photo", "normalised.*object 1 of my photo"),
        (XML, "my photo\nother", "1 of 2 ids have no XML file.*'other'"),
        (XML, "my photo\nmy photo", "duplicate image ids: my photo"),
        (XML, "\n", "lists no images"),
    ],
    ids=range(7),
)
def test_bad_labels_are_refused_with_the_record(devkit, xml, split, cause):
    with pytest.raises(UserError, match=cause):
        read_dataset(devkit(xml, split))


def test_a_test_split_with_withheld_labels_is_unlabelled(devkit):
    dataset = read_dataset(devkit(split="my photo\nother", root="VOC2012"), check_images=False)
    assert (dataset.labelled, dataset.format, len(dataset.class_names)) == (False, "VOC2012", 20)
