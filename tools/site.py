"""MkDocs hooks that put the files from outside docs/ into the site, so that links work there as in the repository."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    outside = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "LICENSE", ROOT / "tests" / "public_api.txt"]
    outside += [path for path in (ROOT / "examples").rglob("*") if path.suffix in (".py", ".yaml")]
    for name, path in {"index.md": ROOT / "README.md", **{p.relative_to(ROOT).as_posix(): p for p in outside}}.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **others):
    return markdown.replace("](docs/", "](").replace("](../", "](")
