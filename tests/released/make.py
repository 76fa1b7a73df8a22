"""Write the archive that tests/test_released.py reads, with the release whose Python runs this script."""

import contextlib
import io
import json
import shlex
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pycocotools.mask
import torch

import giou_rcnn
from giou_rcnn.cli import main
from giou_rcnn.data.synthetic import generate_shapes

sys.path.insert(0, str(Path(__file__).parent.parent))
import tiny

FOLDER = Path("/tmp/released")  # the runs record it
FASTER, MASK = (f"GIoU/finetune/{name}_rcnn_R_50_FPN_giou.yaml" for name in ("faster", "mask"))
STOP_AFTER = 38
tiny.NARROW |= {
    # Half as wide again, for a small archive.
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "SOLVER.MAX_ITER": STOP_AFTER + 2,
    "SOLVER.STEPS": (STOP_AFTER + 1,),
    "TEST.EVAL_PERIOD": 0,
}


def make_data():
    generate_shapes(FOLDER / "data", "train", 6, seed=1, size=64)
    val = generate_shapes(FOLDER / "data", "val", 3, seed=2, size=64)
    labels = json.loads(val.read_text())
    first = labels["annotations"][0]
    [rle] = pycocotools.mask.frPyObjects(first["segmentation"], 64, 64)
    first["segmentation"] = rle | {"counts": rle["counts"].decode()}
    val.with_name("val_rle.json").write_text(json.dumps(labels))


def arguments(config, val):
    settings = {key: value for key, value in tiny.NARROW.items() if key != "SEED"}
    data = ["--train", f"{FOLDER}/data/train.json", "--val", f"{FOLDER}/data/{val}.json"]
    return ["--config-file", config, *data, *tiny.words(settings), "MODEL.WEIGHTS", f"{FOLDER}/backbone.pth"]


def interrupt(command):
    from giou_rcnn.engine.trainer import Trainer

    step = Trainer.step

    def signalled(trainer, passes, stop_signal):
        if trainer.steps == STOP_AFTER - 1:
            signal.raise_signal(stop_signal := signal.SIGTERM)
        return step(trainer, passes, stop_signal)

    with mock.patch.object(Trainer, "step", signalled), contextlib.suppress(SystemExit):
        main(command)


def record(name, run):
    """The run's predictions, and if it is unfinished, the weights that it ends with."""
    found = giou_rcnn.Predictor(run, 0.0)(FOLDER / "data/val/0001.png")
    fields = {field: getattr(found, field) for field in ("boxes", "scores", "classes", "masks")}
    np.savez(FOLDER / f"expected/{name}.npz", **{k: v for k, v in fields.items() if v is not None})
    if not (run / "model_final.pth").exists():
        copy = shutil.copytree(run, FOLDER / "copy")
        assert main(["train", "--resume", "OUTPUT_DIR", str(copy)]) == 0
        torch.save({"model": tiny.weights_of(copy / "model_final.pth")}, FOLDER / f"expected/{name}.pth")
        shutil.rmtree(copy)


def anonymous(member):
    if "tfevents" in member.name:  # named after the host
        return None
    member.uname = member.gname = ""
    return member


def make(archive):
    (FOLDER / "expected").mkdir(parents=True)
    giou_rcnn.register()
    make_data()
    tiny.save_backbone(FOLDER / "backbone.pth")
    commands = {}
    for name, config, val in (
        ("finished", FASTER, "val"),
        ("polygon", MASK, "val"),
        ("bitmask", MASK, "val_rle"),
    ):
        commands[name] = ["train", *arguments(config, val), "SEED", "1", "OUTPUT_DIR", f"{FOLDER}/{name}"]
        (main if name == "finished" else interrupt)(commands[name])
        record(name, FOLDER / name)
    (FOLDER / "commands.json").write_text(json.dumps(commands))

    study = ["study", "--losses", "l1", "giou", "--seeds", "1", "--output", f"{FOLDER}/study"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*study, "--print-commands", *arguments(MASK, "val_rle")]) == 0
    first, second = (shlex.split(line)[3:] for line in printed.getvalue().splitlines())
    assert main(first) == 0
    interrupt(second)
    record("study", Path(second[-1]))

    (FOLDER / "backbone.pth").unlink()
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        tar.add(FOLDER, ".", filter=anonymous)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    make(sys.argv[1])
