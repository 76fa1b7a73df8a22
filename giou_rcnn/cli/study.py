"""Train every loss with every seed, and report whether the losses differ on your data.

examples:
  giou-rcnn study --config-file GIoU/finetune/faster_rcnn_R_50_FPN_giou.yaml \\
      --train train.json --val val.json --losses smooth_l1 iou giou --seeds 3 --output studies/first
  giou-rcnn study --output studies/first                  go on after an interruption
  giou-rcnn study --output studies/first --seeds 5        add two seeds
  giou-rcnn study --output studies/first --report-only    rebuild study.json and report.html
"""

import argparse
import shlex
from pathlib import Path

from giou_rcnn.cli.train import add_training_arguments, overrides_of, share_of
from giou_rcnn.data.reading import with_split
from giou_rcnn.errors import UserError
from giou_rcnn.outputs import Record, locked
from giou_rcnn.plugin.registration import register


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_arguments(parser)
    parser.add_argument("--test", metavar="PATH", help="other labels, to confirm the loss that wins on --val")
    parser.add_argument(
        "--losses",
        action="extend",
        nargs="+",
        default=[],
        metavar="LOSS",
        help="the baseline, then its rivals; giou:5 sets a weight (default: smooth_l1 or mse, iou, giou)",
    )
    parser.add_argument("--seeds", type=int, metavar="N", help="runs of each loss (default: 3)")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="the study's folder")
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at once (default: one on each GPU)")
    parser.add_argument("--num-gpus", type=int, metavar="N", help="GPUs for each run (default: 1)")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--print-commands", action="store_true", help="print a line for each unfinished run; train nothing"
    )
    instead.add_argument("--report-only", action="store_true", help="report on the saved runs; train nothing")


def run(args: argparse.Namespace) -> None:
    register()
    from giou_rcnn.report.page import REPORT_FILE
    from giou_rcnn.study.findings import collect_findings
    from giou_rcnn.study.plan import read_plan, write_study
    from giou_rcnn.study.planning import Request, prepare_study, reopen_study
    from giou_rcnn.study.report import write_report
    from giou_rcnn.study.runner import carry_out, divide_machine
    from giou_rcnn.study.table import format_findings

    losses, overrides = tuple(args.losses), overrides_of(args)
    request = Request(
        args.output,
        args.config_file,
        overrides,
        args.test and with_split(args.test, "test"),
        losses,
        args.seeds,
        args.num_gpus,
        share_of(args),
    )
    earlier = read_plan(args.output)
    if args.report_only and request == Request(args.output):
        study = reopen_study(args.output)
    else:
        study = prepare_study(request, trains_here=not (args.print_commands or args.report_only))
    if args.report_only and earlier and earlier.extent != study.plan.extent:
        raise UserError("--report-only cannot add seeds, losses or a test set, since it runs nothing")
    record = Record(study.output, "study")
    if not earlier:  # a study.json is its own record
        record.refuse_foreign([REPORT_FILE])
    if args.print_commands:
        if study.plan != earlier:
            write_study(study.output, study.plan)
        for commands in filter(None, (run.remaining_commands() for run in study.runs)):
            print(" && ".join(map(shlex.join, commands)))
        return

    failures = []
    if not args.report_only:
        slots = divide_machine(study.device, args.jobs, study.plan.gpus_per_run)
        with locked(study.output):
            write_study(study.output, study.plan)
            failures = carry_out(study.runs, slots)
    if not failures or any(run.status() != "unfinished" for run in study.runs):
        findings = collect_findings(study)
        write_study(study.output, study.plan, findings)
        print(format_findings(findings))
        record.add({REPORT_FILE} - record.entries().keys())
        print(f"\nReport: {write_report(study, findings)}")
    if failures:
        raise UserError("\n".join(failures))
