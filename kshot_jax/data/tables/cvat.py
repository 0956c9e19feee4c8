"""CVAT for images 1.1: an XML file with an `image` element for each image, which holds its tags and shapes."""

from collections.abc import Iterator
from xml.etree import ElementTree

from kshot_jax.data.tables.boxes import enclose_points, make_box, make_size, rotate_box
from kshot_jax.data.tables.records import LabelRecord, TableBox
from kshot_jax.errors import InputError


def _read_box(element: ElementTree.Element, location: str) -> TableBox | None:
    """Return the upright box around a rectangle or a polygon, or None for another element."""
    try:
        if element.tag == "polygon":
            points = (point.split(",") for point in element.get("points", "").split(";"))
            return enclose_points([(float(x), float(y)) for x, y in points], "pixels")
        degrees = float(element.get("rotation") or 0)
    except ValueError as error:
        raise InputError(f"{location}: a {element.tag} has malformed coordinates ({error}).") from error
    box = make_box([element.get(key) for key in ("xtl", "ytl", "xbr", "ybr")], "xyxy", location, "pixels")
    return box and rotate_box(box, degrees, about_center=True)


def parse_xml(content: bytes) -> Iterator[LabelRecord]:
    """Yield each image's tags or, if it has none, the labels of its shapes."""
    try:
        images = ElementTree.fromstring(content).findall("image[@name]")
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"the XML is malformed ({error}).") from error
    if not images:
        raise InputError("the XML has no <image> elements; export the task as 'CVAT for images'.")
    for number, image in enumerate(images, 1):
        record = LabelRecord(f"image {number}", image.attrib["name"], "")
        size = make_size(image.get("width"), image.get("height"))
        elements = image.findall("tag[@label]") or image.findall("*[@label]")
        if not elements:
            yield record
        for element in elements:
            box = _read_box(element, record.location)
            yield record._replace(label=element.attrib["label"].strip(), box=box and box._replace(frame_size=size))
