"""Keep, drop, rename and merge classes, as `--classes` says."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.ids import class_key
from giou_rcnn.data.messages import first_few
from giou_rcnn.errors import UserError

HELP = 'classes to use: "cat,dog" keeps those, "bus=car" renames or merges, and "bird=" drops'


def parse_choice(text: str) -> dict[str, str | None]:
    """Each named class's new name: None for one that is simply kept, and "" for one that is dropped."""
    choice: dict[str, str | None] = {}
    for word in chain.from_iterable(csv.reader(text.splitlines(), skipinitialspace=True)):
        old, equals, new = word.partition("=")
        if class_key(old) in choice or not old.strip():
            raise UserError(f"--classes must name each class once, but has {word!r}")
        choice[class_key(old)] = new.strip() if equals else None
    return choice


def listed_classes(text: str) -> list[str]:
    """The classes that result, in order, if the choice lists them all."""
    choice = parse_choice(text)
    names = (old if new is None else class_key(new) for old, new in choice.items())
    return list(dict.fromkeys(filter(None, names))) if None in choice.values() else []


def refuse_unknown_classes(text: str, datasets: Sequence[Dataset]) -> None:
    if any(each.class_choice == text and not each.former_classes for each in datasets):
        return  # a run's own split, whose classes were checked when it was made
    names = (
        name
        for each in datasets
        for name in [former[1] for former in each.former_classes] or each.class_names
    )
    known, choice = set(map(class_key, names)), parse_choice(text)
    if unknown := [repr(name) for name in choice if name not in known]:
        raise UserError(
            f"--classes names {first_few(unknown)}, but the labels have {first_few(sorted(known), 20)}"
        )


def with_chosen_classes(dataset: Dataset, text: str) -> Dataset:
    if dataset.class_choice == text or not (choice := parse_choice(text)):
        return dataset
    keeps_others = None not in choice.values()

    def new_name(name: str) -> str:
        chosen = choice.get(class_key(name), name if keeps_others or name in choice.values() else "")
        return name if chosen is None else chosen

    renamed = list(map(new_name, dataset.class_names))
    if not (names := list(dict.fromkeys(filter(None, renamed)))):
        raise UserError(f"--classes leaves none of the classes of {dataset.source}")
    if not keeps_others:
        order = listed_classes(text)
        names.sort(key=lambda name: order.index(class_key(name)))
    indices = [names.index(name) if name else None for name in renamed]
    renumbered = np.array([-1 if index is None else index for index in indices])[dataset.class_index]
    dropped = {"objects_of_classes_not_chosen": count} if (count := int(np.sum(renumbered < 0))) else {}
    return replace(
        dataset,
        class_names=names,
        class_choice=text,
        category_ids=[dataset.category_ids[renamed.index(name)] for name in names],
        class_index=renumbered,
        former_classes=list(zip(dataset.category_ids, dataset.class_names, indices, strict=True)),
        left_out={**dataset.left_out, **dropped},
    ).with_objects(renumbered >= 0)
