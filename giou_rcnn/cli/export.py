"""Write a trained model as one file that needs neither giou_rcnn nor Detectron2.

The file takes an RGB image of any size and a minimum score. It is kept only if it agrees with the live model.

examples:
  giou-rcnn export runs/first --format onnx --output model.onnx
  giou-rcnn export runs/first --format torchscript --output model.pt --check-images photo.jpg
"""

import argparse
from pathlib import Path

from giou_rcnn.cli.predict import add_model_arguments
from giou_rcnn.registration import register


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--format", choices=["onnx", "torchscript"], help="default: onnx for a .onnx file, else torchscript"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="must not exist yet")
    parser.add_argument(
        "--check-images", nargs="+", type=Path, default=[], metavar="FILE", help="also check on these"
    )


def run(args: argparse.Namespace) -> None:
    register()
    from giou_rcnn.export import Exporter

    format_name = args.format or ("onnx" if args.output.suffix.lower() == ".onnx" else "torchscript")
    exporter = Exporter(args.run, args.overrides)
    print(f"Model: {exporter.live}", flush=True)
    agreement = exporter.write(args.output, format_name, args.check_images)
    print(f"Checked against the live model: {agreement}")
    print(f"Wrote {args.output} ({args.output.stat().st_size / 1e6:,.1f} MB)")
