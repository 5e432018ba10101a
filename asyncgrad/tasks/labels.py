"""Turn a classifier's logits into labels, as transformers' pipelines do."""

from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from asyncgrad.checkpoint.config import Config
from asyncgrad.errors import CheckpointError, InputError, InputTypeError
from asyncgrad.ir.dtypes import Array

PROBLEM_TYPES = (None, "single_label_classification", "multi_label_classification", "regression")


class Label(NamedTuple):
    label: str
    score: float


@dataclass(frozen=True)
class Labels:
    """A checkpoint's label names, and how its logits become scores."""

    names: tuple[str, ...]
    problem_type: str | None

    @classmethod
    def read(cls, config: Config) -> "Labels":
        given, ids = config.section("id2label"), range(config.label_count)
        if given and set(given) != set(map(str, ids)):
            raise config.invalid("id2label", f"a name for each id from 0 to {len(ids) - 1}")
        names = tuple(str(given.get(str(label_id), f"LABEL_{label_id}")) for label_id in ids)
        return cls(names, config.choice("problem_type", *PROBLEM_TYPES))

    def check_width(self, width: int) -> None:
        """An architecture from outside the package need not have gone by the config."""
        if width != len(self.names):
            raise CheckpointError(
                f"the model gives {width} logits, but config.json has {len(self.names)} labels"
            )

    def ranked(self, logits: Array, top_k: int | None) -> list[list[Label]]:
        """For each row of logits, its `top_k` best labels, best first. None gives them all."""
        scores = self._scores(logits)
        order = np.argsort(-scores, axis=-1, kind="stable")[:, :top_k]
        best = np.take_along_axis(scores, order, -1)
        return [
            [Label(self.names[label_id], score) for label_id, score in zip(*row, strict=True)]
            for row in zip(order.tolist(), best.tolist(), strict=True)
        ]

    def _scores(self, logits: Array) -> Array:
        if self.problem_type == "regression":
            return logits
        logits = logits.astype(np.float64)
        independent = self.problem_type == "multi_label_classification" or len(self.names) == 1
        total = np.logaddexp(0, logits) if independent else np.logaddexp.reduce(logits, -1, keepdims=True)
        scores: Array = np.exp(logits - total)  # A sigmoid or a softmax, neither of which can overflow.
        return scores


def check_top_k(top_k: object) -> None:
    if top_k is None:
        return
    if not isinstance(top_k, Integral) or isinstance(top_k, bool):
        raise InputTypeError(f"top_k must be an integer, or None for every label, not {top_k!r:.60}")
    if int(top_k) < 1:
        raise InputError(f"top_k must be at least 1, or None for every label, not {top_k}")
