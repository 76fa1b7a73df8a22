"""Pair the images and classes of a detections file with the labels'. All that both state must agree."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import Id
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.identity import PathIndex, could_be_same
from giou_rcnn.data.ids import IdIndex, as_number, class_key
from giou_rcnn.data.messages import first_few
from giou_rcnn.errors import UserError

Entry = dict[str, Any]
FOREIGN = -2  # of a class that has no AP; an unknown id gives -1


def describe_image(dataset: Dataset, image: int) -> str:
    height, width = dataset.image_sizes[image]
    return f"image {dataset.image_ids[image]!r} ({dataset.image_files[image]}, {width}x{height})"


def pair_images(entries: list[Entry], dataset: Dataset) -> dict[int, Entry]:
    """The entry for each of the data set's images that has one. Names decide, if both sides have them."""
    by_id, by_path = IdIndex.of(dataset.image_ids), PathIndex(dataset.image_files)
    named = any(dataset.image_files)
    claims: dict[int, list[tuple[Any, Entry]]] = defaultdict(list)
    for entry in entries:
        closeness, images = (0, False), [by_id[entry["id"]]]
        if named and entry.get("file_name"):
            closeness, images = by_path.closest(name := str(entry["file_name"]))
            images = [image for image in images if could_be_same(name, dataset.image_files[image])]
        if len(images) > 1:
            if len({dataset.image_files[image] for image in images}) > 1 or by_id[entry["id"]] not in images:
                rivals = " or ".join(describe_image(dataset, image) for image in images[:2])
                raise UserError(f"its image {entry} could be the ground truth's {rivals}")
            images = [by_id[entry["id"]]]  # one file, which the labels list under several ids
        if images and images[0] >= 0:
            claims[images[0]].append((closeness, entry))

    paired = {}
    for image, rivals_for_it in claims.items():
        best = max(closeness for closeness, _ in rivals_for_it)
        entry, *others = (entry for closeness, entry in rivals_for_it if closeness == best)
        if others:
            raise UserError(
                f"both {entry} and {others[0]} could be the ground truth's {describe_image(dataset, image)}"
            )
        paired[image] = entry
    return paired


def turn_to_undo(entry: Entry, dataset: Dataset, image: int) -> int:
    """The EXIF turn that the detector followed and the labels did not, or 1. Other sizes are refused."""
    stated, labelled = [entry.get("height"), entry.get("width")], dataset.image_sizes[image].tolist()
    if not all(stated) or not all(labelled) or list(map(as_number, stated)) == labelled:
        return 1
    if stated[::-1] == labelled and entry.get("orientation") in range(5, 9):
        return entry["orientation"]
    raise UserError(
        f"its image {entry} has another size than the ground truth's {describe_image(dataset, image)}"
    )


def classes_by_id(dataset: Dataset) -> IdIndex:
    former = [(own, FOREIGN if index is None else index) for own, _, index in dataset.former_classes]
    return IdIndex([*former, *IdIndex.of(dataset.category_ids).items()])


def _classes_by_name(dataset: Dataset) -> dict[str, int]:
    former = {
        class_key(name): FOREIGN if index is None else index for _, name, index in dataset.former_classes
    }
    return former | {class_key(name): index for index, name in enumerate(dataset.class_names)}


def pair_classes(entries: list[Entry], dataset: Dataset) -> IdIndex:
    """A class that the ground truth lacks gets FOREIGN."""
    if not entries or any("name" not in entry for entry in entries):
        return classes_by_id(dataset)
    position = _classes_by_name(dataset)
    pairs = [(entry["id"], position.get(class_key(entry["name"]), FOREIGN)) for entry in entries]
    if all(index == FOREIGN for _, index in pairs):
        names = first_few([entry["name"] for entry in entries])
        raise UserError(
            f"its classes are {names}, and the ground truth's are {first_few(dataset.class_names)}"
        )
    unanswered = set(dataset.class_index.tolist()) - {index for _, index in pairs}
    for entry, (_, index) in zip(entries, pairs, strict=True):
        for own in unanswered if index == FOREIGN else ():
            name, own_id = dataset.class_names[own], dataset.category_ids[own]
            if (
                as_number(entry["id"]) == as_number(own_id)
                or class_key(entry["name"]).lower() == name.lower()
            ):
                raise UserError(
                    f"its class {entry} contradicts the ground truth's {name!r}, with id {own_id!r}"
                )
    return IdIndex(pairs)


def check_class_name(category_id: Any, name: str | int, index: int, dataset: Dataset) -> int:
    """The class of a detection that states both an id, which led to `index`, and a name."""
    stated = class_key(name)
    if index >= 0 and _classes_by_name(dataset).get(stated) != index:
        raise UserError(
            f"a detection has category_id {category_id!r} and category_name {name!r}, "
            f"but that id stands for {dataset.class_names[index]!r}"
        )
    return FOREIGN if index < 0 and _classes_by_name(dataset).get(stated, FOREIGN) == FOREIGN else index


def known_positions(values: list[Any], lookup: IdIndex, noun: str, ids: Sequence[Id]) -> NDArray[np.int64]:
    positions = lookup.positions(values)
    for row in np.flatnonzero(positions == -1)[:1]:
        refuse_unknown(noun, values[row], ids)
    return positions


def refuse_unknown(noun: str, value: Any, known: Sequence[Id]) -> NoReturn:
    raise UserError(f"a detection is for unknown {noun} {value!r}; the ground truth has {first_few(known)}")


def check_own_ids(entries: list[Entry]) -> None:
    seen: dict[Any, Entry] = {}
    for entry in entries:
        if not isinstance(entry.get("id"), Id | float):
            raise UserError(f"{entry} needs an id")
        if seen.setdefault(entry["id"], entry) != entry:
            raise UserError(f"{seen[entry['id']]} and {entry} have the same id")
