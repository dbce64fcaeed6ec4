"""The networks and their weights, against PyTorch."""

import http.server
import os
import pickle
import re
import threading

import jax
import numpy as np
import pytest
import safetensors.numpy
from conftest import RandomWeights, finish, large_but, picture, pretrained, start_python
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import correlate

import jfsl
from jfsl.models import specs
from jfsl.models.extractors import LIBRARY, PRETRAINED, normalise
from jfsl.models.passes import for_inference
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime import devices, winograd


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def randomised(torch, model):
    """Gives every normalisation, bias and scale a value that a mix-up would reveal."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            is_scale = name.endswith(("weight", "running_var", "lambda1"))
            tensor.uniform_(*((0.5, 1.0) if is_scale else (-0.2, 0.2)), generator=generator)
    return model.eval().requires_grad_(False)


def torchvision_model(torch, name):
    torch.manual_seed(0)
    return randomised(torch, getattr(pytest.importorskip("torchvision").models, name)())


def assert_same_features(torch, name, model, forward, size):
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(1))
    expected = forward(images).numpy()
    weights = Checkpoint({key: value.numpy() for key, value in model.state_dict().items()}, name)
    network = for_inference(PRETRAINED[name].build(weights))
    weights.close()
    with jax.default_matmul_precision("float32"):
        actual = jax.jit(lambda n, x: n(x))(network, images.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(
        actual, expected, atol=(5e-4 if name == "bit_r152x4" else 1e-4) * np.abs(expected).max()
    )


@pytest.mark.parametrize("name", large_but(("resnet18", "resnet50", "densenet121"), LIBRARY))
def test_library_matches_torchvision(torch, name):
    model = torchvision_model(torch, name)
    body = model.features if "dense" in name else torch.nn.Sequential(*list(model.children())[:-2])
    assert_same_features(torch, name, model, lambda x: body(x).mean((2, 3)), size=64)


@pytest.mark.parametrize("name", large_but(("resnet18",), ("resnet18", "densenet121")))
def test_layers_match_torchvisions(torch, tmp_path, embedded, name):
    model, expected = torchvision_model(torch, name), []
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    for path, module in model.named_modules():
        if re.fullmatch(r"layer\d\.\d|features\.(transition\d\.norm|norm5)", path):
            module.register_forward_hook(lambda _, __, maps: expected.append(maps.mean((2, 3))))
    pixels = jfsl.View()(image := picture(0, 0))
    model(torch.tensor(normalise(pixels[None])).permute(0, 3, 1, 2))
    features = jfsl.extract(image, f"{name}@2-{len(expected)}={tmp_path}/weights.pth")
    assert len(embedded) == 1
    for layer, theirs in enumerate(expected[1:], 2):
        np.testing.assert_allclose(
            features[f"{name}@{layer}"], theirs, atol=1e-4 * theirs.abs().max()
        )
    with pytest.raises(jfsl.InputError, match=f"layers 1 to {len(expected)}"):
        jfsl.extract(image, f"{name}@9={tmp_path}/weights.pth")


def test_a_classifier_on_layers_is_saved_and_opens(torch, tmp_path, photos):
    torch.save(torchvision_model(torch, "resnet18").state_dict(), tmp_path / "weights.pth")
    fitted = jfsl.FewShotClassifier(f"resnet18@3-4={tmp_path}/weights.pth", "ncc").fit(photos)
    fitted.save(tmp_path / "model")
    opened = jfsl.FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(opened.predict_proba(photos), fitted.predict_proba(photos))
    moved = (tmp_path / "weights.pth").rename(tmp_path / "moved.pth")
    opened = jfsl.FewShotClassifier.load(tmp_path / "model", f"resnet18={moved}")
    np.testing.assert_array_equal(opened.predict_proba(photos), fitted.predict_proba(photos))
    moved.rename(tmp_path / "weights.pth")
    for choice, cause in (
        ("own:small@1", "no method `intermediates`"),
        ("resnet18@4-3", "no layers"),
    ):
        with pytest.raises(jfsl.InputError, match=cause):
            jfsl.extract(photos, choice)


@pytest.mark.large
@pytest.mark.parametrize("name", ["resnet18", "densenet121", "bit_r50x1", "dinov2_small"])
def test_a_ported_network_can_be_trained_and_its_frozen_copy_agrees(name):
    rng = np.random.default_rng(0)
    network = PRETRAINED[name].build(RandomWeights(rng, scale=0.5))
    network.eval()
    size = 224 if name == "dinov2_small" else 32
    images = rng.standard_normal((1, size, size, 3), np.float32)

    def total(network):
        return (features := network(images)).sum(), features

    slopes, features = nnx.jit(nnx.grad(total, has_aux=True))(network)
    assert all(np.any(slope) for slope in jax.tree.leaves(slopes) if slope.ndim == 4)
    assert len(jax.tree.leaves(slopes)) >= 60
    frozen = jax.jit(lambda network: network(images))(for_inference(network))
    np.testing.assert_allclose(frozen, features, atol=1e-4 * abs(features).max())


def test_the_accelerators_path_matches_too(torch):
    with devices.targeting(platform="gpu"):
        test_library_matches_torchvision(torch, "resnet18")


@pytest.mark.parametrize(
    "size", ["50x1", *(pytest.param(size, marks=pytest.mark.large) for size in ("101x3", "152x4"))]
)
@pytest.mark.slow
def test_bit_matches_timm(torch, size):
    model = pytest.importorskip("timm").create_model(
        f"resnetv2_{size}_bit.goog_in21k", num_classes=3
    )
    entry, settings = PRETRAINED[f"bit_r{size}"], model.pretrained_cfg
    assert entry.repository.name == f"timm/{settings['architecture']}.{settings['tag']}"
    assert (entry.mean, entry.std) == (settings["mean"], settings["std"])
    randomised(torch, model)
    assert_same_features(
        torch, f"bit_r{size}", model, lambda x: model.forward_features(x).mean((2, 3)), size=64
    )


@pytest.mark.parametrize(
    ("size", "depth", "dim", "heads"),
    [
        ("small", 12, 384, 6),
        pytest.param("base", 12, 768, 12, marks=pytest.mark.large),
        pytest.param("large", 24, 1024, 16, marks=pytest.mark.large),
    ],
)
@pytest.mark.slow
def test_dinov2_matches_transformers(torch, tmp_path, size, depth, dim, heads):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=dim, num_hidden_layers=depth, num_attention_heads=heads, image_size=518
    )
    model = randomised(torch, transformers.Dinov2Model(config))
    model.save_pretrained(tmp_path)
    extractor = specs.parse([f"dinov2_{size}={tmp_path}"])[0].load()
    images = torch.randn(1, 3, 224, 224)
    actual = jax.jit(lambda n, x: n(x))(extractor.network, images.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(actual, model(images).pooler_output, atol=2e-4)


@pytest.mark.parametrize(
    "name",
    large_but(
        ("resnet18", "dinov2_small"),
        ["resnet18", "resnet34", "resnet50", "densenet121", "densenet201", "dinov2_small"],
    ),
)
def test_golden_features(reference, real_images, name):
    golden = np.load(reference / "golden/features.npz")
    features = jfsl.extract([real_images / file for file in golden["files"]], pretrained(name))
    np.testing.assert_allclose(features[name], golden[name], atol=1e-4)


@pytest.mark.large
@given(st.integers(1, 11), st.integers(1, 11))
def test_winograd_is_a_convolution_at_any_size(height, width):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype("f4") for s in ((2, height, width, 3), (3, 3, 3, 2)))
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    expected = [correlate(padded, kernel[None, ..., out], "valid") for out in range(2)]
    actual = jax.jit(winograd.convolve)(x, winograd.transform_kernel(kernel))
    np.testing.assert_allclose(actual, np.concatenate(expected, axis=-1), atol=1e-4)


def weights_id(choice):
    return specs.parse([choice])[0].load().weights_id


@pytest.mark.parametrize("zipped", [True, False])
def test_old_densenet_keys_and_a_module_prefix_load(torch, tmp_path, zipped):
    tensors = torchvision_model(torch, "densenet121").state_dict()
    safetensors.numpy.save_file(
        {k: v.numpy() for k, v in tensors.items()}, tmp_path / "a.safetensors"
    )
    old = {}
    for key, value in tensors.items():
        for part in ("norm1", "norm2", "conv1", "conv2") if "denselayer" in key else ():
            key = key.replace(part, f"{part[:-1]}.{part[-1]}")
        strided = value.to(memory_format=torch.channels_last) if value.ndim == 4 else value
        old[f"module.{key}"] = strided
    torch.save({"state_dict": old}, tmp_path / "b.pth", _use_new_zipfile_serialization=zipped)
    assert "module.features.denseblock1.denselayer1.norm.1.weight" in old
    assert weights_id(f"densenet121={tmp_path}/b.pth") == weights_id(
        f"densenet121={tmp_path}/a.safetensors"
    )


def test_weights_are_found_in_a_folder(torch, tmp_path, monkeypatch):
    torch.save(
        torchvision_model(torch, "resnet18").state_dict(), tmp_path / "resnet18-f37072fd.pth"
    )
    expected = weights_id(f"resnet18={tmp_path}/resnet18-f37072fd.pth")
    assert weights_id(f"resnet18={tmp_path}") == expected
    monkeypatch.setenv("JFSL_WEIGHTS", str(tmp_path))
    assert weights_id("resnet18") == expected


def test_every_tensor_is_accounted_for(torch, tmp_path):
    tensors = torchvision_model(torch, "resnet34").state_dict()
    torch.save(tensors, tmp_path / "deeper.pth")
    with pytest.raises(jfsl.InputError, match=r"also holds layer1\.2\.conv1\.weight"):
        weights_id(f"resnet18={tmp_path}/deeper.pth")
    del tensors["layer2.0.bn1.running_var"]
    torch.save(tensors, tmp_path / "lacking.pth")
    with pytest.raises(jfsl.InputError, match=r"lacks the tensor 'layer2\.0\.bn1\.running_var'"):
        weights_id(f"resnet34={tmp_path}/lacking.pth")


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "weights.pth").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(jfsl.InputError, match=r"would run \w+\.mkdir"):
        weights_id(f"resnet18={tmp_path}/weights.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_damaged_weights_are_named_before_anything_has_used_the_hub(photos, tmp_path):
    (tmp_path / "weights.pth").write_bytes(b"damaged")
    flags = f"--extractors=resnet18={tmp_path}/weights.pth", "-o", tmp_path / "model"
    output = finish(start_python("-m", "jfsl.cli", "fit", photos, *flags), 1)
    assert "Cannot read the weights" in output and "Traceback" not in output


def test_all_missing_extractors_are_named_with_a_remedy(tmp_path):
    with pytest.raises(jfsl.InputError, match=r"(?s)resnet101=FILE.*densenet161=FILE"):
        jfsl.extract(picture(0, 0), [f"resnet101={tmp_path}", f"densenet161={tmp_path}"])


@pytest.mark.parametrize("status", [200, 404])
@pytest.mark.slow
def test_an_error_page_from_the_hub_is_named_and_its_cache_left_alone(tmp_path, status):
    page = b"<html>Please sign in to this network</html>"
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.extend([self.path] * ("/resolve/" in self.path))
            self.send_response(status)
            for header in {
                "X-Repo-Commit": "a" * 40,
                "ETag": "b" * 40,
                "Content-Length": len(page),
            }.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(page)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        hub["HF_HUB_ETAG_TIMEOUT"] = "10"  # An inherited one may be too long for a plain socket.
        arguments = (
            "--config=library_40way",
            "--config.extractors=resnet18",
            f"--workdir={tmp_path}",
        )
        process = start_python("-m", "jfsl.main", *arguments, HF_HUB_CACHE=str(tmp_path), **hub)
        output = finish(process, status=1)
        server.shutdown()
    assert ("damaged" if status == 200 else "JFSL_WEIGHTS") in output
    assert "Traceback" not in output
    kept = [path.read_bytes() for path in tmp_path.glob("*/snapshots/*/*")]
    assert kept == [page] * (status == 200) and ("--force-download" in output) == bool(kept)
    assert asked and all(PRETRAINED["resnet18"].repository.commit in path for path in asked)
