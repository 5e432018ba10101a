"""RoBERTa: BERT with another way of counting positions, and another classification head."""

from asyncgrad import nn
from asyncgrad.checkpoint.config import Config
from asyncgrad.tensor import Tensor

from . import bert
from ._blocks import ClassificationHead, positions_after_padding


class Encoder(bert.Encoder):
    prefix = "roberta."

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.padding_id = int(config.number("pad_token_id", 1))

    def forward(self, ids: Tensor, positions: Tensor, type_ids: Tensor, ranges: Tensor) -> Tensor:
        positions = positions_after_padding(ids, positions, ranges, self.padding_id)
        return super().forward(ids, positions, type_ids, ranges)


class Classifier(nn.Module):
    prefix = Encoder.prefix

    def __init__(self, config: Config) -> None:
        self.vocab_size = config.size("vocab_size")
        self.roberta, self.classifier = Encoder(config), ClassificationHead(config)

    def forward(
        self, ids: Tensor, positions: Tensor, type_ids: Tensor, ranges: Tensor, spans: Tensor
    ) -> Tensor:
        return self.classifier(self.roberta(ids, positions, type_ids, ranges)[spans[:, 0]])
