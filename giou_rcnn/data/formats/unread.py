"""Formats that are not read, so that their refusal can name them."""

from pathlib import Path

from giou_rcnn.data.formats.shapes import mentions
from giou_rcnn.data.locate import files_in
from giou_rcnn.errors import UserError

_TO_COCO = "Export the labels as COCO instead"
_BY_SUFFIX = {
    ".zip": "a zip archive. Unpack it, and name the labels inside",
    ".xlsx": "an Excel workbook. Save it as CSV",
    ".tfrecord": f"a TFRecord file. {_TO_COCO}",
    ".record": f"a TFRecord file. {_TO_COCO}",
    ".manifest": "a SageMaker manifest. Convert it to COCO",
    ".ndjson": "newline-delimited JSON, as Labelbox writes. Convert it to COCO",
    ".jsonl": "JSON Lines. Convert it to COCO",
}
_BY_KEY = {
    '""original_width""': "Label Studio's CSV. Export JSON instead",
    '"shape_attributes"': "the VGG Image Annotator's JSON. Choose its export as COCO",
    '"coordinates"': f"CreateML's JSON. {_TO_COCO}",
    '"classTitle"': f"Supervisely's JSON. {_TO_COCO}",
    '"label_id"': f"Datumaro's JSON. {_TO_COCO}",
}


def refuse_by_name(path: Path) -> None:
    if path.is_dir():
        for file in files_in(path, ".tfrecord"):
            refuse_by_name(file)
    elif path.is_file():
        keys = _BY_KEY if path.suffix.lower() in (".json", ".csv") else {}
        named = (keys[key] for key in keys if mentions(path, key))
        if name := _BY_SUFFIX.get(path.suffix.lower()) or next(named, None):
            raise UserError(f"{path}: is not read here, being {name}.")
