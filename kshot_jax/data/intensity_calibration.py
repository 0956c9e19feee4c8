"""One intensity range for all of a model's images that have more than 8 bits per sample."""

import math
import os
from collections.abc import Iterable, Sequence

from kshot_jax.data.color import compute_sample_statistics, infer_intensity_range
from kshot_jax.data.images import read_deep_samples
from kshot_jax.data.regions import Region
from kshot_jax.data.sources import InMemoryImage
from kshot_jax.data.views import Preprocessing
from kshot_jax.io.paths import PathLike

_EIGHT_BIT_EXTENSIONS = (".jpg", ".jpeg", ".webp", ".avif", ".heic", ".bmp", ".gif")
_MAX_SAMPLE_SIZE = 1000


def calibrate_views(
    views: Sequence[Preprocessing], sources: Iterable[PathLike | Region | InMemoryImage]
) -> tuple[Preprocessing, ...]:
    """Return `views` with black and white levels that span the images in `sources` of more than 8 bits.

    A model stores its views, so each later image is scaled identically, whatever its own values and whichever images
    accompany it. `views` is returned unchanged if it has levels already, or if all images have 8 bits. Of more than
    1,000 candidate images, an evenly spaced sample is measured.
    """
    if views[0].intensity_range:
        return tuple(views)
    candidates = sorted(
        (
            source
            for source in {source.path if isinstance(source, Region) else source for source in sources}
            if isinstance(source, InMemoryImage)
            or (not os.fspath(source).lower().endswith(_EIGHT_BIT_EXTENSIONS) and os.path.isfile(source))
        ),
        key=str,
    )
    statistics = []
    for source in candidates[:: math.ceil(len(candidates) / _MAX_SAMPLE_SIZE) or 1]:
        samples = read_deep_samples(source.content if isinstance(source, InMemoryImage) else source)
        if samples is not None:
            statistics.append(compute_sample_statistics(samples))
    if not statistics:
        return tuple(views)
    # Float images in 0..1 do not share the range of integer images; see `convert_to_uint8`.
    black, white = infer_intensity_range([image for image in statistics if not image.is_float] or statistics)
    return tuple(view._replace(black_level=black, white_level=white) for view in views)
