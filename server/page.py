"""The files of the page at `/`. They hold nothing private, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILES = {
    "/" if file.name == "index.html" else f"/static/{file.name}": file
    for file in (files("logitd.server") / "static").iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}
PAGE_PATHS = tuple(_FILES)


def page_file(path: str) -> Response:
    file = _FILES[path]
    return Response(file.read_bytes(), media_type=_MEDIA_TYPES[PurePath(file.name).suffix])
