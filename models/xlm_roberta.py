"""XLM-R: RoBERTa with another tokenizer."""

from .roberta import Classifier, Encoder

__all__ = ["Classifier", "Encoder"]
