"""Write a data set in another format, with its images."""

import io
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats import FORMATS
from giou_rcnn.data.formats.writing import image_names, what_is_lost
from giou_rcnn.data.images import probe_image
from giou_rcnn.errors import UserError
from giou_rcnn.outputs import Record, locked

WRITABLE = [name for name, each in FORMATS.items() if each.write]


def losses_of(dataset: Dataset, format_name: str) -> list[str]:
    return what_is_lost(dataset, FORMATS[format_name].loses)


def convert(dataset: Dataset, format_name: str, folder: Path, *, with_images: bool) -> None:
    kind, names = FORMATS[format_name], image_names(dataset)
    assert kind.write
    files = dict(kind.write(dataset, names))
    images = {f"{kind.image_folder}/{name}": index for index, name in enumerate(names) if with_images}
    outputs = dict.fromkeys([*files, *images])
    inputs = {Path(each).resolve() for each in (str(dataset.source), *dataset.image_files)}
    if folder.resolve() in inputs or any((folder / name).resolve() in inputs for name in outputs):
        raise UserError(f"{folder} holds the input. Choose another --output.")
    if folder.is_file():
        raise UserError(f"{folder} is a file, but --output takes a folder.")
    if (
        with_images
        and dataset.format in ("YOLO", "LabelMe")
        and folder.resolve().is_relative_to(Path(dataset.image_folder).resolve())
    ):
        raise UserError(f"{folder} would be read as part of {dataset.source}. Choose another --output.")
    record = Record(folder, "convert")
    with locked(folder):
        record.refuse_foreign(outputs)
        # Labels that stayed from another conversion would be read as part of this one.
        if stale := [name for name in record.entries() if name not in outputs and (folder / name).exists()]:
            raise UserError(f"{folder} holds another conversion, with {stale[0]}. Choose another --output.")
        for name, index in tqdm(images.items(), "Copying", leave=False, unit="image", disable=None):
            record.write(name, _image_as_labelled(dataset, index))
        for name, content in files.items():
            record.write(name, content)


def _image_as_labelled(dataset: Dataset, index: int) -> bytes:
    """Without an EXIF turn that the labels ignore, since a format that states no size could not say so."""
    file = dataset.image_files[index]
    if list(probe_image(file, whole=False).upright_size) == dataset.image_sizes[index].tolist():
        return Path(file).read_bytes()
    with Image.open(file) as image:
        image.save(
            content := io.BytesIO(),
            image.format,
            quality="keep" if image.format == "JPEG" else 100,
            exif=b"",
            xmp=b"",
        )
    return content.getvalue()
