"""Add Detectron2, which is not on PyPI, to the environment that this command runs in.

It takes the Python files of conda-forge's Detectron2 0.6, and mends them for today's torch. They serve a CPU
and a GPU alike. A Detectron2 that you installed yourself is kept.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    from giou_rcnn.plugin.detectron2_install import install

    print(install())
