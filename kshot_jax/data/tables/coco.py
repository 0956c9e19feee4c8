"""COCO JSON, as CVAT, Roboflow and camera trap data sets write it: lists of images, categories and annotations."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kshot_jax.data.tables.boxes import make_box, make_size
from kshot_jax.data.tables.records import LabelRecord, format_cell


def matches_document(document: object) -> bool:
    """Return True if `document` has COCO's three lists."""
    return isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys()


def parse_document(document: dict[str, Any]) -> Iterator[LabelRecord]:
    """Yield a record for each annotation, and an empty one for each image without annotations."""
    class_names = {category["id"]: format_cell(category["name"]) for category in document["categories"]}
    annotations_by_image = defaultdict(list)
    for annotation in document["annotations"]:
        annotations_by_image[annotation["image_id"]].append(annotation)
    # Label Studio declares the size before the EXIF rotation, although its boxes are upright.
    has_valid_sizes = "Label Studio" not in str(document.get("info"))
    for image in document["images"]:
        size = make_size(image.get("width"), image.get("height")) if has_valid_sizes else None
        record = LabelRecord(f"image {image['id']}", format_cell(image["file_name"]), "")
        if image["id"] not in annotations_by_image:
            yield record
        for annotation in annotations_by_image[image["id"]]:
            box = make_box(annotation.get("bbox") or (), "xywh", record.location)
            yield record._replace(
                label=class_names[annotation["category_id"]], box=box and box._replace(frame_size=size)
            )
