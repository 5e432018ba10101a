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
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

REFERENCES = Path(__file__).resolve().parent.parent / "tests" / "references"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARIES = ("tokenizer.json", "vocab.json")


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
        inputs = torch.tensor([prompt_ids])
        output = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=24,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best, second = torch.cat(output.logits).topk(2).values.T
        assert (best - second).min() > 2e-3, f"rounding could break a near tie after {prompt!r}"
        token_ids = output.sequences[0, len(prompt_ids) :].tolist()  # With the end token, if it came.
        text = tokenizer.decode(token_ids, skip_special_tokens=True)
        cases.append({"prompt": prompt, "prompt_ids": prompt_ids, "token_ids": token_ids, "text": text})
    write("smollm2", {"cases": cases})
    keep_resaved_settings("smollm2", model, tokenizer)


def main():
    makers = {maker.__name__: maker for maker in (minilm, smollm2)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(makers)} (default: all)")
    REFERENCES.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().names or makers:
        makers[name]()


if __name__ == "__main__":
    main()
