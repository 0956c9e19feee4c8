"""Embeds images. Each is decoded once for all its views while the network runs, and the results of files are cached."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from kshot_jax.backbones.backbone import Backbone
from kshot_jax.backbones.embedding_cache import EmbeddingCache
from kshot_jax.backbones.registry import DEFAULT_BACKBONE, load_backbone
from kshot_jax.cpu import count_usable_cores
from kshot_jax.data.frames import decode_area, extract_area
from kshot_jax.data.images import DECODER_VERSION, FULL_RESOLUTION, check_not_clipped, compute_decode_size, decode_image
from kshot_jax.data.intensity_calibration import calibrate_views
from kshot_jax.data.perceptual_hash import compute_perceptual_hash
from kshot_jax.data.regions import FileItem, Region, compute_region_hash
from kshot_jax.data.sources import Source, collect_sources, compute_content_hash
from kshot_jax.data.views import Preprocessing, extract_region_view, extract_view
from kshot_jax.errors import InputError
from kshot_jax.io.paths import PathLike, compute_hash
from kshot_jax.parallel import is_cpu_backend
from kshot_jax.progress import Notify, create_progress_bar, log_message


class EmbeddingResult(NamedTuple):
    """The embeddings of the readable sources, in order, and the errors of the others."""

    paths: list  # The sources that were readable: paths, regions and in-memory images.
    features: np.ndarray  # [n, d], or [n, views, d].
    hashes: list[str]  # The content hashes. An in-memory image has one only with `with_perceptual_hashes`.
    unreadable: dict  # The error message of each other source.
    perceptual_hashes: np.ndarray  # [n, length]; the length is 0 unless they were requested.


@dataclass(frozen=True, eq=False)
class _Output:
    """One cached vector per item: a backbone member's features in one view, or the perceptual hash."""

    cache: EmbeddingCache
    view: Preprocessing | None  # None for the perceptual hash.
    compute_batch: Callable[[np.ndarray], np.ndarray]


@dataclass(eq=False)
class _Item:
    source: Source
    content_hash: str = ""
    error: str = ""
    is_cacheable: bool = False  # A clipped image is not, because a cached vector would skip `check_not_clipped`.
    inputs: dict[_Output, np.ndarray] = field(default_factory=dict)  # For the outputs that are not computed yet.
    results: dict[_Output, np.ndarray] = field(default_factory=dict)


@dataclass(eq=False)
class _Frame:
    """What the regions of one file share. Each attribute is computed when the first region needs it."""

    file_hash: str = ""
    image: Image.Image | None = None
    perceptual_hash: np.ndarray | None = None


def _open_cache(backbone: Backbone, *key: object, dtype: type[np.floating] = np.float32) -> EmbeddingCache:
    """Return the cache of the vectors that `key` identifies, for images decoded as `backbone` requires."""
    view = backbone.preprocessing
    decoder_key = (DECODER_VERSION, compute_decode_size(backbone.views), view.intensity_range, *(view.frame_crop or ()))
    return EmbeddingCache(compute_hash(decoder_key, *key), dtype)


def _open_feature_cache(backbone: Backbone, member: Backbone, view: Preprocessing) -> EmbeddingCache:
    return _open_cache(backbone, view[:-1], member.fingerprint, member.precision)  # `_open_cache` adds the crop.


def read_cached_features(hashes: Sequence[str], backbone: Backbone) -> dict[str, np.ndarray]:
    """Return the cached first-view features of those `hashes` that have them. `backbone` is not an ensemble."""
    return _open_feature_cache(backbone, backbone, backbone.preprocessing).read_vectors(hashes)


def _group_regions[T](values: Iterable[T], get_source: Callable[[T], Source]) -> list[list[T]]:
    """Return one group for the regions of each file, and one for each other value, in order of first occurrence."""
    groups: dict[Path | int, list[T]] = {}
    for index, value in enumerate(values):
        source = get_source(value)
        groups.setdefault(source.path if isinstance(source, Region) else index, []).append(value)
    return list(groups.values())


class _Pipeline:
    """Hashes and decodes one batch in threads while the network processes the previous batch."""

    def __init__(
        self, backbone: Backbone, view_count: int, with_perceptual_hashes: bool, allows_clipping: bool
    ) -> None:
        # The decoding is independent of `view_count`, so that an image's first view is always the same.
        self._decode_size = compute_decode_size(backbone.views)
        self._intensity_range = backbone.preprocessing.intensity_range
        self._allows_clipping = allows_clipping
        self._frame_crop = backbone.preprocessing.frame_crop
        self._batch_size = 32 if is_cpu_backend() and backbone.preprocessing.crop > 64 else 512
        self._frames: dict[Path, _Frame] = {}
        self.feature_outputs = [
            _Output(_open_feature_cache(backbone, member, view), view, member.features)
            for view in backbone.views[:view_count]
            for member in backbone.members or [backbone]
        ]
        self.hash_output = _Output(_open_cache(backbone, "perceptual hash", dtype=np.float16), None, np.asarray)
        self._outputs = [*self.feature_outputs, self.hash_output] if with_perceptual_hashes else self.feature_outputs

    def _compute_hash(self, source: Source) -> str:
        if isinstance(source, Region):
            frame = self._frames.setdefault(source.path, _Frame())
            frame.file_hash = frame.file_hash or compute_content_hash(source.path)
            return compute_region_hash(frame.file_hash, source.box)
        return compute_content_hash(source) if isinstance(source, Path) or self.hash_output in self._outputs else ""

    def _create_items(self, sources: list[Source]) -> list[_Item]:
        try:
            return [_Item(source, self._compute_hash(source)) for source in sources]
        except InputError as error:
            return [_Item(source, error=str(error)) for source in sources]

    def _decode_item(self, item: _Item) -> None:
        source = item.source
        outputs = [output for output in self._outputs if output not in item.results]
        if isinstance(source, Region):
            # Never reduced, so that a small box keeps its pixels and no box's features depend on the other boxes.
            frame = self._frames[source.path]
            frame.image = frame.image or decode_image(source.path, FULL_RESOLUTION, self._intensity_range)
            image = extract_area(frame.image, source.box)
            hashed_image = frame.image  # A region is a copy of another if their frames are copies.
        else:
            frame = _Frame()
            content = source if isinstance(source, Path) else source.content
            hashed_image = image = decode_area(content, self._frame_crop, self._decode_size, self._intensity_range)
        item.is_cacheable = isinstance(source, FileItem) and "clipped_extreme" not in image.info
        if not self._allows_clipping:
            check_not_clipped(image, self._intensity_range)
        if self.hash_output in outputs:
            if frame.perceptual_hash is None:
                frame.perceptual_hash = compute_perceptual_hash(hashed_image)
            item.inputs[self.hash_output] = frame.perceptual_hash
        extract = extract_region_view if self._frame_crop or isinstance(source, Region) else extract_view
        # The members of an ensemble share the pixels of a view.
        pixels = {view: extract(image, view) for view in {output.view for output in outputs} if view}
        item.inputs |= {output: pixels[output.view] for output in outputs if output.view}

    def _decode_items(self, items: list[_Item], next_path: Path | None) -> None:
        """Decode a group from `_group_regions`, and release its frame unless the next batch starts with it."""
        for item in items:
            try:
                self._decode_item(item)
            except InputError as error:
                item.error = str(error)
        if isinstance(source := items[0].source, Region) and source.path != next_path:
            self._frames[source.path].image = None

    def _prepare_batch(
        self, sources: Sequence[Source], start: int, map_items: Callable[..., Iterable] = map
    ) -> list[_Item]:
        """Return an item per source of a batch, with its cached results and inputs. Identical files share an item."""
        end = start + self._batch_size
        next_path = next((source.path for source in sources[end : end + 1] if isinstance(source, Region)), None)
        files: dict[str, _Item] = {}
        items = [
            files.setdefault(item.content_hash, item) if isinstance(item.source, FileItem) and not item.error else item
            for group in map_items(self._create_items, _group_regions(sources[start:end], lambda source: source))
            for item in group
        ]
        # The processes of a distributed job must all run the network, whatever their caches hold.
        if files and jax.process_count() == 1:
            for output in self._outputs:
                for content_hash, vector in output.cache.read_vectors(list(files)).items():
                    files[content_hash].results[output] = vector
        pending = [item for item in dict.fromkeys(items) if not item.error and len(item.results) < len(self._outputs)]
        groups = _group_regions(pending, lambda item: item.source)
        list(map_items(functools.partial(self._decode_items, next_path=next_path), groups))
        self._frames = {path: frame for path, frame in self._frames.items() if path == next_path}
        return items

    def _compute_batch(self, items: list[_Item]) -> list[_Item]:
        for output in self._outputs:
            pending = [item for item in dict.fromkeys(items) if output in item.inputs]
            if not pending:
                continue
            vectors = output.compute_batch(np.stack([item.inputs.pop(output) for item in pending]))
            for item, vector in zip(pending, vectors, strict=True):
                item.results[output] = vector
            files = {item.content_hash: item.results[output] for item in pending if item.is_cacheable}
            if files:
                output.cache.write_vectors(files)
        return items

    def process_sources(self, sources: Sequence[Source]) -> Iterator[_Item]:
        """Yield an item per source; the regions of a file must be adjacent. At most two batches are in memory."""
        if len(sources) == 1:  # Threads would only add latency.
            yield from self._compute_batch(self._prepare_batch(sources, 0))
            return
        size = self._batch_size
        with ThreadPoolExecutor(count_usable_cores()) as decoders, ThreadPoolExecutor(1) as prefetcher:
            next_batch = prefetcher.submit(self._prepare_batch, sources, 0, decoders.map)
            for end in range(size, len(sources) + size, size):
                items = next_batch.result()
                next_batch = prefetcher.submit(self._prepare_batch, sources, end, decoders.map)
                yield from self._compute_batch(items)


def embed_files(
    sources: Sequence[Source],
    backbone: Backbone,
    all_views: bool = False,
    with_perceptual_hashes: bool = False,
    allows_clipping: bool = False,
) -> EmbeddingResult:
    """Embed the readable `sources` in the backbone's first view, or in all its views, and list the others.

    Embedding with one of `backbone.members` fills the cache that embedding with the whole ensemble reads. An image
    that is well outside the backbone's intensity range counts as unreadable, unless `allows_clipping`.
    """
    view_count = len(backbone.views) if all_views else 1
    pipeline = _Pipeline(backbone, view_count, with_perceptual_hashes, allows_clipping)
    order = [index for group in _group_regions(range(len(sources)), sources.__getitem__) for index in group]
    features: np.ndarray = np.empty((0, view_count, 0), np.float32)
    hashes: dict[int, tuple[str, ArrayLike]] = {}
    errors = {}
    with create_progress_bar("Embedding" if len(sources) > 1 else None, len(sources), "image") as progress_bar:
        for index, item in zip(order, pipeline.process_sources([sources[index] for index in order]), strict=True):
            progress_bar.update()
            if item.error:
                errors[index] = item.error
                continue
            row = np.concatenate([item.results[output] for output in pipeline.feature_outputs]).reshape(view_count, -1)
            if not hashes:
                features = np.empty((len(sources), *row.shape), np.float32)
            features[index] = row
            hashes[index] = (item.content_hash, item.results.get(pipeline.hash_output, ()))
    indices = sorted(hashes)
    if errors:  # In place, because a copy would double the peak memory.
        for row_index, index in enumerate(indices):
            features[row_index] = features[index]
    return EmbeddingResult(
        [sources[index] for index in indices],
        features[: len(indices)] if all_views else features[: len(indices), 0],
        [hashes[index][0] for index in indices],
        {sources[index]: errors[index] for index in sorted(errors)},
        np.array([hashes[index][1] for index in indices]),
    )


def raise_if_unreadable(unreadable: Mapping[Source, str], source_count: int) -> None:
    """Raise InputError with the first five of the `unreadable` sources, if there are any."""
    if unreadable:
        details = "; ".join(f"{source}: {message}" for source, message in list(unreadable.items())[:5])
        raise InputError(f"{len(unreadable)} of {source_count} images cannot be read. {details}")


def embed(
    paths: object,
    backbone: PathLike | Backbone = DEFAULT_BACKBONE,
    notify: Notify = log_message,
    white_level: float | None = None,
) -> np.ndarray:
    """Compute a feature vector for each image.

    Parameters
    ----------
    paths : image or iterable of images
        An image is a path, a `Region`, a PIL image, encoded bytes, a file object or an array. A directory stands for
        the images under it, in sorted order.
    backbone : str or os.PathLike, optional
        A built-in name, a Hugging Face repository, a checkpoint directory or a network file.
    notify : callable, optional
        Receives a message about the files that were skipped in a directory.
    white_level : float, optional
        The sample value that is white in images with more than 8 bits per sample. By default one range is inferred
        from all such images in the call; set it to give separate calls the same scale. Brighter samples are clipped.

    Returns
    -------
    numpy.ndarray
        Float32 features `[n, d]`, in the order of `paths`.

    Raises
    ------
    InputError
        If there is no image, an image is unreadable, or the backbone cannot be loaded.
    """
    if white_level is not None and not (isinstance(white_level, Real) and 0 < white_level < math.inf):
        raise InputError(f"white_level must be a positive number, got {white_level!r}.")
    sources = collect_sources(paths, notify)
    if not sources:
        raise InputError("paths must contain at least one image, got none.")
    backbone = load_backbone(backbone)
    views = [view._replace(white_level=float(white_level)) if white_level else view for view in backbone.views]
    result = embed_files(
        sources, backbone.with_views(calibrate_views(views, sources)), allows_clipping=bool(white_level)
    )
    raise_if_unreadable(result.unreadable, len(sources))
    return result.features
