"""The stored result of each image, from which every output file can be regenerated."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wsod_fss.exporters.labels import ImageLabels
from wsod_fss.fileio.atomic import write_atomically
from wsod_fss.fileio.hashing import hash_file_cached, hash_json, read_stat_signature
from wsod_fss.jobs.output_directory import STATE_DIRECTORY


@dataclass
class FileVersion:
    """Identifies a file's content. An unchanged `stat_signature` avoids hashing it again."""

    stat_signature: list[int]
    content_hash: str


def read_file_version(path: Path, known: FileVersion | None = None) -> FileVersion:
    """Return `known` if it is current. The version of an unreadable file has an empty hash."""
    try:
        stat_signature = read_stat_signature(path)
        if known and known.stat_signature == stat_signature:
            return known
        return FileVersion(stat_signature, hash_file_cached(path))
    except OSError:
        return FileVersion([], "")


@dataclass
class Record:
    """One image's predictions, and the version of the file that they were made from."""

    version: FileVersion
    labels: ImageLabels
    report_entry: dict[str, Any]
    file_hashes: dict[str, str] = field(default_factory=dict)
    """The content hash of each label file written from this record, by file name."""
    source: str = ""
    """The image path, relative to the output directory, that those files refer to."""
    yolo_image: str = ""
    """The file name of the image's symlink or copy in the YOLO dataset."""
    yolo_checksum: str = ""
    """The checksum by which its YOLO label file is recognized as unedited."""

    def read_matching_version(self, path: Path) -> FileVersion | None:
        """Return the version of the file at `path` if it has the content that was labeled."""
        version = read_file_version(path, self.version)
        is_match = version.content_hash and version.content_hash == self.version.content_hash
        return version if is_match else None


def get_record_path(out: Path, image_name: str) -> Path:
    """Return the path of an image's record under the output directory `out`."""
    return out / STATE_DIRECTORY / "records" / f"{hash_json(image_name)}.json"


def read_record(out: Path, image_name: str) -> Record | None:
    """Return None if the record is missing or damaged, so that the image is labeled again."""
    try:
        fields = json.loads(get_record_path(out, image_name).read_bytes())
        version = FileVersion(**fields.pop("version"))
        return Record(version, ImageLabels.from_json(fields.pop("labels")), **fields)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write_record(out: Path, record: Record) -> None:
    """Store a record atomically, which marks its image as complete."""
    write_atomically(get_record_path(out, record.labels.name), json.dumps(record, default=vars))
