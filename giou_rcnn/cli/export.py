"""Write a trained model as one ONNX file that needs neither giou_rcnn nor Detectron2.

The file takes an RGB image of any size and a minimum score. It is kept only if it agrees with the live model.

examples:
  giou-rcnn export runs/first --format onnx --output model.onnx
  giou-rcnn export runs/first --output model.onnx --check-images photo.jpg
"""

import argparse
from pathlib import Path

from giou_rcnn.cli.predict import add_model_arguments
from giou_rcnn.plugin.registration import register


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--format", metavar="onnx", help="the only format; a .onnx file implies it")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="must not exist yet")
    parser.add_argument(
        "--check-images", nargs="+", type=Path, default=[], metavar="FILE", help="also check on these"
    )


def run(args: argparse.Namespace) -> None:
    register()
    from giou_rcnn.export.exporter import Exporter, check_output

    check_output(args.output, args.format)
    exporter = Exporter(args.run, args.overrides, args.config_file)
    print(f"Model: {exporter.live}", flush=True)
    agreement = exporter.write(args.output, check_images=args.check_images)
    print(f"Checked against the live model: {agreement}")
    print(f"Wrote {args.output} ({args.output.stat().st_size / 1e6:,.1f} MB)")
