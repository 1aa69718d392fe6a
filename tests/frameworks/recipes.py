"""The manual's own recipes, to run on several ranks."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def recipe(page, *headings):
    """The code at the top of a page, followed by that of the named sections."""
    top, *rest = re.split(r"^## ", (DOCS / f"{page}.md").read_text(), flags=re.MULTILINE)
    sections = dict(section.split("\n", 1) for section in rest)
    code = [
        re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        for text in (top, *map(sections.get, headings))
    ]
    assert all(code)
    return "\n".join(block for blocks in code for block in blocks)


def run_recipe(page, *headings):
    """Runs the code, with its asserts, and returns its variables."""
    variables = {"__name__": "recipe"}
    exec(compile(recipe(page, *headings), f"{page}.md", "exec"), variables)
    return variables
