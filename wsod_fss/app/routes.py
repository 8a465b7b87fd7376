"""The HTTP routes. An error's response is JSON with its message in `error`."""

import mimetypes
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, Response, abort, current_app, request
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from wsod_fss.app import schemas
from wsod_fss.app.access import AccessControl
from wsod_fss.app.jobs import format_command
from wsod_fss.app.project import Task
from wsod_fss.app.session import Session
from wsod_fss.app.tag_file import convert_tag_table
from wsod_fss.app.tag_import import read_uploaded_tags
from wsod_fss.app.views import TaskView, describe_state, describe_tag_table
from wsod_fss.errors import InputError
from wsod_fss.images.decoding import read_image_size
from wsod_fss.images.drawing import encode_jpeg

api = Blueprint("api", __name__, url_prefix="/api")


def create_flask_app(session: Session, access: AccessControl) -> Flask:
    """Create the WSGI application. `access` checks every request, including static files."""
    mimetypes.add_type("text/javascript", ".js")  # The Windows registry may say text/plain.
    app = Flask(__name__)
    app.extensions["session"] = session
    app.before_request(access.check_request)
    app.after_request(access.finish_response)
    app.register_error_handler(Exception, _describe_error)
    app.add_url_rule("/", "index", lambda: app.send_static_file("index.html"))
    app.register_blueprint(api)
    return app


def _describe_error(error: Exception) -> tuple[dict[str, Any], int]:
    if isinstance(error, HTTPException):
        return {"error": error.description}, error.code or 500
    if isinstance(error, ValidationError):
        detail = error.errors()[0]
        return {"error": f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}."}, 400
    if isinstance(error, InputError):
        return {"error": str(error)}, 400
    current_app.logger.error("%s %s failed", request.method, request.path, exc_info=error)
    return {"error": f"{type(error).__name__}: {error}"}, 500


def _get_session() -> Session:
    return current_app.extensions["session"]


def _get_task() -> Task:
    return schemas.TaskQuery.model_validate(request.args.to_dict()).task


def _lock_session(route: Callable[..., Any]) -> Callable[..., Any]:
    """Call `route` with the locked session as its first argument. None becomes an empty object."""

    @wraps(route)
    def call_route(**parameters: Any) -> Any:
        with _get_session().lock:
            return route(_get_session(), **parameters) or {}

    return call_route


@api.before_request
def _check_image_index() -> None:
    index = (request.view_args or {}).get("index")
    if index is not None and index >= len(_get_session().images.names):
        abort(404, f"There is no image with index {index}.")


@api.get("/state")
@_lock_session
def _get_state(session: Session) -> dict:
    return describe_state(session, schemas.GalleryQuery.model_validate(request.args.to_dict()))


@api.post("/directory")
@_lock_session
def _open_directory(session: Session) -> None:
    path = schemas.DirectoryRequest.model_validate(request.json).path
    # File managers copy a path with quotation marks.
    session.project.open_images(Path(path.strip().strip("\"'")).expanduser())


@api.post("/classes")
@_lock_session
def _add_class(session: Session) -> dict:
    name = schemas.ClassRequest.model_validate(request.json).name
    return {"name": session.project.add_classes([name])[name]}


@api.patch("/classes")
@_lock_session
def _rename_class(session: Session) -> None:
    body = schemas.ClassRequest.model_validate(request.json)
    session.project.rename_class(body.name, body.new_name)
    session.discard_predictions(body.name)


@api.delete("/classes")
@_lock_session
def _remove_class(session: Session) -> None:
    name = schemas.ClassRequest.model_validate(request.json).name
    session.project.remove_class(name)
    session.discard_predictions(name)


@api.get("/images/<int:index>")
@_lock_session
def _get_image(session: Session, index: int) -> dict:
    return TaskView(session, _get_task()).describe_image(index)


@api.get("/images/<int:index>/pixels")
def _get_pixels(index: int) -> Response:
    rgb = _get_session().images.read_editor_image(index)
    return Response(encode_jpeg(rgb, quality=95), mimetype="image/jpeg")


@api.get("/images/<int:index>/thumbnail")
def _get_thumbnail(index: int) -> Response:
    with _get_session().lock:
        view = TaskView(_get_session(), _get_task())
    rgb = view.images.draw_thumbnail(index, view.get_displayed_annotation(index), view.classes)
    return Response(encode_jpeg(rgb), mimetype="image/jpeg")


@api.route("/images/<int:index>/annotation", methods=["PUT", "DELETE"])
@_lock_session
def _save_annotation(session: Session, index: int) -> None:
    annotation = None
    if request.method == "PUT":
        size = read_image_size(session.images.get_path(index))
        body = schemas.AnnotationRequest.model_validate(request.json)
        annotation = body.convert_to_annotation(size)
        for name, spelling in session.project.add_classes(annotation.class_names).items():
            annotation = annotation.rename_class(name, spelling)
    session.project.update_annotations(_get_task(), {session.images.names[index]: annotation})


@api.put("/images/<int:index>/tags")
@_lock_session
def _save_tags(session: Session, index: int) -> None:
    name, tags = session.images.names[index], schemas.TagsRequest.model_validate(request.json).tags
    if (annotation := session.project.read_annotations("detect").get(name)) and annotation.boxes:
        raise InputError(f"{name}: its boxes determine its tags. Edit or clear the boxes.")
    session.project.update_tags({name: None if tags is None else dict(tags)})


@api.post("/tags")
@_lock_session
def _import_tags(session: Session) -> dict:
    form = schemas.TagImportForm.model_validate_json(request.form["options"])
    table = read_uploaded_tags(session.images.root, request.files.get("file"), form)
    tags = convert_tag_table(table)
    replaced_count = len(tags.keys() & session.project.read_tags().keys())
    if form.apply:
        session.project.update_tags(tags)
    return describe_tag_table(table) | {"replaced_count": replaced_count}


@api.post("/jobs/predict")
@_lock_session
def _start_prediction(session: Session) -> None:
    body = schemas.PredictionRequest.model_validate(request.json)
    session.start_prediction(body.task, body.first_indices)


def _start_command(start: Callable[[list[str]], None], arguments: list[str], dry_run: bool) -> dict:
    if not dry_run:
        start(arguments)
    return {"command": format_command(arguments)}


@api.post("/jobs/fit")
@_lock_session
def _start_fit(session: Session) -> dict:
    body = schemas.FitRequest.model_validate(request.json)
    arguments = session.get_fit_arguments(body.epochs, body.fine_tune)
    return _start_command(session.start_fit, arguments, body.dry_run)


@api.post("/jobs/export")
@_lock_session
def _start_export(session: Session) -> dict:
    body = schemas.ExportRequest.model_validate(request.json)
    arguments = session.get_export_arguments(body.task, body.formats)
    return _start_command(session.start_export, arguments, body.dry_run)


@api.post("/jobs/cancel")
@_lock_session
def _cancel_job(session: Session) -> None:
    session.runner.cancel_job()
