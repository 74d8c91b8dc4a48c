"""One HTML page about a run or a scored file."""

from pathlib import Path

from jinja2 import Environment, PackageLoader

from srt.reporting.folder import RunFolder
from srt.reporting.pages import run_page, scores_page


def write_report(source: Path, output: Path | None = None) -> Path:
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"End the report's name in .html, not {output.name!r}.")
    if source.is_file():
        page, default = scores_page(source), source.with_name(f"{source.name}.html")
    else:
        folder = RunFolder.find(source)
        # It holds sample text, so it goes in the folder that is kept off the Hub.
        page, default = run_page(folder), folder.path / "report.html"
    templates = Environment(loader=PackageLoader("srt.reporting", "."), autoescape=True, trim_blocks=True)
    output = output or default
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(templates.get_template("report.html").render(vars(page)), "utf-8", errors="replace")
    return output
