"""Checks that the manual's examples run, that its links resolve, and that it names every setting."""

import re
from pathlib import Path

import nbformat
import pytest
import tiny
from nbclient import NotebookClient
from PIL import Image
from servers import KEY

from tpu_serve import SamplingParams
from tpu_serve.config import EngineConfig
from tpu_serve.serving.config import ServerConfig

ROOT = Path(__file__).parents[2]
PAGES = {page.relative_to(ROOT).as_posix(): page.read_text() for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
PAGES_WITH_EXAMPLES = sorted(page for page, text in PAGES.items() if "```python" in text)


def anchors_in(page):
    """Returns the anchors that GitHub generates for a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_python_examples_are_found():
    assert {"README.md", "docs/python.md", "docs/serving.md"} <= set(PAGES_WITH_EXAMPLES)


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES)
def test_the_python_examples(page, request, qwen, tmp_path, monkeypatch, capsys):
    """Runs a page's Python blocks as one script, with small random models in place of the published ones."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    code = code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", str(qwen.folder))
    if "127.0.0.1" in code:
        server = request.getfixturevalue("server")
        code = code.replace("http://127.0.0.1:8000", server.url).replace("unused", KEY)
        code = code.replace('"127.0.0.1:50051"', f"{server.target!r}, api_key={KEY!r}")
        assert not re.search(r":(8000|50051)\b", code)
    if "Image" in code:
        code = code.replace("Qwen/Qwen3-VL-30B-A3B-Instruct-FP8", str(tiny.write(tmp_path, "qwen3_vl_moe").folder))
        code = code.replace("<|vision_start|><|image_pad|><|vision_end|>", "<|look|><|image|>")
        Image.new("RGB", (32, 24), "navy").save(tmp_path / "harbour.jpg")
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(compile(code, page, "exec"), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page])
    assert links
    for file, anchor in links:
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            assert anchor in anchors_in(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []


def test_every_setting_is_named():
    in_python = [*EngineConfig.model_fields, *SamplingParams.model_fields]
    assert [name for name in in_python if f"`{name}`" not in PAGES["docs/python.md"]] == []
    flags = [f"`--{name.replace('_', '-')}" for name in ServerConfig.model_fields]
    assert [flag for flag in flags if flag not in PAGES["docs/serving.md"] + PAGES["docs/vllm.md"]] == []


@pytest.mark.real_model
def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", 4)
    NotebookClient(notebook, resources=dict(metadata=dict(path=tmp_path))).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert "Moon" in "".join(output.get("text", "") for output in outputs).title()
    assert {"text/html", "image/png"} <= {kind for output in outputs for kind in output.get("data", ())}
