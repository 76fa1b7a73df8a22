"""Stock's matching and sampling of boxes, without reading any value back from the device."""

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, pairwise_iou
from detectron2.utils.memory import retry_if_cuda_oom
from torch import Tensor

# An attribute of sampled proposals: how many of them, from the first, are foreground.
FOREGROUND_COUNT = "_foreground_count"


def match(matcher: Matcher, objects: Boxes, candidates: Boxes) -> tuple[Tensor, Tensor]:
    """Each candidate's best object, and its label: 1 for positive, 0 for negative, -1 for ignored."""
    matches, labels = retry_if_cuda_oom(_match)(matcher, objects, candidates)
    return matches.to(candidates.device), labels.to(candidates.device)


def _match(matcher: Matcher, objects: Boxes, candidates: Boxes) -> tuple[Tensor, Tensor]:
    overlaps = pairwise_iou(objects, candidates)
    if overlaps.numel() == 0:
        return matcher(overlaps)
    best, matches = overlaps.max(dim=0)
    labels = torch.full_like(matches, matcher.labels[0], dtype=torch.int8)
    for label, threshold in zip(matcher.labels[1:], matcher.thresholds[1:-1], strict=True):
        labels.masked_fill_(best >= threshold, label)
    if matcher.allow_low_quality_matches:
        labels.masked_fill_((overlaps == overlaps.amax(dim=1, keepdim=True)).any(dim=0), 1)
    return matches, labels


def sample(labels: Tensor, size: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Draw from the distribution of stock's `subsample_labels`, into a result of fixed length.

    Returns min(size, len(labels)) indices and their labels: the positives, then the negatives, and then,
    if there are too few of those, padding with the label -1.
    """
    most_positives = min(int(size * positive_fraction), len(labels))
    keys = torch.rand(len(labels), device=labels.device)
    positive_keys, positives = keys.masked_fill(labels != 1, -1).topk(most_positives)
    # The drawn positives outrank every negative, and every negative outranks the rest.
    ranks = keys.masked_fill(labels != 0, -1)
    ranks[positives] = torch.where(positive_keys >= 0, positive_keys + 2, ranks[positives])
    top_ranks, indices = ranks.topk(min(size, len(labels)))
    return indices, labels[indices].masked_fill(top_ranks < 0, -1)
