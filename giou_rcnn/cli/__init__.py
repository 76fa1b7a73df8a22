"""The `giou-rcnn` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(args)`. Only the chosen one is
imported, and it imports torch inside `run`, so that help and scoring start quickly.
"""

import argparse
import gc
import importlib
import io
import sys
from collections.abc import Sequence

from giou_rcnn.cli.restart import restart_if_needed
from giou_rcnn.errors import OUR_FAULT, UserError

COMMANDS = {
    "demo": "train on generated shapes and draw the detections",
    "check": "read a labelled data set and report its classes and problems",
    "convert": "write labels in another format",
    "train": "train a model, resume a run, or score its weights",
    "evaluate": "score saved detections under IoU and GIoU",
    "compare": "tell whether sets of detections differ by more than chance",
    "study": "train with several losses and seeds, and report which wins",
    "predict": "detect objects in images with a trained model",
    "export": "save a trained model as ONNX",
    "install-detectron2": "add Detectron2, which is not on PyPI, to this environment",
}


def program(*command: str) -> int:
    """`main` for a process of our own, which may be started again."""
    arguments = [*command, *sys.argv[1:]]
    if arguments[:1] == ["train"]:
        restart_if_needed()
    space_out_full_collections()
    return main(arguments)


def space_out_full_collections() -> None:
    """By default Python walks all objects six times while torch loads, for a seventh of the start-up."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names may not fit the terminal's encoding
    overview = argparse.ArgumentParser(prog="giou-rcnn", description="Detectors trained with the GIoU loss.")
    choices = overview.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        choices.add_parser(name, help=summary, add_help=False)
    name = overview.parse_args(arguments[:1]).command

    command = importlib.import_module(f"giou_rcnn.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        prog=f"giou-rcnn {name}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    try:
        return command.run(parser.parse_intermixed_args(arguments[1:])) or 0
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        error.add_note(OUR_FAULT)
        raise
