"""Write docs/api.md from the signatures and docstrings of the public names. Run `make docs`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path

OUTPUT_PATH = Path(__file__).with_name("api.md")
MODULES = (
    *("apis", "results", "errors", "models", "datasets", "proposals"),
    *("evaluation", "engine", "visualization"),
)
HEADER = """# API reference

`make docs` generates this page from the docstrings. A constructor's arguments are also the keys of its config, and `**kwargs` go to the base class. In shapes, B is the batch size, K the number of shots, and C the number of classes or channels.
"""  # noqa: E501
MAX_LINE_LENGTH = 96


def format_docstring(node: ast.ClassDef | ast.FunctionDef) -> str:
    """Return the docstring as Markdown; the entries of a section such as `Args:` become a list."""
    paragraphs = []
    for paragraph in (ast.get_docstring(node) or "").split("\n\n"):
        if re.match(r"\w+:\n", paragraph):
            title, *entries = re.split(r"\n {4}(?=\S)", paragraph)
            items = (re.sub(r"^([\w, ]+):", r"`\1`:", " ".join(x.split())) for x in entries)
            paragraphs.append(f"{title}\n\n" + "\n".join(f"- {item}" for item in items))
        else:
            paragraphs.append(" ".join(paragraph.split()))
    return "\n\n".join(paragraphs)


def format_arguments(function: ast.FunctionDef) -> list[str]:
    """Return each parameter with its default, without `self`, `cls` and annotations."""
    arguments = function.args

    def join_defaults(parameters: list[ast.arg], defaults: list) -> list[str]:
        padded = [None] * (len(parameters) - len(defaults)) + defaults
        return [
            parameter.arg + (f"={ast.unparse(default)}" if default else "")
            for parameter, default in zip(parameters, padded, strict=True)
            if parameter.arg not in ("self", "cls")
        ]

    parts = join_defaults(arguments.args, arguments.defaults)
    if arguments.vararg or arguments.kwonlyargs:
        parts.append(f"*{arguments.vararg.arg if arguments.vararg else ''}")
    parts += join_defaults(arguments.kwonlyargs, arguments.kw_defaults)
    return parts + ([f"**{arguments.kwarg.arg}"] if arguments.kwarg else [])


def format_signature(name: str, arguments: list[str]) -> str:
    """Return a code block of the call, wrapped between arguments."""
    lines = [f"{name}("]
    for argument in arguments:
        if len(lines[-1]) + len(argument) > MAX_LINE_LENGTH:
            lines.append("    ")
        lines[-1] += f"{argument}, "
    text = "\n".join(line.rstrip() for line in lines).removesuffix(",")
    return f"```text\n{text})\n```"


def iterate_members(node: ast.ClassDef) -> Iterator[str]:
    """Yield a list item for each public method, property and attribute that has a docstring."""
    for member, following in pairwise([*node.body, None]):
        if isinstance(member, ast.FunctionDef) and not re.match(r"_(?!_call__)", member.name):
            is_property = any("property" in ast.unparse(x) for x in member.decorator_list)
            call = "" if is_property else f"({', '.join(format_arguments(member))})"
            if docstring := format_docstring(member):
                yield f"- `{member.name}{call}`: {textwrap.indent(docstring, '  ').lstrip()}"
        elif isinstance(member, ast.AnnAssign) and isinstance(following, ast.Expr):
            yield f"- `{ast.unparse(member.target)}`: {ast.literal_eval(following.value)}"


def parse_definition(item: object) -> ast.ClassDef | ast.FunctionDef:
    """Return the syntax tree of a class or function."""
    body = ast.parse(inspect.getsource(inspect.getmodule(item))).body
    return next(node for node in body if getattr(node, "name", None) == item.__name__)


def iterate_class_sections(item: type, node: ast.ClassDef) -> Iterator[str]:
    """Yield a class's constructor, base class, docstring and members."""
    methods = {x.name: x for x in node.body if isinstance(x, ast.FunctionDef)}
    fields = [x for x in node.body if isinstance(x, ast.AnnAssign)]
    if "__init__" in methods:
        yield format_signature(node.name, format_arguments(methods["__init__"]))
    elif hasattr(item, "__match_args__"):  # A dataclass or a named tuple.
        arguments = [
            ast.unparse(x.target)
            + (f"={ast.unparse(x.value)}" if x.value and not isinstance(x.value, ast.Call) else "")
            for x in fields
        ]
        yield format_signature(node.name, arguments)
    base, package = item.__base__, item.__base__.__module__.partition(".")[0]
    if package not in ("builtins", "abc", "torch"):
        yield f"Base class: `{'' if package == 'wsod_fss' else f'{package}.'}{base.__name__}`."
    yield format_docstring(node)
    if members := list(iterate_members(node)):
        yield "Members:\n\n" + "\n".join(members)


def generate_reference() -> str:
    """Return the content of api.md."""
    links = (f"[`wsod_fss.{name}`](#wsod_fss{name})" for name in MODULES)
    sections = [HEADER.strip(), f"Modules: {', '.join(links)}."]
    for module in (import_module(f"wsod_fss.{name}") for name in MODULES):
        sections.append(f"## {module.__name__}")
        classes = inspect.getmembers(module, inspect.isclass)
        own_names = [name for name, item in classes if item.__module__ == module.__name__]
        for name in sorted(getattr(module, "__all__", own_names), key=str.lower):
            node = parse_definition(item := getattr(module, name))
            sections.append(f"### {name}")
            if isinstance(node, ast.ClassDef):
                sections += iterate_class_sections(item, node)
            else:
                sections += [format_signature(name, format_arguments(node)), format_docstring(node)]
    return "\n\n".join(filter(None, sections)) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), encoding="utf-8")
