"""Write the expected values in tests/references/media_outputs with PyTorch and transformers, in float32.

pip install torch transformers pillow av
python scripts/make_media_references.py

The two recordings are made with espeak-ng, and only if they are missing.
"""

import json
import subprocess
import sys
import tempfile
from io import BytesIO
from pathlib import Path

import av
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from references import media

SENTENCES = {
    "english": ("en-us", "Good morning. We are going to walk to the library, and read a book."),
    "german": ("de", "Guten Morgen, wie geht es Ihnen heute?"),
}
CLASSIFIER, TRANSCRIBER = transformers.AutoModelForImageClassification, transformers.AutoModelForSpeechSeq2Seq


def synthesise(path, voice, text):
    wav = subprocess.run(
        ["espeak-ng", "-v", voice, "-s", "145", "--stdout", text], check=True, capture_output=True
    )
    with av.open(BytesIO(wav.stdout)) as source, av.open(path, "w") as target:
        stream = target.add_stream("libopus", 16000, layout="mono", bit_rate=24000)
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))


def saved_shapes(kind, config):
    """The names and shapes of the weights, as transformers saves them."""
    with tempfile.TemporaryDirectory() as folder:
        kind.from_config(transformers.AutoConfig.for_model(**config)).save_pretrained(folder)
        return {name: array.shape for name, array in load_file(f"{folder}/model.safetensors").items()}


def logits(source):
    model = CLASSIFIER.from_pretrained(source)
    processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
    pictures = [Image.fromarray(media.picture(*size)) for size in media.PICTURE_SIZES]
    inputs = [
        processor(picture, return_tensors="pt", input_data_format="channels_last") for picture in pictures
    ]
    return np.concatenate([model(**each).logits.numpy() for each in inputs])


def features(source, samples):
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(source)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    return extractor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features


def transcript(source, samples, timestamps=True, **options):
    model, mel = TRANSCRIBER.from_pretrained(source), features(source, samples)
    tokenizer, settings = transformers.AutoTokenizer.from_pretrained(source), model.generation_config
    result = model.generate(mel, return_timestamps=timestamps, return_segments=True, **options)
    tokens, [segments] = result["sequences"][0].tolist(), result["segments"]
    after_start = int(segments[0]["result"][1])
    languages = {token: name.strip("<|>") for name, token in getattr(settings, "lang_to_id", {}).items()}

    def text(ids):
        return tokenizer.decode(ids, skip_special_tokens=True).strip()

    def end(segment):
        """A segment with no closing time ends with the audio here, but with its padding in transformers."""
        untimed = segment["tokens"].max() <= settings.no_timestamps_token_id + 1
        return min(float(segment["end"]), len(samples) // 160 / 100 if untimed else np.inf)

    spans = [(float(each["start"]), end(each), text(each["tokens"])) for each in segments]
    return {
        "token_ids": tokens,
        "text": text(tokens),
        "language": languages.get(after_start, "en"),
        "segments": [(round(start, 2), round(end, 2), words) for start, end, words in spans if words],
    }


def main(scratch):
    arrays, values = {}, {}
    media.FOLDER.mkdir(exist_ok=True)
    for name, sentence in SENTENCES.items():
        if not (path := media.FOLDER / f"{name}.opus").exists():
            synthesise(path, *sentence)
    for number, (name, shapes, options) in enumerate(media.OPERATIONS):
        tensors = map(torch.from_numpy, media.operands(shapes))
        arrays[f"operation {number}"] = getattr(torch.nn.functional, name)(*tensors, **options).numpy()
    for name, (config, _) in (media.CLASSIFIERS | media.TRANSCRIBERS).items():
        shapes = saved_shapes(CLASSIFIER if name in media.CLASSIFIERS else TRANSCRIBER, config)
        values[f"shapes of {name}"] = shapes
        media.write_tiny(name, scratch / name, shapes)
    for name in media.CLASSIFIERS:
        arrays[name] = logits(scratch / name)
    for seconds in (0.3, 2.5):
        arrays[f"mel {seconds}"] = features(scratch / "whisper", media.sound(seconds))[0].numpy().T
    for number, (name, seconds, options) in enumerate(media.SOUNDS):
        values[f"sound {number}"] = transcript(scratch / name, media.sound(seconds), **options)
    for model in (media.RESNET, media.VIT):
        arrays[model] = logits(model)
    for number, (name, options) in enumerate(media.RECORDINGS):
        values[f"recording {number}"] = transcript(media.WHISPER, media.recording(name), **options)
    np.savez_compressed(media.FOLDER / "arrays.npz", **arrays)
    lines = [f' "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in values.items()]
    (media.FOLDER / "values.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
