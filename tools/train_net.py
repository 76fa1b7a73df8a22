#!/usr/bin/env python
"""Detectron2's usual entry point: the same as `giou-rcnn train`."""

import sys

from giou_rcnn.cli import program

if __name__ == "__main__":
    sys.exit(program("train"))
