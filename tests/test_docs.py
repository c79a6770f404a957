"""The Python examples of the README and the docs run, and their links lead somewhere.

A page's examples run in order, in one namespace and an empty folder, on one rank, with `s3://bucket` on a
loopback server. What they take for granted comes from tests/examples/PAGE.py: before the first example under a
heading, the function named after that heading is called, and the names in the dict that it gives are defined.
For the examples under the page's title, that function is `introduction`.
"""

import importlib
import importlib.util
import os
import re
from pathlib import Path

import pytest

from tests.support.ranks import run_ranks

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
PARTS = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$|^(?P<level>#+) (?P<heading>[^\n]+)", re.M | re.S)


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def examples_of(page):
    """Each example with its section's name. Blank lines before it make a traceback name the page's line."""
    text, section, examples = page.read_text(), None, []
    for part in PARTS.finditer(text):
        if part["heading"]:
            section = "introduction" if part["level"] == "#" else anchor(part["heading"]).replace("-", "_")
        elif part["language"] == "python":
            examples.append((section, "\n" * text.count("\n", 0, part.start("code")) + part["code"]))
    return examples


@pytest.fixture(scope="module")
def bucket(s3):
    s3.client.create_bucket(Bucket="bucket")


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, s3, bucket):
    def job(rank):
        os.chdir(tmp_path)
        module = f"tests.examples.{page.stem.lower().replace('-', '_')}"
        contexts = dict(vars(importlib.import_module(module))) if importlib.util.find_spec(module) else {}
        names = {"__name__": "__main__"}
        for section, code in examples_of(page):
            names.update(contexts.pop(section, dict)())
            exec(compile(code, page, "exec"), names)

    run_ranks(1, job, env=s3.env | {"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = PARTS.sub("", page.read_text())
    for path, section in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if section:
            assert section in [anchor(part["heading"] or "") for part in PARTS.finditer(target.read_text())]
