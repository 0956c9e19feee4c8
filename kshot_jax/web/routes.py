"""The page's routes. A GET reads the current snapshot; a POST that changes it goes through the worker."""

import io
from collections.abc import Sequence
from pathlib import Path

import flask

from kshot_jax.errors import InputError
from kshot_jax.photos.search import embed_query
from kshot_jax.photos.thumbnails import encode_thumbnail
from kshot_jax.web.edits import Fields, embed_approximate_photos
from kshot_jax.web.outputs import format_csv, sort_collection
from kshot_jax.web.responses import Card, EditResponse, StateResponse
from kshot_jax.web.session import Session
from kshot_jax.web.snapshot import Snapshot
from kshot_jax.web.summary import summarize_snapshot
from kshot_jax.web.views import View, create_cards, find_nearest_labelled, list_page

STATIC_DIRECTORY = Path(__file__).parent / "static"
# A Windows registry may map .js to text/plain, which browsers refuse to run.
_MIME_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml", ".html": "text/html"}
_MAX_PAGE_SIZE = 60
_IMAGE_SIDES = {"small": 360, "full": 1600}


def create_blueprint(session: Session) -> flask.Blueprint:
    blueprint = flask.Blueprint("page", __name__)
    worker = session.worker
    backbone = worker.store.backbone

    def create_state(snapshot: Snapshot, client: str, view: View, shown: Sequence[str], count: int) -> StateResponse:
        page = list_page(snapshot, view, shown, min(max(count, 0), _MAX_PAGE_SIZE))
        return StateResponse(
            summary=summarize_snapshot(session, snapshot, client),
            cards=create_cards(snapshot, view, [*shown, *page.hashes]),
            groups=page.groups,
            has_more=page.has_more,
        )

    @blueprint.get("/", defaults={"name": "index.html"})
    @blueprint.get("/static/<name>")
    def get_static_file(name: str) -> flask.Response:
        return flask.send_from_directory(STATIC_DIRECTORY, name, mimetype=_MIME_TYPES.get(Path(name).suffix))

    @blueprint.get("/images/<key>/<any(small, full):size>")
    def get_image(key: str, size: str) -> flask.Response:
        """Serve a photo by its content hash, so that no request can name a file."""
        path = worker.snapshot.collection.path_by_hash.get(key) or flask.abort(404)
        view = backbone.preprocessing
        jpeg = encode_thumbnail(path, _IMAGE_SIDES[size], view.intensity_range, view.frame_crop)
        return flask.Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})

    @blueprint.get("/api/version")
    def get_version() -> dict[str, int]:
        return {"version": worker.snapshot.version}

    @blueprint.get("/api/state")
    def get_state() -> StateResponse:
        query = flask.request.args
        count = query.get("count", 0, type=int)
        text = query.get("text", "").strip()
        shown, examples = (query.get(name, "").replace(".", " ").split() for name in ("shown", "examples"))
        text_vector = embed_query(text, backbone) if text and count > 0 else None
        is_confident_first = query.get("order") == "descending"
        view = View(query.get("view", "suggested"), query.get("name", ""), is_confident_first, text_vector, examples)
        return create_state(worker.snapshot, query.get("client", ""), view, shown, count)

    @blueprint.get("/api/nearest-labelled/<key>")
    def get_nearest_labelled(key: str) -> dict[str, list[Card]]:
        return {"cards": find_nearest_labelled(worker.snapshot, key)}

    @blueprint.post("/api/suggestions")
    def post_suggestions() -> StateResponse:
        request = Fields(flask.request.get_json())
        count = request.get("count", int)
        if not 1 <= count <= _MAX_PAGE_SIZE:
            raise InputError(f"count must be from 1 to {_MAX_PAGE_SIZE}, got {count}.")
        snapshot, hashes = worker.suggest_photos(count, request.get_ids("passed_ids"))
        return create_state(snapshot, request.get("client", str), View("suggested"), hashes, 0)

    @blueprint.post("/api/edits")
    def post_edit() -> EditResponse:
        request = Fields(flask.request.get_json())
        return worker.submit_edit(request, embed_approximate_photos(worker.snapshot, request, backbone))

    @blueprint.post("/api/priority")
    def post_priority() -> dict[str, str]:
        session.scanner.prioritize_photos(Fields(flask.request.get_json()).get_ids("ids"))
        return {}

    @blueprint.post("/api/sort")
    def post_sort() -> dict[str, str]:
        allows_partial = Fields(flask.request.get_json()).get("allows_partial", bool)
        return {"message": sort_collection(session, allows_partial)}

    @blueprint.post("/api/csv")
    def post_csv() -> flask.Response:
        allows_partial = Fields(flask.request.get_json()).get("allows_partial", bool)
        content = format_csv(session, allows_partial).encode(errors="backslashreplace")
        return flask.send_file(io.BytesIO(content), "text/csv")

    return blueprint
