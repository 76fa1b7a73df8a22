#!/usr/bin/env python
"""Time giou_rcnn beside its peers, in one run. `benchmark.py SUITE --help` lists a suite's options."""

import argparse
import importlib
import sys

SUITES = ("training", "accuracy", "rotated", "prediction", "evaluation", "reading", "yolo_labels", "yolo")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    suite = parser.parse_args(sys.argv[1:2]).suite
    importlib.import_module(f"benchmarks.{suite}").main(sys.argv[2:])
