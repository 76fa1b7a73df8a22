import numpy as np
import pytest
from PIL import Image

from giou_rcnn.data import read_dataset
from giou_rcnn.data.images import read_dataset_image, read_image
from giou_rcnn.drawing import colour_of, draw_boxes
from giou_rcnn.errors import UserError


@pytest.mark.parametrize("name", ["L.png", "LA.png", "P.png", "RGBA.png", "CMYK.tif", "16.png", "16.tif"])
def test_every_mode_gives_the_same_pixels(tmp_path, pixels, name):
    grey, mode = pixels[..., 0], name.split(".")[0]
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "16" else Image.fromarray(grey)
    image = image if mode == "16" else image.convert(mode)
    image.save(tmp_path / name)
    for source in (tmp_path / name, image):
        np.testing.assert_array_equal(read_image(source), np.dstack([grey] * 3), strict=True)


def test_arrays_of_each_type_give_the_same_pixels(pixels):
    with_alpha = np.dstack([pixels, pixels[..., 0]])
    for array in (pixels / 255, pixels.astype(int), pixels.astype(np.uint16) * 257, with_alpha):
        np.testing.assert_array_equal(read_image(array), pixels, strict=True)
    for array in (pixels.transpose(2, 0, 1), pixels - 128.0, pixels * np.nan):
        with pytest.raises(UserError, match="image array"):
            read_image(array)


@pytest.mark.parametrize(("labels_are_upright", "words"), [(True, "turned as"), (False, "is ignored")])
def test_exif_is_followed_unless_the_stated_size_rules_it_out(
    coco, save, tmp_path, pixels, labels_are_upright, words
):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    stored = np.rot90(pixels) if labels_are_upright else pixels
    Image.fromarray(stored).save(tmp_path / "a.jpg", "PNG", exif=exif)
    dataset = read_dataset(save(coco))
    assert words in dataset.problems[0]
    np.testing.assert_array_equal(read_dataset_image(dataset, 0), pixels)
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg"), np.rot90(stored, -1))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
def test_a_truncated_image_is_named_and_a_padded_one_accepted(coco, save, tmp_path, pixels, kind):
    path = tmp_path / "b.jpg"
    Image.fromarray(pixels).save(path, kind)
    whole = path.read_bytes()
    path.write_bytes(whole + b"camera trailer")
    assert read_dataset(save(coco)).problems == []
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match=r"b\.jpg: cannot be read.*truncated"):
        read_dataset(save(coco))


def test_a_dim_16_bit_image_is_named(coco, save, tmp_path, pixels):
    Image.fromarray(pixels[..., 0].astype(np.uint16)).save(tmp_path / "a.jpg", "PNG")
    assert "nearly black" in read_dataset(save(coco)).problems[0]


@pytest.mark.parametrize("side", [13_300, 50_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(UserError, match=r"huge\.pgm: is over the limit"):
        read_image(tmp_path / "huge.pgm")


def test_drawing_marks_the_box_and_mask_and_leaves_the_rest():
    image = np.zeros((100, 100, 3), np.uint8)
    boxes = [[20, 40, 80, 90], [np.nan] * 4, [50, 50, 10, 10]]
    masks = [[[30, 50, 50, 50, 50, 80, 30, 80]], None, np.zeros((100, 100), bool)]
    drawn = np.asarray(draw_boxes(image, boxes, ["cat", "", "x"], [3, 0, 1], masks))
    assert tuple(drawn[60, 20]) == tuple(drawn[89, 60]) == colour_of(3)
    np.testing.assert_allclose(drawn[65, 40], np.multiply(colour_of(3), 0.4), atol=1)
    assert drawn[30:40, 20:35].any()  # the label
    assert not (drawn[65, 65].any() or drawn[90:].any() or image.any())
