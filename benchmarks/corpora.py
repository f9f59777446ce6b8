"""Public datasets for the quality benchmarks, and the frozen encoders that embed them.

Fashion-MNIST (Xiao et al. 2017) and WordNet 3.0 (Princeton University) are read from the Debian packages
`dataset-fashion-mnist` and `wordnet-base`. The digits (Alpaydin and Kaynak 1998) are included in scikit-learn.
"""

import gzip
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from sklearn import datasets
lazy from transformers import AutoModel, AutoTokenizer

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
WORDNET_DIRECTORY = Path("/usr/share/wordnet")
HYPERNYM_POINTER = "@"
BATCH_SIZE = 128

type LabelledInputs = tuple[np.ndarray, np.ndarray]
"""The inputs, and (n,) their true class indices."""


def load_digits() -> LabelledInputs:
    pixels, labels = datasets.load_digits(return_X_y=True)
    return (pixels / 16).astype(np.float32), labels


def load_fashion_mnist() -> LabelledInputs:
    pixels = _read_idx_file("train-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, 28 * 28)
    labels = _read_idx_file("train-labels-idx1-ubyte.gz", header_bytes=8)
    return (pixels / 255).astype(np.float32), labels.astype(np.int64)


def _read_idx_file(name: str, header_bytes: int) -> np.ndarray:
    content = gzip.decompress((FASHION_MNIST_DIRECTORY / name).read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes)


def load_noun_topics() -> LabelledInputs:
    """Definitions of nouns, labelled with their lexicographer file (animal, food, ...)."""
    return _encode_by_frequency([(definition, fields[1]) for definition, fields in _read_nouns()])


def load_noun_hypernyms() -> LabelledInputs:
    """Definitions of nouns, labelled with their direct hypernym."""
    examples = [
        (definition, fields[fields.index(HYPERNYM_POINTER) + 1])
        for definition, fields in _read_nouns()
        if HYPERNYM_POINTER in fields
    ]
    return _encode_by_frequency(examples)


def _read_nouns() -> list[tuple[str, list[str]]]:
    """Return each synset's definition, and the fields of its record."""
    nouns = []
    for line in (WORDNET_DIRECTORY / "data.noun").read_text(encoding="utf-8").splitlines():
        if not line.startswith(" "):  # The license header is indented.
            record, _, gloss = line.partition(" | ")
            nouns.append((gloss.split(";")[0].strip(), record.split()))
    return nouns


def _encode_by_frequency(examples: list[tuple[str, str]]) -> LabelledInputs:
    """Number the classes of (text, class name) pairs from the most frequent to the least."""
    class_sizes = Counter(class_name for _, class_name in examples)
    index_by_name = {class_name: index for index, (class_name, _) in enumerate(class_sizes.most_common())}
    texts = np.array([text for text, _ in examples])
    return texts, np.array([index_by_name[class_name] for _, class_name in examples])


@torch.no_grad()
def embed_with_minilm(texts: np.ndarray) -> np.ndarray:
    model_name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name)
    features = np.empty((len(texts), model.config.hidden_size), np.float32)
    length_order = np.char.str_len(texts).argsort()  # Batches of similar lengths need little padding.
    for batch_indices in np.array_split(length_order, len(texts) // BATCH_SIZE):
        tokens = tokenizer(texts[batch_indices].tolist(), padding=True, return_tensors="pt")
        pooled = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        features[batch_indices] = torch.nn.functional.normalize(pooled).numpy()
    return features


@torch.no_grad()
def embed_with_dinov2(pixels: np.ndarray) -> np.ndarray:
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    images = (torch.from_numpy(pixels).view(-1, 1, 28, 28) - 0.45) / 0.225
    features = []
    for batch in images.split(BATCH_SIZE):
        resized = torch.nn.functional.interpolate(batch, size=56, mode="bilinear")
        features.append(model(resized.expand(-1, 3, -1, -1)).pooler_output)
    return torch.cat(features).numpy()
