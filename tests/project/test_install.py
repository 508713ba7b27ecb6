"""Installs the package as users do: in its own environment, outside the checkout, and without torch."""

import subprocess
import sys
from pathlib import Path

import pytest
from cli.test_cli import FLAGS, GREEDY, text_of
from servers import Server
from tiny import random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

ROOT = Path(__file__).parents[2]


def test_from_a_wheel_and_from_git(qwen, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    python, command = (tmp_path / "venv" / "bin" / name for name in ("python", "tpu-serve"))

    def pip(*argv):
        subprocess.run([python, "-m", "pip", "--quiet", *argv], check=True)

    pip("wheel", "--no-deps", ROOT)
    for source in (*tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"):
        pip("install", "--no-compile", source)
        probe = "import importlib.util, tpu_serve; print(tpu_serve.__file__, importlib.util.find_spec('torch'))"
        location, torch = subprocess.check_output([python, "-c", probe], text=True).rsplit(maxsplit=1)
        assert Path(location).is_relative_to(tmp_path) and torch == "None"

        argv = [command, "generate", qwen.folder, "--prompt=a", *FLAGS]
        done = subprocess.run(argv, capture_output=True, check=True)
        assert done.stdout.decode() == text_of(llm.generate("a", GREEDY)) + "\n"
        assert b"native CPU kernels" in done.stderr
        with Server(qwen.folder, "--max-num-batched-tokens=1", command=(command,)) as server:
            prompt = random_prompt(7)
            sampling = dict(temperature=0, max_tokens=8, ignore_eos=True)
            reply = server.ready().http.post(
                "/v1/completions", json=dict(prompt=prompt, return_token_ids=True) | sampling
            )
            (choice,) = server.client.generate(prompt, **sampling).choices
            assert reply.json()["choices"][0]["token_ids"] == choice.token_ids == qwen.greedy(prompt, 8)
            assert server.stop() == 0
        pip("uninstall", "--yes", "tpu-serve")
