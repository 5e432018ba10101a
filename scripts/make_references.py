"""Write the expected values in tests/references with transformers and sentence-transformers, in float32.

pip install torch transformers sentence-transformers
python scripts/make_references.py [NAME ...]
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

REFERENCES = Path(__file__).resolve().parent.parent / "tests" / "references"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDERS = [
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/roberta-base",
]
OTHERS = [
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "openai-community/gpt2",
    "openai/whisper-tiny",
]
VOCABULARIES = ("tokenizer.json", "vocab.json")

AWKWARD_TEXTS = [
    "",
    " ",
    "  Two  spaces,\ttab\r\nand lines\n\n ",
    "It's 12345.67; DON'T e-mail me@x.org!",
    "a🦊語b",
    "Naïve cafe\u0301 İstanbul Straße ﬁ ＡＢ ½",
    "Привет مرحبا नमस्ते 한국어 ไทย",
    "nul\0 bom\ufeff zw\u200bj\u200d nb\xa0sp \ufffd \x85\u2028end",
    "a [MASK] <mask> b[SEP]</s> <s>c <unk> [UNK] <|endoftext|> <|im_end|>d",
    "▁low Ġhigh ##ing",
    "z" * 101,
]
PAIRS = [
    ("capital of France?", "Paris is the capital."),
    ("a b c d e f g h i j k l m n o p", "short"),
    ("short", "a b c d e f g h i j k l m n o p"),
    ("a b c d e f g h i j", "k l m n o p q r s t"),
    ("", "only the second"),
]
# Between them, these use what real templates do: BOS, trimming, tojson, loop controls and dropping thoughts.
LLAMA_TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}
        {{ raise_exception('the system message must come first') }}
    {% elif message.role == 'assistant' %}
{% generation %} {{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
[{{ message.role | upper }}] {{ message.content | trim }} [END]
    {%- endif %}
{% endfor %}"""
QWEN_TEMPLATE = """{% for message in messages %}
    {% if not message.content and not message.tool_calls %}{% continue %}{% endif %}
    {% set text = message.content %}
    {% if message.role == 'assistant' and '</think>' in text %}
        {% set text = text.split('</think>')[-1].lstrip() %}
    {% endif %}
<|im_start|>{{ message.role }}
{{ text }}{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
<think>{% endif %}"""


def diary(days):
    """Varied prose of about 16 tokens a day, so that a cut in the wrong place changes the result."""
    rng = random.Random(0)
    people = ["the baker", "a sailor", "my aunt", "the mayor", "an engineer", "two students", "the vet"]
    deeds = ["repaired", "painted", "sold", "lost", "measured", "borrowed", "photographed", "hid"]
    things = ["a violin", "the old bridge", "nine lanterns", "a telescope", "some maps", "the piano"]
    places = ["Lisbon", "the harbour", "a cold cellar", "Nairobi", "the library", "Kyoto", "a wheat field"]
    return " ".join(
        f"On day {day}, {rng.choice(people)} {rng.choice(deeds)} {rng.choice(things)} "
        f"in {rng.choice(places)} after {rng.randrange(2, 60)} minutes."
        for day in range(1, days + 1)
    )


def user(content):
    return {"role": "user", "content": content}


def write(name, groups):
    """Store lists as JSON with one item a line, which keeps diffs readable."""

    def rows(items):
        return ",\n".join(f"  {json.dumps(item, ensure_ascii=False)}" for item in items)

    body = ",\n".join(f' "{key}": [\n{rows(items)}\n ]' for key, items in groups.items())
    (REFERENCES / f"{name}.json").write_text(f"{{\n{body}\n}}\n", encoding="utf-8")


def keep_resaved_settings(name, *objects):
    """Store what the libraries write when they save a model again, less its weights and vocabulary."""
    target = REFERENCES / "resaved" / name
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        for item in objects:
            item.save_pretrained(folder)
        large = shutil.ignore_patterns("*.safetensors", "*.txt", "*.md", *VOCABULARIES)
        shutil.copytree(folder, target, ignore=large)


def greedy(model, prompt_ids, count):
    """The new tokens, with the end token if it came."""
    inputs = torch.tensor([prompt_ids])
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best, second = torch.cat(output.logits).topk(2).values.T
    assert (best - second).min() > 5e-4, f"rounding could break a near tie after {prompt_ids}"
    return output.sequences[0, len(prompt_ids) :].tolist()


def minilm():
    model = SentenceTransformer(MINILM, device="cpu", model_kwargs={"dtype": torch.float32})
    texts = [
        "hello world",
        "a",
        "A cat sat on the warm windowsill and watched the rain.",
        diary(5),
        diary(26),
        "",
        " ",
        "東京は日本の首都です。",
        "Съешь ещё этих мягких булок, مرحبا بالعالم, naïve café 🦊",
    ]
    assert len(model.tokenizer(texts[4]).input_ids) > 350
    vectors = [[round(value, 7) for value in model.encode(text).tolist()] for text in texts]
    write("minilm", {"texts": texts, "vectors": vectors})
    keep_resaved_settings("minilm", model)


def smollm2():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompts = [
        [user("Why is the sky blue?")],
        [{"role": "system", "content": "Answer in one word."}, user("What is the capital of France?")],
        [user("My name is Zoë."), {"role": "assistant", "content": "Hello, Zoë!"}, user("What is my name?")],
        "Once upon a time",
        "def fibonacci(n):\n",
        "日本の首都は",
        [user(f"{diary(15)}\n\nSummarise this diary.")],
    ]
    cases = []
    for prompt in prompts:
        if isinstance(prompt, str):
            prompt_ids = tokenizer(prompt).input_ids
        else:
            prompt_ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids
        token_ids = greedy(model, prompt_ids, 24)
        text = tokenizer.decode(token_ids, skip_special_tokens=True)
        cases.append({"prompt": prompt, "prompt_ids": prompt_ids, "token_ids": token_ids, "text": text})
    write("smollm2", {"cases": cases})
    keep_resaved_settings("smollm2", model, tokenizer)


def sentence():
    """The settings of real models, and a model that uses the settings that they leave alone."""
    rows = []
    for name in EMBEDDERS:
        model = SentenceTransformer(name, device="cpu")
        row = {"model": name, "max_length": model.max_seq_length, "pooling": model[1].pooling_mode}
        rows.append(row | {"modules": [type(module).__name__ for module in list(model)[2:]]})
    model = CrossEncoder(RERANKER, device="cpu")
    activation = type(model.activation_fn).__name__.lower()
    reranker = {"model": RERANKER, "max_length": model.max_seq_length, "activation": activation}
    write("sentence", {"embedders": rows, "rerankers": [reranker]})
    keep_resaved_settings("reranker", model)

    encoder = SentenceTransformer(MINILM, device="cpu")[0]
    encoder.max_seq_length = 100
    pooling = Pooling(384, ("max", "cls"), include_prompt=False)
    modules = [encoder, pooling, Dense(768, 32, bias=False, activation_function=torch.nn.GELU()), Normalize()]
    options = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 16}
    keep_resaved_settings("custom", SentenceTransformer(modules=modules, device="cpu", **options))


def keep_tiny_tokenizer(model_type, backend, **settings):
    folder = REFERENCES / "tiny" / model_type
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))


def tiny():
    """Small tokenizers in the layouts of Llama 2 (SentencePiece with byte fallback) and of Qwen."""
    corpus = diary(30).split(". ")
    llama = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    llama.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    llama.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=380, special_tokens=reserved))
    llama = Tokenizer(llama.model)  # The bytes stay in the vocabulary, but are not special.
    llama.add_special_tokens(reserved[:3])
    llama.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    llama.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    keep_tiny_tokenizer("llama", llama, tokenizer_class="LlamaTokenizer", chat_template=LLAMA_TEMPLATE)

    qwen = Tokenizer(models.BPE())
    qwen.pre_tokenizer, qwen.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    qwen.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet))
    qwen.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    qwen.add_tokens(["<think>", "</think>"])
    keep_tiny_tokenizer("qwen2", qwen, tokenizer_class="Qwen2Tokenizer", chat_template=QWEN_TEMPLATE)


def load_tokenizer(name):
    return AutoTokenizer.from_pretrained(REFERENCES / name if name.startswith("tiny/") else name)


def tokenizer():
    rows = []
    for name in (*EMBEDDERS, RERANKER, SMOLLM2, *OTHERS, "tiny/llama", "tiny/qwen2"):
        reference = load_tokenizer(name)
        ids = reference(AWKWARD_TEXTS).input_ids
        pairs = reference(PAIRS, truncation=True, max_length=12, return_token_type_ids=True)
        row = {"model": name, "ids": ids, "pair_ids": pairs.input_ids, "pair_types": pairs.token_type_ids}
        row["cut_ids"] = reference(AWKWARD_TEXTS[3], truncation=True, max_length=7).input_ids
        row["decoded"] = reference.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        rows.append(row)
    write("tokenizer", {"texts": AWKWARD_TEXTS, "pairs": PAIRS, "models": rows})


def chat():
    call = {"function": {"name": "find", "arguments": {"z": "<b> & 'é'", "a": [1, None]}}}
    conversations = [
        [user("hi")],
        [{"role": "system", "content": " Be brief.\n"}, user("\n a🦊語b, 1 < 2 [x] <b> {{ 7 }} ")],
        [user("one"), {"role": "assistant", "content": "two"}, user(""), user("three")],
        [user("look"), {"role": "assistant", "content": "", "tool_calls": [call]}],
        [user("look"), {"role": "tool", "content": "found"}],
    ]
    cases = [(name, messages) for name in (SMOLLM2, "tiny/llama", "tiny/qwen2") for messages in conversations]
    thought = {"role": "assistant", "content": "<think>hm</think> two"}
    cases.append(("tiny/qwen2", [user("one"), thought, user("three")]))
    rows = []
    for name, messages in cases:
        ids = load_tokenizer(name).apply_chat_template(messages, add_generation_prompt=True).input_ids
        rows.append({"model": name, "messages": messages, "ids": ids})
    write("chat", {"cases": rows})


def main(about, *functions):
    makers = {maker.__name__: maker for maker in functions}
    parser = argparse.ArgumentParser(description=about.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(makers)} (default: all)")
    REFERENCES.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().names or makers:
        makers[name]()


if __name__ == "__main__":
    main(__doc__, minilm, smollm2, sentence, tiny, tokenizer, chat)
