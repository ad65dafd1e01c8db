"""A figure of counts may be 0 / 0. A ratio of anything else may not."""

import pytest
import torch
import torch.nn.functional as F
from support import INNERS, compiled, fault_of

import guarded

SCORES, LABELS = torch.eye(3)[:2] - 0.5, torch.tensor([0, 1])  # the third class is absent


def from_a_confusion_matrix(scores, labels):
    cells = torch.zeros(9).index_add(0, labels * 3 + scores.argmax(1), torch.ones(len(labels)))
    matrix = cells.view(3, 3)
    return 100 * matrix.diag() / (matrix.sum(0) + matrix.sum(1) - matrix.diag())


def f1(scores, labels):
    guess, truth = F.one_hot(scores.argmax(1), 3).float(), F.one_hot(labels, 3).float()
    precision, recall = ((guess * truth).sum(0) / side.sum(0) for side in (guess, truth))
    return torch.stack([precision, 2 * precision * recall / (precision + recall)])


def dice(scores, truth):
    guess = (scores > 0).float()
    return (2 * (guess * truth).sum(0) / (guess.sum(0) + truth.sum(0))).mean()


def recall(scores, truth):
    return ((scores > 0) * truth).sum(0) / truth.sum(0)


@pytest.mark.parametrize("inner", INNERS)
@pytest.mark.parametrize("figure", [from_a_confusion_matrix, f1, dice, recall])
def test_an_absent_class_is_no_fault(figure, inner):
    labels = F.one_hot(LABELS, 3).float() if figure in (dice, recall) else LABELS
    assert compiled(figure, inner)(SCORES, labels).isnan().any()
    guarded.check()


@pytest.mark.parametrize(
    "ratio",
    [
        lambda x, mask: (x * mask).sum(0) / mask.sum(0),
        lambda x, mask: x * mask / (x * mask).sum(0),
        lambda x, mask: (x.exp() * mask).sum(0) / (x.exp() * mask).sum(0),
        lambda x, mask: mask.sum(0) / mask.sum(0) * x,
        lambda x, mask: (torch.rand(2, 3) * mask).sum(0) / mask.sum(0),
        lambda x, mask: torch.where(mask, 0.0, torch.nan),
    ],
    ids=["masked mean", "normalised", "softmax", "scaled", "random", "no ratio"],
)
def test_any_other_nan_is_one(ratio):
    assert fault_of(lambda: compiled(ratio)(SCORES, SCORES > 0)).kind == "nan"
