"""Write a data set in another format, with its images."""

from pathlib import Path

from tqdm import tqdm

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats import FORMATS
from giou_rcnn.data.formats.writing import image_names, what_is_lost
from giou_rcnn.errors import UserError
from giou_rcnn.outputs import Record, locked

WRITABLE = [name for name, each in FORMATS.items() if each.write]


def losses_of(dataset: Dataset, format_name: str) -> list[str]:
    return what_is_lost(dataset, FORMATS[format_name].loses)


def convert(dataset: Dataset, format_name: str, folder: Path, *, with_images: bool) -> None:
    kind, names = FORMATS[format_name], image_names(dataset)
    assert kind.write
    files = dict(kind.write(dataset, names))
    images = {
        f"{kind.image_folder}/{name}": file
        for name, file in zip(names, dataset.image_files, strict=True)
        if with_images
    }
    inputs = {Path(each).resolve() for each in (str(dataset.source), *dataset.image_files)}
    if folder.resolve() in inputs or any((folder / name).resolve() in inputs for name in (*files, *images)):
        raise UserError(f"{folder} holds the input. Choose another --output.")
    record = Record(folder, "convert")
    with locked(folder):
        record.refuse_foreign([*files, *images])
        # Labels that stayed from another conversion would be read as part of this one.
        if stale := [
            name for name in record.entries() if name not in files | images and (folder / name).exists()
        ]:
            raise UserError(f"{folder} holds another conversion, with {stale[0]}. Choose another --output.")
        for name, file in tqdm(images.items(), "Copying", leave=False, unit="image", disable=None):
            record.write(name, Path(file).read_bytes())
        for name, content in files.items():
            record.write(name, content)
