"""Builds what cpu.py needs, once, in a cache folder: llama.cpp, its GGUF files, and a W4A16 checkpoint."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

LLAMA_CPP_PYTHON = "0.3.38"
QUANTIZE = """
import llama_cpp, sys
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = getattr(llama_cpp, "LLAMA_FTYPE_MOSTLY_" + sys.argv[3])
sys.exit(llama_cpp.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), settings))
"""


def run(*command: object, **options: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr, **options)


class LlamaCpp:
    """Builds llama.cpp for this CPU from llama-cpp-python's source release, which includes bindings and a converter."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.python, build = folder, folder / "venv/bin/python", folder / "build"
        bindings = folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
        self.source = bindings / "vendor/llama.cpp"
        self.environment = os.environ | {"PYTHONPATH": str(bindings), "LLAMA_CPP_LIB_PATH": str(build / "bin")}
        if list(build.glob("bin/libllama.*")):
            return
        if not shutil.which("cmake"):
            sys.exit("Building llama.cpp needs cmake, which is not on the path.")
        run(sys.executable, "-m", "venv", folder / "venv")
        pip, release = (self.python, "-m", "pip"), f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
        run(*pip, "install", "numpy", "diskcache", "jinja2", "typing-extensions")
        run(*pip, "install", "--target", folder / "converter", "sentencepiece")  # torch comes from our own environment
        run(*pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, release)
        with tarfile.open(f"{bindings}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        unwanted = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]
        run("cmake", "-S", self.source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *unwanted)
        run("cmake", "--build", build, "--target", "llama", "--parallel", os.cpu_count())

    def gguf(self, model: Path, name: str, kind: str) -> Path:
        """Returns the model's GGUF file of this quantization type, converting it on first use."""
        path, partial = self.folder / f"{name}-{kind}.gguf", self.folder / f"partial-{kind}.gguf"
        if not path.exists():
            if kind == "BF16":
                convert = (sys.executable, self.source / "convert_hf_to_gguf.py", model, "--outtype", "bf16")
                run(*convert, "--outfile", partial, env=os.environ | {"PYTHONPATH": str(self.folder / "converter")})
            else:
                run(self.python, "-c", QUANTIZE, self.gguf(model, name, "BF16"), partial, kind, env=self.environment)
            partial.rename(path)
        return path


def w4a16(model: Path, folder: Path, group: int = 128) -> Path:
    """Writes the model to `folder` in the compressed-tensors W4A16 format, rounding its projections to nearest."""
    if (folder / "config.json").exists():
        return folder
    import torch
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from safetensors.torch import load_file, save_file

    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*", "config.json"), dirs_exist_ok=True)
    tensors = {name: tensor for file in model.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_linear.weight"))]:
        matrix = tensors.pop(name)
        blocks = matrix.float().unflatten(-1, (-1, group))
        scales = (blocks.abs().amax(-1) / 7.5).clamp(min=1e-12).bfloat16()
        values = (blocks / scales[..., None]).round().clamp(-8, 7).to(torch.int8).view(-1, matrix.shape[-1])
        tensors[f"{name}_packed"] = pack_to_int32(values, 4).view(*matrix.shape[:-1], -1).contiguous()
        tensors |= {f"{name}_scale": scales, f"{name}_shape": torch.tensor(matrix.shape)}
    save_file(tensors, folder / "model.safetensors")
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group}
    section = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": section}))
    return folder
