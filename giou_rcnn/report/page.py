"""A report is one file that needs no network, and names no folder of the machine that made it."""

from pathlib import Path
from typing import Any

import jinja2

REPORT_FILE = "report.html"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#7a5195", "#8c8c00")
TEMPLATES = Path(__file__).with_name("templates")


def render(template: Path, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(without_folder=without_folder, with_data_folder=with_data_folder)
    page = environment.get_template(template.name).render(values)
    return page.encode(errors="replace")  # a file's name need not be Unicode


def without_folder(value: str) -> str:
    return Path(value).name if Path(value).is_absolute() else value


def with_data_folder(labels: str) -> str:
    """`train.json` alone tells a colleague little, and a whole path tells them too much."""
    path = Path(labels)
    generic = ("annotations", "imagesets", "main", "train", "split", "")
    folder = next((parent.name for parent in path.parents if parent.name.lower() not in generic), None)
    return f"{folder} ({path.name})" if folder else path.name
