"""The links, flags, configs and code names in the docs refer to things that exist."""

import re
import runpy
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("projects/*/*.md")])
# The changelog names removed types, and api.md is generated from the source.
MANUAL_PAGES = [page for page in PAGES if page.name not in ("CHANGELOG.md", "api.md")]
UPSTREAM_NAMES = {"DetInferencer", "ResNetV1c", "PhotoMetricDistortion"}


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def list_inline_tokens(page):
    return [child for token in parse_page(page) for child in token.children or []]


def list_links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in list_inline_tokens(page))
    return [link for link in map(urlsplit, filter(None, targets)) if not link.scheme]


def list_anchors(page):
    """GitHub's anchors: lowercase, without punctuation, and with hyphens for spaces."""
    tokens = parse_page(page)
    titles = [tokens[i + 1].content for i, x in enumerate(tokens) if x.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def list_code_spans(page):
    return [token.content for token in list_inline_tokens(page) if token.type == "code_inline"]


@pytest.fixture(scope="module")
def source_text():
    directories = ("wsod_fss", "configs", "tools", "benchmarks")
    return "\n".join(x.read_text() for name in directories for x in (ROOT / name).rglob("*.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    for link in list_links(page):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in list_anchors(target), link.geturl()


def test_readme_links_to_every_page():
    linked = {ROOT / link.path for link in list_links(ROOT / "README.md")}
    assert {*ROOT.glob("docs/*.md")} - linked == set()


def test_configs_page_lists_exactly_the_configs():
    spans = list_code_spans(ROOT / "docs/configs.md")
    listed = {span for span in spans if re.fullmatch(r"\w+\.py", span)}
    assert listed == {path.name for path in ROOT.glob("configs/*.py")}


def test_model_index_has_the_scores_of_the_results_pages():
    index = yaml.safe_load((ROOT / "model-index.yml").read_text())
    pages = {item["Name"]: (ROOT / item["README"]).read_text() for item in index["Collections"]}
    for model in index["Models"]:
        assert (ROOT / model["Config"]).is_file()
        (row,) = re.findall(rf"^\| `{model['Name']}`.*", pages[model["In Collection"]], re.M)
        for score in model["Results"][0]["Metrics"].values():
            assert f"| {score:.1f} " in row


def test_configs_page_lists_every_tool():
    listed = {span.split()[0] for span in list_code_spans(ROOT / "docs/configs.md")}
    assert {path.name for path in ROOT.glob("tools/*.py")} - listed == {"train.py", "test.py"}


def test_flags_and_class_names_exist_in_the_source(source_text):
    known = {*re.findall(r'"(--[\w-]+)"', source_text), *re.findall(r"\w+", source_text)}
    missing = {
        (page.name, name)
        for page in MANUAL_PAGES
        for span in list_code_spans(page)
        if not span.startswith("pip ")
        for name in re.findall(r"(?<!\S)--[a-z][\w-]+|^[A-Z][a-z]+[A-Z]\w+$", span)
        if name not in known | UPSTREAM_NAMES
    }
    assert missing == set()


def test_methods_page_names_the_file_of_each_definition():
    pattern = r"\| (`\w.*) \| `(\S+\.py)` \|"
    rows = re.findall(pattern, (ROOT / "docs/methods.md").read_text())
    assert len(rows) == 16
    for cell, file_name in rows:
        source = (ROOT / "wsod_fss/models" / file_name).read_text()
        names = re.findall(r"\w+", " ".join(re.findall(r"`(\S+)`", cell.split("around")[0])))
        assert {*names} <= {*re.findall(r"(?:class|def) (\w+)", source)}, cell


def test_architecture_page_lists_the_import_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    table = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    layers = [cell.replace("`", "").replace(",", " |") for cell in cells]
    assert layers == contracts["contracts"][0]["layers"]


def test_api_reference_is_current():
    generate_reference = runpy.run_path(str(ROOT / "docs/generate_api.py"))["generate_reference"]
    is_current = (ROOT / "docs/api.md").read_text() == generate_reference()
    assert is_current, "docs/api.md is stale. Run: make docs"
