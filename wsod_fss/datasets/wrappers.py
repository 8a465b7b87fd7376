"""Looking through `ConcatDataset`, `RepeatDataset` and other wrappers."""

from typing import Any


def list_leaf_datasets(dataset: Any) -> list[Any]:
    """Return the innermost datasets of a built dataset, or the innermost configs of a config."""
    fields = dataset if isinstance(dataset, dict) else vars(dataset)
    children = fields.get("datasets") or ([fields["dataset"]] if "dataset" in fields else [])
    return [leaf for child in children for leaf in list_leaf_datasets(child)] or [dataset]


def describe_dataset(dataset: Any) -> str | None:
    """Join the leaf datasets' `description`s."""
    descriptions = [getattr(leaf, "description", None) for leaf in list_leaf_datasets(dataset)]
    return "; ".join(filter(None, descriptions)) or None
