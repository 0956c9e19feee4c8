"""Sidecar files, which belong to a photo by their names, and file names that keep that association."""

import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

_SIDECAR_EXTENSIONS = frozenset(
    (  # noqa: SIM905
        ".xmp .aae .acr .pp3 .arp .dop .on1 .cos .comask .dr4 .nksc"  # edits
        " .json .xml .txt .caption .yml .yaml .exif .gpx .jgw .pgw .tfw .wld .prj"  # metadata and annotations
        " .mov .mp4 .mp .m4v .avi .wav .thm"  # live photos and voice notes
        " .3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .gpr .iiq .kdc .mef .mos .mrw .nef .nrw .orf .ori .pef .raf .raw"
        " .rw2 .rwl .sr2 .srf .srw .x3f"
    ).split()
)
_MAX_NAME_BYTES = 255


def _is_sidecar_name(name: str) -> bool:
    """Return True if `name` has the extension of a sidecar."""
    return os.path.splitext(name)[1].lower() in _SIDECAR_EXTENSIONS


def _strip_sidecar_extensions(name: str) -> str:
    """Return `IMG_1` for `IMG_1.CR2.xmp`, and `IMG_1.JPG` for `IMG_1.JPG.xmp`."""
    while _is_sidecar_name(name):
        name = os.path.splitext(name)[0]
    return name


def _list_names(directory: Path) -> list[str]:
    """Return the sorted names in `directory`, or none if it cannot be listed."""
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def find_sidecars(photos: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return the sidecars of each photo that has any. One that fits several photos belongs to the first by name.

    A sidecar is named by the photo's stem and sidecar extensions, or starts with the photo's whole name.
    """
    photo_names = defaultdict(set)
    for photo in photos:
        photo_names[photo.parent].add(photo.name)
    sidecars = defaultdict(list)
    for directory, names in photo_names.items():
        by_stem = {os.path.splitext(name)[0]: name for name in sorted(names, reverse=True)}
        by_name = {name: name for name in names}
        owners = {key.lower(): name for key, name in (by_stem | by_name).items()} | by_stem | by_name
        for name in filter(_is_sidecar_name, _list_names(directory)):
            stem = _strip_sidecar_extensions(name)
            # The last form is Google Takeout's IMG_1.JPG.supplemental-metadata.json.
            owner = owners.get(stem) or owners.get(stem.lower()) or by_name.get(os.path.splitext(stem)[0])
            if owner and name not in names and (directory / name).is_file():
                sidecars[directory / owner].append(directory / name)
    return dict(sidecars)


def get_name_ending(file: Path, photo: Path) -> str:
    """Return what follows the stem of `photo` in the name of `file`, which is the photo or one of its sidecars."""
    return file.name[len(photo.stem) :]


class NameAllocator:
    """Allocates one unused stem to a photo and its sidecars. Case is ignored, as many file systems ignore it.

    Files of different origins never share a stem if either has a sidecar, which would then belong to both.
    """

    def __init__(self, origins: Mapping[Path, Path]) -> None:
        """`origins` maps files in the output directory to their source directories."""
        self._origins = origins
        self._names: dict[Path, set[str]] = {}
        self._stem_users = defaultdict[tuple[Path, str], set[tuple[Path | None, bool]]](set)
        self._next_numbers: dict[tuple[Path, str], int] = {}

    def _get_names(self, directory: Path) -> set[str]:
        """Return the used names of `directory`, which is listed once."""
        if directory not in self._names:
            self._names[directory] = set()
            for name in _list_names(directory):
                self.reserve_path(directory / name, self._origins.get(directory / name))
        return self._names[directory]

    def reserve_path(self, path: Path, origin: Path | None) -> None:
        """Mark `path` as used by a file from the directory `origin`."""
        self._get_names(path.parent).add(path.name.casefold())
        is_sidecar = _is_sidecar_name(path.name)
        stem = _strip_sidecar_extensions(path.name) if is_sidecar else path.stem
        self._stem_users[path.parent, stem.casefold()].add((origin, is_sidecar))

    def allocate_paths(
        self, directory: Path, stem: str, endings: Sequence[str], origin: Path | None, own_paths: Collection[Path]
    ) -> list[Path]:
        """Reserve `directory / (stem + ending)` for all `endings`, the photo's first, numbering the stem if needed.

        `own_paths` are used by these same files, and so count as free.
        """
        names = self._get_names(directory)

        def is_free(candidate: str) -> bool:
            keys = (candidate.casefold(), (candidate + endings[0]).casefold())
            users = (user for key in keys for user in self._stem_users.get((directory, key), ()))
            if any(other != origin and (is_sidecar or len(endings) > 1) for other, is_sidecar in users):
                return False
            used = (candidate + ending for ending in endings if (candidate + ending).casefold() in names)
            return all(directory / name in own_paths for name in used)

        candidate = stem
        max_stem_bytes = _MAX_NAME_BYTES - max(len(os.fsencode(ending)) for ending in endings)
        for number in itertools.count(self._next_numbers.get((directory, stem), 2)):
            if is_free(candidate):
                break
            self._next_numbers[directory, stem] = number + 1
            prefix = stem
            while prefix and len(os.fsencode(f"{prefix} ({number})")) > max_stem_bytes:
                prefix = prefix[:-1]
            candidate = f"{prefix} ({number})"
        paths = [directory / (candidate + ending) for ending in endings]
        for path in paths:
            self.reserve_path(path, origin)
        return paths
