"""Compares image inputs, from files to log-probabilities, with transformers' processor and model."""

import base64
import http.server
import io
import struct
import threading
import zlib

import numpy as np
import pytest
import servers
import tiny
import torch
import transformers
from PIL import Image, ImageOps

from tpu_serve import RequestError, SamplingParams
from tpu_serve.engine.images import open_image, upright_rgb

EXACT = 2e-4
GREEDY = dict(temperature=0, max_tokens=5, ignore_eos=True, logprobs=0)
SETTINGS = dict(max_model_len=512, block_size=8, limit_mm_per_prompt=dict(image=3))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("vl"), "qwen3_vl_moe")


@pytest.fixture(scope="module")
def vision_llm(model):
    return model.llm(**SETTINGS)


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    """Returns the bytes of the image saved as a file."""
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(content, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def prompt_with(images, text="Two tides"):
    return {"prompt": text + "<|look|><|image|>, " * len(images) + "and so", "multi_modal_data": {"image": images}}


def expected(model, prompt, output, images):
    """Returns the reference log-probability of each token but the first.

    It fails if an image has a different number of tokens than transformers' processor gives it.
    """
    inputs = dict(transformers.Qwen2VLImageProcessorPil(**tiny.PROCESSOR)(images, return_tensors="pt"))
    tokens = torch.tensor([prompt + output])
    with torch.no_grad():
        logits = model.reference(input_ids=tokens, mm_token_type_ids=(tokens == tiny.IMAGE).int(), **inputs).logits[0]
    return logits.log_softmax(-1)[range(tokens.shape[1] - 1), tokens[0, 1:]].numpy()


def worst_error(model, llm, *image_lists):
    """Returns the largest log-probability error in a batch of one prompt per list of images, plus a text prompt."""
    prompts = [prompt_with(images) for images in image_lists]
    results = llm.generate([*prompts, "no image"], SamplingParams(**GREEDY, prompt_logprobs=0), use_tqdm=False)
    assert results[-1].outputs[0].token_ids == model.greedy(results[-1].prompt_token_ids, 5)
    return max(
        np.abs(
            tiny.logprobs_of(result) - expected(model, result.prompt_token_ids, result.outputs[0].token_ids, images)
        ).max()
        for result, images in zip(results, image_lists, strict=False)
    )


def test_several_images_across_chunks_and_sequences(model, vision_llm):
    """The images are enlarged, rounded and shrunk. The largest has more patches than one attention tile holds."""
    assert worst_error(model, vision_llm, [noise(3, 5), noise(45, 19), noise(8, 70)], [noise(300, 200)]) < EXACT


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [dict(tensor_parallel_size=2, kernels="pallas"), dict(tensor_parallel_size=4), dict(pipeline_parallel_size=3)],
    ids=str,
)
def test_on_other_meshes_and_kernels(model, settings):
    assert worst_error(model, model.llm(**settings), [noise(24, 33)]) < EXACT


def test_the_prefix_cache_identifies_an_image_by_its_content(model, vision_llm):
    def cached(image):
        (result,) = vision_llm.generate(
            prompt_with([image], "Sixteen tokens:"), SamplingParams(**GREEDY, n=2), use_tqdm=False
        )
        for output in result.outputs:
            reference = expected(model, result.prompt_token_ids, output.token_ids, [image])[-5:].sum()
            assert output.cumulative_logprob == pytest.approx(reference, abs=5 * EXACT)
        return result.num_cached_tokens

    first, reshaped = noise(32, 40, 1), Image.frombytes("RGB", (32, 40), noise(32, 40, 1).tobytes())
    assert [cached(image) for image in (first, noise(32, 40, 2), reshaped, first.copy())] == [0, 16, 16, 40]


def files():
    """Returns image files of several kinds, each with the pixels that it should decode to."""
    colours = noise(6, 9).quantize(8)
    rgb, grey = np.asarray(colours.convert("RGB")), np.asarray(noise(6, 9).convert("L"))
    hidden, rgba = np.asarray(colours)[..., None] == 0, colours.convert("RGBA")
    rgba.putalpha(Image.fromarray(np.where(hidden[..., 0], 0, 255).astype(np.uint8)))
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    photo = saved(noise(6, 9), "JPEG", exif=exif)
    return {
        "palette": (saved(colours), rgb),
        "palette with transparency": (saved(colours, transparency=0), np.where(hidden, 255, rgb)),
        "alpha": (saved(rgba), np.where(hidden, 255, rgb)),
        "webp with alpha": (saved(rgba, "WEBP", lossless=True), np.where(hidden, 255, rgb)),
        "grey": (saved(Image.fromarray(grey)), np.dstack([grey] * 3)),
        "grey in 16 bits": (saved(Image.fromarray(grey.astype(np.uint16) * 257)), np.dstack([grey] * 3)),
        "turned jpeg": (photo, np.rot90(np.asarray(Image.open(io.BytesIO(photo))), -1)),
    }


@pytest.mark.parametrize("name", files())
def test_a_file_is_decoded_as_a_viewer_shows_it(name):
    content, reference = files()[name]
    for source in (content, data_url(content), Image.open(io.BytesIO(content))):
        np.testing.assert_array_equal(upright_rgb(open_image(source, [])), reference)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.open(io.BytesIO(saved(noise(6, 9), exif=exif)))
    np.testing.assert_array_equal(upright_rgb(image), ImageOps.exif_transpose(image))


def png_claiming_size(width, height):
    """Returns a 1x1 PNG whose header claims this size. Decoding it would fail with a different error."""
    content = bytearray(saved(noise(1, 1)))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (prompt_with([png_claiming_size(9000, 9000)]), "9000 x 9000"),
        (prompt_with([png_claiming_size(90000, 90000)]), "over the limit"),
        (prompt_with([png_claiming_size(900, 900)] * 2), "too long"),
        (prompt_with([png_claiming_size(201, 1)]), "as long as it is wide"),
        (prompt_with([saved(noise(20, 20))[:-200]]), "damaged"),
        (prompt_with([saved(noise(9, 9), "TIFF")]), "PNG, JPEG, WEBP"),
        (prompt_with([noise(9, 9)] * 4), "limit_mm_per_prompt"),
        (prompt_with([np.zeros(3)]), "ndarray"),
        (prompt_with(["data:image/png;base64,é"]), "base64"),
        (prompt_with([__file__]), "data URL"),
        (prompt_with([data_url(b"", "video/mp4")]), "video"),
        ({"prompt": "a", "multi_modal_data": {"video": []}}, "video"),
        ("<|video|>", "video"),
        ("<|image|>", "1 image placeholder.s., but 0"),
        ({"prompt": "a", "multi_modal_data": {"image": noise(9, 9)}}, "0 image placeholder.s., but 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_name(vision_llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        vision_llm.generate(prompt)


@pytest.fixture
def image_server():
    """Serves one image on loopback, and records the requested paths."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("location", "/image")
            self.end_headers()
            self.wfile.write(saved(noise(30, 20, 5)))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_server_answers_with_images_without_recompiling(model, vision_llm, image_server):
    def messages(*parts):
        return [dict(role="user", content=[dict(type="text", text="What?"), *parts])]

    def over_http(*urls, kind="image_url"):
        parts = ({"type": kind, kind: dict(url=url)} for url in urls)
        return server.http.post("/v1/chat/completions", json=dict(messages=messages(*parts), **sampling)).json()

    images, sampling = [noise(30, 20, 5), noise(90, 100, 6)], dict(temperature=0, max_tokens=6, ignore_eos=True)
    parts = (dict(type="image_pil", image_pil=image) for image in images)
    (reference,) = vision_llm.chat(messages(*parts), SamplingParams(**sampling), use_tqdm=False)
    flags = ["--max-num-batched-tokens=16", "--max-model-len=256", "--allowed-media-domains", "127.0.0.1"]
    with servers.Server(model.folder, *flags, JAX_LOG_COMPILES="1") as server:
        server.ready()
        origin = f"127.0.0.1:{image_server.server_port}"
        for first in (data_url(saved(images[0])), f"http://{origin}/image?a=1"):
            reply = over_http(first, data_url(saved(images[1], "WEBP", lossless=True), "image/webp"))
            assert reply["choices"][0]["message"]["content"] == reference.outputs[0].text
            assert reply["usage"]["prompt_tokens"] == len(reference.prompt_token_ids)
        parts = [dict(text="What?"), *(dict(image=saved(image)) for image in images)]
        by_chat = server.client.chat([dict(role="user", parts=parts)], **sampling)
        by_prompt = server.client.generate(reference.prompt, images=list(map(saved, images)), **sampling)
        assert by_chat.choices[0].token_ids == by_prompt.choices[0].token_ids == reference.outputs[0].token_ids

        assert (
            "allowed_media_domains" in over_http(f"http://localhost:{image_server.server_port}/no")["error"]["message"]
        )
        assert "redirects" in over_http(f"http://{origin}/moved")["error"]["message"]
        assert "video_url" in over_http(data_url(b""), kind="video_url")["error"]["message"]
        assert "Compiling" not in server.log.partition("Ready.")[2]
    with pytest.raises(RequestError, match="allowed_media_domains"):
        vision_llm.generate(prompt_with([f"http://{origin}/no"]))
    assert image_server.paths == ["/image?a=1", "/moved"]


def test_without_its_preprocessor_a_vision_model_serves_text(tmp_path, model, vision_llm):
    text_only = model.edited(tmp_path / "model")
    (text_only.folder / "preprocessor_config.json").unlink()
    llm = text_only.llm()
    assert tiny.errors(text_only, llm).max() < EXACT
    assert any("no preprocessor_config.json" in note for note in llm.plan.notes)
    assert llm.plan.bytes_per_device.weights < vision_llm.plan.bytes_per_device.weights
    with pytest.raises(RequestError, match=r"only text.*preprocessor_config\.json"):
        llm.generate(prompt_with([noise(16, 16)]))
