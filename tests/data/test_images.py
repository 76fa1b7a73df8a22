import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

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


@pytest.mark.parametrize(
    ("name", "dtype", "black", "white"),
    [
        ("grey.png", np.uint16, 0, 1023),
        ("colour.png", np.uint16, 0, 4095),
        ("colour.tif", np.uint16, 0, 1023),
        ("heat.png", np.uint16, 29000, 31000),
        ("float.tif", np.float32, 0, 1),
        ("depth.tif", np.float32, -3, 40),
    ],
)
def test_the_range_of_deep_images_comes_from_the_whole_set(
    coco, save, tmp_path, pixels, name, dtype, black, white
):
    import cv2

    pixels = pixels if "colour" in name else pixels[..., :1]
    for image, brightness in zip(coco["images"], (1, 0.2), strict=True):
        image["file_name"] = f"{brightness}{name}"
        values = black + pixels[..., ::-1] / 255 * brightness * (white - black)
        cv2.imwrite(str(tmp_path / image["file_name"]), (values + 0.5 * (dtype == np.uint16)).astype(dtype))
    dataset = read_dataset(save(coco))
    assert dataset.pixel_range == (black, white)
    for index, brightness in enumerate((1, 0.2)):
        assert np.abs(read_dataset_image(dataset, index) - brightness * pixels).max() < 0.7


def test_floats_that_overshoot_one_are_not_dark(pixels):
    assert np.abs(read_image(pixels / 255 * 1.01) - pixels.astype(int)).max() <= 3


def exif_with(tag, kind, count, value):
    entries = [(0x0112, 3, 1, 6), (tag, kind, count, value)]
    return (
        b"Exif\0\0II*\0\x08\0\0\0\x02\0"
        + b"".join(struct.pack("<HHII", *entry) for entry in entries)
        + bytes(4)
    )


@pytest.mark.parametrize("entry", [(0x011A, 2, 3, 0x3237), (0x0131, 3, 1, 7), (0x0128, 2, 2, 0x32)])
def test_a_mistyped_exif_tag_does_not_stop_an_image_from_being_turned(tmp_path, pixels, entry):
    Image.fromarray(pixels).save(tmp_path / "clean.jpg")
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif_with(*entry))
    np.testing.assert_array_equal(
        read_image(tmp_path / "a.jpg"), np.rot90(read_image(tmp_path / "clean.jpg"), -1)
    )


def test_a_jpeg_whose_exif_resolution_is_out_of_reach_opens(tmp_path, pixels):
    entries = struct.pack("<HHIIHHII", 0x011A, 10, 2, 0x37, 0x0128, 3, 1, 2)
    Image.fromarray(pixels).save(
        tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    )
    assert read_image(tmp_path / "a.jpg").shape == pixels.shape


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(tmp_path, pixels, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(path := tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(Image.open(path)))


def test_heic_opens_and_further_pages_are_named(coco, save, tmp_path, pixels):
    Image.new("RGB", (80, 60), (200, 50, 20)).save(tmp_path / "IMG.HEIC")
    Image.fromarray(pixels).save(
        tmp_path / "stack.tif", save_all=True, append_images=[Image.fromarray(pixels)]
    )
    coco["images"][0]["file_name"], coco["images"][1]["file_name"] = "IMG.HEIC", "stack.tif"
    dataset = read_dataset(save(coco))
    assert np.abs(read_dataset_image(dataset, 0) - np.array([200, 50, 20])).max() < 6
    assert "several pages" in dataset.problems[0] and "stack.tif" in dataset.problems[0]


@pytest.mark.parametrize("names", [("кот", "пёс"), ("猫", "犬")])
def test_names_in_other_scripts_can_be_told_apart(names):
    first, second = (
        draw_boxes(np.zeros((400, 400), np.uint8), [[20, 40, 80, 90]], [name], [0]) for name in names
    )
    assert first.tobytes() != second.tobytes()


def test_a_crowded_image_gets_a_legend():
    boxes = [[20 + step, 20, 60 + step, 60] for step in range(30)]
    drawn = np.asarray(
        draw_boxes(np.zeros((300, 300), np.uint8), boxes, ["cat"] * 30, [1] * 30, class_names=["", "cat"])
    )
    assert tuple(drawn[-6, 1]) == colour_of(1)


@pytest.mark.parametrize("exif", [b"Exif\0\0scribble", b"Exif\0\0II*\0"])
def test_unreadable_exif_data_is_passed_over(tmp_path, pixels, exif):
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    assert read_image(tmp_path / "a.jpg").shape == pixels.shape


@pytest.mark.parametrize(
    ("dtype", "white", "strays"),
    [("u2", 1023, [65535]), ("u2", 1023, [40000, 60000]), ("f4", 1, [-9999] * 900)],
)
def test_stray_values_do_not_darken_an_image(pixels, dtype, white, strays):
    values = (pixels / 255 * white).astype(dtype)
    values.flat[: len(strays)] = strays
    assert np.abs(read_image(values) - pixels.astype(int))[10:].max() <= 1
