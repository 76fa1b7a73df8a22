"""Extra training proposals around the objects. A young RPN offers the box head few that fit."""

import torch
from detectron2.structures import Boxes, Instances

_REACH = 0.25  # how far each side may move, as a share of the box's width or height


def with_jittered_objects(
    proposals: list[Instances], targets: list[Instances], count: int
) -> list[Instances]:
    """`count` more for each image that has objects."""
    objects = {place: own.gt_boxes.tensor for place, own in enumerate(targets) if len(own)}
    if not count or not objects:
        return proposals
    boxes = torch.stack(
        [own[torch.randint(len(own), (count,), device=own.device)] for own in objects.values()]
    )
    corners = boxes.unflatten(-1, (2, 2))
    shifts = torch.empty_like(corners).uniform_(-_REACH, _REACH)
    jittered = torch.addcmul(corners, shifts, corners.diff(dim=-2)).flatten(-2)
    extended = list(proposals)
    for place, extra in zip(objects, jittered, strict=True):
        own = proposals[place]
        extended[place] = Instances(
            own.image_size,
            proposal_boxes=Boxes(torch.cat([own.proposal_boxes.tensor, extra])),
            objectness_logits=torch.nn.functional.pad(own.objectness_logits, (0, count)),
        )
    return extended
