"""Find label errors in a directory of images, with one subdirectory per class, using a pretrained vision model.

python examples/audit_images.py photos -o scores.csv --report report.html
"""

import argparse
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModel

from relgraph.indexer.audit import audit
from relgraph.indexer.files import check_destination, dataset, write_table
from relgraph.indexer.report.audit import write_audit_report

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".webp"}
BATCH_SIZE = 32


def load_image(path: Path) -> Image.Image:
    """Return the image in RGB, rotated according to its EXIF orientation."""
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


@torch.no_grad()
def embed_images(paths: list[Path], model_name: str) -> torch.Tensor:
    """Return the (n, d) pooled features of the images."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoImageProcessor.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name).to(device)
    feature_batches = []
    for start in range(0, len(paths), BATCH_SIZE):
        images = [load_image(path) for path in paths[start : start + BATCH_SIZE]]
        inputs = processor(images, return_tensors="pt").to(device)
        feature_batches.append(model(**inputs).pooler_output.flatten(1).cpu())
    return torch.cat(feature_batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("-o", "--output", type=Path, default="scores.csv")
    parser.add_argument("--report", type=Path, default="report.html")
    parser.add_argument("--model", default="facebook/dinov2-small")
    options = parser.parse_args()

    check_destination(options.output)
    paths = sorted(path for path in options.image_directory.glob("*/*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if not paths:
        parser.error(f"no subdirectory of {options.image_directory} contains images")
    # The model was not trained on these classes, so there are no probabilities, and `audit` fits a linear head.
    labels = [path.parent.name for path in paths]
    data = dataset(
        embed_images(paths, options.model),
        labels=labels,
        classes=sorted(set(labels)),
        ids=[path.relative_to(options.image_directory).as_posix() for path in paths],
        previews=[str(path) for path in paths],
    )
    result = audit(data)
    write_table(result.table(), options.output)
    write_audit_report(result, options.report, name=options.image_directory.resolve().name)
    print(f"{result.is_label_error.sum()} of {len(paths)} labels are probably wrong: see {options.report}")


if __name__ == "__main__":
    main()
