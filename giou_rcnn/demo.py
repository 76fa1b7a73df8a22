"""The whole product in miniature: generate data, fine-tune, score, and draw."""

from pathlib import Path

from PIL import Image

from giou_rcnn.checkpoint.run_folder import new_numbered_folder
from giou_rcnn.data.synthetic import generate_shapes
from giou_rcnn.engine.job import run_job
from giou_rcnn.engine.request import JobRequest
from giou_rcnn.predict.predictor import Predictor

CONFIG = "GIoU/quick_schedules/faster_rcnn_R_50_FPN_giou.yaml"
IMAGE_SIZE = 128
DRAWN_SIZE = 320
COLUMNS, ROWS = 3, 2


def run_demo(output: Path, steps: int) -> Path:
    """Work in a new folder under `output`, and return the picture's path."""
    folder = new_numbered_folder(output, "demo")
    train = generate_shapes(folder / "data", "train", 200, seed=1, size=DRAWN_SIZE)
    val = generate_shapes(folder / "data", "val", 24, seed=2, size=DRAWN_SIZE)
    overrides = {
        "DATASETS.TRAIN": (str(train),),
        "DATASETS.TEST": (str(val),),
        "OUTPUT_DIR": str(folder / "run"),
        "SEED": 0,
        "INPUT.MIN_SIZE_TRAIN": (IMAGE_SIZE,),
        "INPUT.MIN_SIZE_TEST": IMAGE_SIZE,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 64,
        "SOLVER.MAX_ITER": steps,
        "SOLVER.CHECKPOINT_PERIOD": 0,
    }
    run_job(JobRequest(CONFIG, overrides))

    predictor = Predictor(folder / "run")
    sheet = Image.new("RGB", (COLUMNS * DRAWN_SIZE, ROWS * DRAWN_SIZE))
    for place, image in enumerate(sorted((folder / "data" / "val").iterdir())[: COLUMNS * ROWS]):
        row, column = divmod(place, COLUMNS)
        sheet.paste(predictor(image).draw(), (column * DRAWN_SIZE, row * DRAWN_SIZE))
    picture = folder / "detections.png"
    sheet.save(picture)
    return picture
