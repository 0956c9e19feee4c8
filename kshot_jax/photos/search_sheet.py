"""The contact sheet of a search."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kshot_jax.data.regions import FrameCrop
from kshot_jax.photos.outputs import MAX_CARDS
from kshot_jax.photos.search import SearchHit
from kshot_jax.photos.thumbnails import encode_thumbnail_uri
from kshot_jax.progress import format_list
from kshot_jax.report.page import write_page

_TITLE = "Search results"


def write_search_sheet(
    path: Path, hits: Sequence[SearchHit], text: str | None, examples: Sequence[Path], crop: FrameCrop | None
) -> None:
    """Write a self-contained page with the query, and each hit's thumbnail, rank, score and path."""

    def create_card(rank: int, hit: SearchHit) -> dict[str, object]:
        lines = [str(hit.path), f"Score {hit.score:.2f}"]
        return {"image": encode_thumbnail_uri(hit.path, crop), "title": str(rank), "lines": lines}

    def create_blocks() -> Iterator[dict[str, object]]:
        if text:
            yield {"paragraph": f"Text: {text}"}
        if examples:
            yield {"paragraph": f"Examples: {format_list(examples)}"}
        if len(hits) > MAX_CARDS:
            yield {"paragraph": f"The first {MAX_CARDS:,} of {len(hits):,} photos."}
        yield {"cards": [create_card(rank, hit) for rank, hit in enumerate(hits[:MAX_CARDS], start=1)]}

    write_page(path, _TITLE, create_blocks())


def is_search_sheet(path: Path) -> bool:
    """Return True if `path` starts like a page from `write_search_sheet`."""
    with path.open("rb") as file:
        return f"<title>{_TITLE}</title>".encode() in file.read(2000)
