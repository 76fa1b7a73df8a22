"""Tell whether detectors differ by more than the choice of test images explains.

  giou-rcnn compare instances_val2017.json l1/detections.json giou/detections.json

Each later set of detections is compared with the first, in AP and AP75 under IoU and GIoU. The 95% intervals
come from a paired bootstrap over images. They do not cover the training seed.
"""

import argparse
from pathlib import Path

from giou_rcnn.cli.evaluate import DETECTIONS_HELP, add_scoring_arguments, read_truth
from giou_rcnn.errors import UserError
from giou_rcnn.files import as_json
from giou_rcnn.outputs import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_arguments(parser)
    parser.add_argument("baseline", type=Path, metavar="A", help=f"the baseline: {DETECTIONS_HELP}")
    parser.add_argument("others", type=Path, nargs="+", metavar="B", help="what to compare with it")
    parser.add_argument("--resamples", type=int, default=1000, metavar="N", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the resampling (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    from giou_rcnn.data.detections import read_detections
    from giou_rcnn.metrics import compare, format_differences, match
    from giou_rcnn.metrics.summary import protocol_entry

    paths = [args.baseline, *args.others]
    if repeated := [path for path in paths if paths.count(path) > 1]:
        raise UserError(f"{repeated[0]} is given twice")
    dataset = read_truth(args, "compare", paths)
    runs = {
        str(path): match(dataset, read_detections(path, dataset), args.protocol, args.max_detections)
        for path in paths
    }
    differences = compare(runs, args.resamples, args.seed)
    protocol = protocol_entry(runs[str(args.baseline)])
    print(format_differences(differences, protocol))
    if args.json:
        settings = {"protocol": protocol, "resamples": args.resamples, "seed": args.seed}
        with output_file(args.json, "compare") as stream:
            stream.write(as_json({**settings, "differences": differences}))
