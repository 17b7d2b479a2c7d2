"""MkDocs hooks. The pages are written to be read in the repository; these add what a site needs from outside docs/."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
MODULES = ["", ".attention", ".pipeline", ".training", ".torch", ".cli"]
MODULES += [f".solvers.{name}" for name in ("tsunami", "bundle", "voronoi", "flux", "maxcut", "llm")]
_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")


class FenceExamples(griffe.Extension):
    """Markdown would take a doctest for a quotation."""

    def on_instance(self, *, obj: Any, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)


def _page_of(path: Path) -> str:
    """Where a file of the repository is in the site."""
    if path.is_relative_to(ROOT / "docs"):
        return path.relative_to(ROOT / "docs").as_posix()
    name = path.relative_to(ROOT).as_posix()
    return PAGES.get(name, f"source/{name}.md")


def _listing(path: Path) -> str:
    """A page that shows a file, or names those of a folder."""
    if path.is_dir():
        text = "\n".join(sorted(child.name for child in path.iterdir() if child.name != "__pycache__"))
    else:
        text = path.read_text()
    return f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{text}\n````\n"


def on_files(files: Any, config: Any) -> Any:
    """Add the README, the reference from the docstrings, and a page for each source file that a page links to."""
    sources = [ROOT / name for name in PAGES] + sorted((ROOT / "docs").glob("*.md"))
    linked = {(page.parent / target).resolve() for page in sources for target in _LINK.findall(page.read_text())}
    pages = {page: (ROOT / name).read_text() for name, page in PAGES.items()}
    pages["reference.md"] = "# Reference\n\n" + "".join(f"::: hpcpar{module}\n\n" for module in MODULES)
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    for path in sorted(path for path in linked if _page_of(path).startswith("source/")):
        listing = File.generated(config, _page_of(path), content=_listing(path))
        listing.inclusion = listing.inclusion.NOT_IN_NAV
        files.append(listing)
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Point the links at those pages."""
    if page.file.src_uri.startswith("source/"):
        return markdown
    folder = ROOT if page.file.src_uri in PAGES.values() else ROOT / "docs"
    return _LINK.sub(lambda target: _page_of((folder / target[0]).resolve()), markdown)
