"""Write what transformers and sentence-transformers give for each text architecture, in float32.

pip install torch transformers sentence-transformers
python -m scripts.make_text_references [NAME ...]
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

from scripts.make_references import EMBEDDERS, RERANKER, diary, greedy, main, write
from tests.references.tiny_text import long_prompt, weights_of, write_checkpoint, write_files

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2 = "openai-community/gpt2"

SIZES = {"vocab_size": 384, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
ENCODER = SIZES | {"intermediate_size": 64, "max_position_embeddings": 160}
ENCODERS = {
    "bert": ENCODER | {"id2label": {0: "red", 1: "green", 2: "blue"}},
    "roberta": ENCODER | {"type_vocab_size": 1, "num_labels": 1, "layer_norm_eps": 1e-2},
    "xlm-roberta": ENCODER | {"hidden_act": "gelu_new", "problem_type": "multi_label_classification"},
    "distilbert": SIZES | {"hidden_dim": 64, "max_position_embeddings": 160, "sinusoidal_pos_embds": True},
    "mpnet": ENCODER | {"num_labels": 1, "problem_type": "regression"},
}
DECODER = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 1600}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
GPT2_SIZES = SIZES | {"n_positions": 160, "bos_token_id": 0, "eos_token_id": 0}
DECODERS = {  # The model type, the length of a long prompt, and the settings.
    "gpt2": ("gpt2", 100, GPT2_SIZES),
    "gpt2-options": (
        "gpt2",
        100,
        GPT2_SIZES
        | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 40}
        | {"tie_word_embeddings": False, "activation_function": "relu"},
    ),
    "llama": ("llama", 1501, DECODER | {"rope_theta": 500000.0, "tie_word_embeddings": True}),
    "llama-linear": (
        "llama",
        100,
        DECODER
        | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
        | {"attention_bias": True, "mlp_bias": True, "head_dim": 6},
    ),
    "llama3": (
        "llama",
        100,
        DECODER | {"rope_scaling": LLAMA3 | {"rope_type": "llama3", "original_max_position_embeddings": 128}},
    ),
    "qwen2": ("qwen2", 100, DECODER | WINDOW | {"eos_token_id": 340}),
    "qwen3": ("qwen3", 100, DECODER | {"head_dim": 16, "eos_token_id": 340}),
}
TINY_TEXTS = ["the cat sat", "", " two  spaces ", "a <pad> b[PAD] <pad>c", diary(4)]
TINY_PAIRS = {"query": "where is the cat?", "documents": ["on the mat", "", "<pad> in 42", diary(4)]}


def rounded(values, places=5):
    return np.asarray(values, np.float64).round(places).tolist()


def tiny_checkpoint(folder, auto_class, model_type, settings):
    """Lay out a model under the names and config that transformers saves. Gives what tests need for that."""
    with tempfile.TemporaryDirectory() as saved:
        auto_class.from_config(AutoConfig.for_model(model_type, **settings)).save_pretrained(saved)
        config = json.loads(Path(saved, "config.json").read_text())
        weights = load_file(Path(saved, "model.safetensors"))
    shapes = {re.sub(r"\.\d\.", ".*.", name): values.shape for name, values in weights.items()}
    write_checkpoint(folder, config, weights_of(shapes))
    return {"config": config, "shapes": shapes}


def labelled(model, texts, max_length):
    classify = pipeline("text-classification", str(model), device="cpu", dtype=torch.float32)
    rows = classify(texts, top_k=None, truncation=True, max_length=max_length)
    return [[(label["label"], round(label["score"], 6)) for label in row] for row in rows]


def scored(model, query, documents):
    return rounded(model.predict([(query, document) for document in documents]))


def tiny_encoders():
    rows = []
    for model_type, settings in ENCODERS.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            row = tiny_checkpoint(folder, AutoModelForSequenceClassification, model_type, settings)
            # The libraries do not allow for the two positions that RoBERTa and MPNet skip.
            limit = 160 if model_type in ("bert", "distilbert") else 158
            write_files(folder, {"tokenizer_config.json": {"model_max_length": limit}})
            row["vectors"] = rounded(SentenceTransformer(name, device="cpu").encode(TINY_TEXTS))
            row["scores"] = scored(CrossEncoder(name, device="cpu"), **TINY_PAIRS)
            row["labels"] = labelled(name, [*TINY_TEXTS, {"text": "a cat", "text_pair": "a dog"}], limit)
            rows.append({"name": model_type, "max_length": limit} | row)
    write("tiny_encoders", {"texts": TINY_TEXTS, "pairs": [TINY_PAIRS], "models": rows})


def tiny_modules():
    """A tiny BERT with each thing that sentence-transformers can put around it."""
    every_mode = ("lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls")
    prompts = {"prompts": {"query": "query: ", "document": "the text: "}, "default_prompt_name": "query"}
    dense = [Dense(64, 24), Normalize(), Dense(24, 16, False, torch.nn.GELU()), Normalize()]
    cases = {
        "cls": ([Pooling(32, "cls")], {}),
        "every-mode": ([Pooling(32, every_mode)], prompts),
        "without-prompt": ([Pooling(32, every_mode, include_prompt=False)], prompts),
        "dense": ([Pooling(32, ("max", "mean")), *dense], prompts | {"truncate_dim": 10}),
    }
    texts, rows = ["hello world", "", diary(1)], []
    calls = [{}, {"prompt": "so "}, {"prompt_name": "document", "normalize": True}]
    for name, (modules, options) in cases.items():
        with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as saved:
            tiny_checkpoint(Path(base), AutoModelForSequenceClassification, "bert", ENCODERS["bert"])
            encoder = SentenceTransformer(base, device="cpu")[0]
            encoder.max_seq_length = 40
            SentenceTransformer(modules=[encoder, *modules], device="cpu", **options).save_pretrained(saved)
            files, shapes = {}, {}
            for path in sorted(Path(saved).rglob("*.*")):
                file = path.relative_to(saved).as_posix()
                if path.suffix == ".json" and file not in ("config.json", "tokenizer.json"):
                    files[file] = json.loads(path.read_text())
                elif path.suffix == ".safetensors" and "/" in file:
                    shapes[file] = {key: values.shape for key, values in load_file(path).items()}
            write_files(Path(saved), {file: weights_of(each) for file, each in shapes.items()})
            model, results = SentenceTransformer(saved, device="cpu"), []
            for call in calls if options else calls[:1]:
                given = {key.replace("normalize", "normalize_embeddings"): call[key] for key in call}
                results.append({"options": call, "vectors": rounded(model.encode(texts, **given))})
            rows.append({"name": name, "files": files, "shapes": shapes, "calls": results})
    write("tiny_modules", {"texts": texts, "models": rows})


@torch.no_grad()
def tiny_decoders():
    rows = []
    for name, (model_type, length, settings) in DECODERS.items():
        with tempfile.TemporaryDirectory() as folder:
            row = tiny_checkpoint(Path(folder), AutoModelForCausalLM, model_type, settings)
            model, tokenizer = (
                AutoModelForCausalLM.from_pretrained(folder),
                AutoTokenizer.from_pretrained(folder),
            )
            logits = model(torch.tensor([long_prompt(length)])).logits[0, -1, :64]
            prompts = ["the cat", "On day 9, the baker sold a violin in Kyoto."]
            cases = [{"prompt": p, "token_ids": greedy(model, tokenizer(p).input_ids, 16)} for p in prompts]
            rows.append({"name": name, "length": length, "logits": rounded(logits), "cases": cases} | row)
    write("tiny_decoders", {"models": rows})


def real_encoders():
    """Every eighth element of a vector is enough to show a fault, and keeps the file small."""
    texts = ["hello world", "", " Naïve café <pad> 東京 🦊, Привет! ", diary(36)]
    rows = []
    for name in (*EMBEDDERS[1:], "FacebookAI/xlm-roberta-base"):
        model = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
        rows.append({"model": name, "vectors": rounded([model.encode(text)[::8] for text in texts], 6)})
    pairs = {
        "query": "capital of France?",
        "documents": ["Paris is the capital.", "", "Cats purr.", diary(36)],
    }
    reranker = {"model": RERANKER, **pairs, "scores": scored(CrossEncoder(RERANKER, device="cpu"), **pairs)}
    reviews = ["A warm, funny film.", "Two hours that I will never get back.", "It was a film.", *texts[1:]]
    classifier = {"model": SST2, "texts": reviews, "labels": labelled(SST2, reviews, 512)}
    groups = {"texts": texts, "embedders": rows, "rerankers": [reranker], "classifiers": [classifier]}
    write("real_encoders", groups)


def gpt2():
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    model, cases = AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32), []
    for prompt in ("The capital of France is", "<|endoftext|>", "日本の首都は", diary(6)):
        cases.append({"prompt": prompt, "token_ids": greedy(model, tokenizer(prompt).input_ids, 16)})
    write("gpt2", {"cases": cases})


if __name__ == "__main__":
    main(__doc__, tiny_encoders, tiny_modules, tiny_decoders, real_encoders, gpt2)
