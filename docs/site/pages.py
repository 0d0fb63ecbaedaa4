"""MkDocs hooks. The pages link as they do in the repository, and these make that a site."""

import os
import re
from pathlib import Path

import click
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

from hptio.cli import main

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def uri_of(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    if path == ROOT / "README.md":
        return "index.md"
    return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def targets(path: Path) -> list[Path]:
    links = LINK.findall(path.read_text()) if path.suffix == ".md" else []
    return [(path.parent / link).resolve() for link in links]


def as_page(path: Path) -> str:
    """The file's text, with each link leading to its target's place on the site."""
    text = path.read_text()
    if path.suffix != ".md":
        return f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{text}````\n"
    here = os.path.dirname(uri_of(path))
    return LINK.sub(
        lambda link: os.path.relpath(uri_of((path.parent / link[0]).resolve()), here), text
    )


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the README as the home page, and whatever else the pages link to outside docs/."""
    waiting = [ROOT / "README.md", *DOCS.rglob("*.md")]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        found = {target for target in targets(path) if target.is_file()} - seen
        seen |= found
        waiting += found
        if path.is_relative_to(DOCS):
            if path.suffix == ".md":
                files.src_uris[uri_of(path)].content_string = as_page(path)
        else:
            level = InclusionLevel.NOT_IN_NAV
            page = File.generated(config, uri_of(path), content=as_page(path), inclusion=level)
            files.append(page)


def commands() -> str:
    """Each `--help` as the terminal shows it, with its examples."""
    top = main.make_context("hptio", [], resilient_parsing=True, terminal_width=80)
    below = [click.Context(each, top, name) for name, each in main.commands.items()]
    for group in [context for context in below if isinstance(context.command, click.Group)]:
        below += [click.Context(each, group, name) for name, each in group.command.commands.items()]
    return "\n".join(
        f"## `{context.command_path}`\n\n```text\n{context.get_help()}\n```\n"
        for context in [top, *below]
    )


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Fill in the commands, and show only the members in the record of the public API."""
    record = (ROOT / "fixtures/public_api.txt").read_text()

    def with_members(line: re.Match[str]) -> str:
        names = re.findall(rf"^{re.escape(line[1])}\.([A-Za-z]\w*)", record, re.M)
        return f"{line[0]}\n    options:\n      members: {list(dict.fromkeys(names))}"

    markdown = re.sub("<!-- commands -->", lambda _: commands(), markdown)
    return re.sub(r"^::: (hptio\S*)$", with_members, markdown, flags=re.M)
