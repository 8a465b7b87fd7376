"""Loading a user's tag file or class directories into the project."""

import tempfile
from dataclasses import replace
from pathlib import Path

from werkzeug.datastructures import FileStorage

from wsod_fss.annotations.tag_table import TagTable
from wsod_fss.annotations.tags.reader import read_tags
from wsod_fss.app.schemas import TagImportForm
from wsod_fss.errors import InputError
from wsod_fss.jobs.output_directory import find_output_directories

TAG_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".xml")


def read_uploaded_tags(root: Path, upload: FileStorage | None, form: TagImportForm) -> TagTable:
    """Read `upload` as `fit --tags` does, or without it, the class directories in `root`."""
    options = form.model_dump(exclude={"apply"})
    options["exclude_paths"] = find_output_directories([root])
    if upload is None:
        return read_tags(root, **options)
    name = upload.filename or ""
    if (suffix := Path(name).suffix.lower()) not in TAG_FILE_SUFFIXES:
        raise InputError(f"{name}: not a tag file. Choose one of {', '.join(TAG_FILE_SUFFIXES)}.")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"tags{suffix}")
        upload.save(path)
        try:
            table = read_tags(root, path, **options)
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from None
    return replace(table, notes=[note.replace(str(path), name) for note in table.notes])
