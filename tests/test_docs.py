"""Every example in the manual runs: ```python blocks, and `polycast` lines in ```sh blocks."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
from command import run_command

ROOT = Path(__file__).resolve().parents[1]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def list_examples(text):
    """(language, code) in order. Python code is padded so that errors give the page's line."""
    for block in FENCE.finditer(text):
        language, code = block[2], textwrap.dedent(block[3])
        if language == "python":
            yield language, "\n" * text.count("\n", 0, block.start(3)) + code
        elif language == "sh":
            lines = code.replace("\\\n", " ").splitlines()
            yield from ((language, line) for line in lines if line.startswith("polycast "))


def run_examples(page):
    namespace = {"__name__": "__main__"}
    for language, code in list_examples(page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
            continue
        # What follows a pipe is another program's work; `> FILE` is honoured.
        words = shlex.split(code, comments=True)
        end = next((i for i, word in enumerate(words) if word in ("|", ">")), len(words))
        outcome = run_command(*words[1:end])
        if words[end : end + 1] == [">"]:
            Path(words[end + 1]).write_text(outcome.out, "utf-8")


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if any(list_examples(page.read_text("utf-8")))
]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_manual_examples_run(page, scratch):
    run_examples(page)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nx = 1\n```\n\n- Then:\n  ```python\n  x / 0\n  ```\n", ZeroDivisionError),
        ("```text\nnot run\n```\n```sh\npolycast show \\\n  absent.npz\n```\n", AssertionError),
    ],
)
def test_run_examples_detects_broken_example(scratch, text, error):
    page = scratch / "page.md"
    page.write_text(text)
    with pytest.raises(error):
        run_examples(page)
