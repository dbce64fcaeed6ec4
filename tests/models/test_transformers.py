"""`hf:` and `timm:` extractors, text towers and pooled maps, against transformers and timm."""

import json

import numpy as np
import pytest
from conftest import large_but, picture

import jfsl
from jfsl.models import specs

IMAGES = [picture(0, 0, (91, 60)), picture(1, 0, (300, 411))]
TEXTS = ["this is a photo of sweet pea.", "An Oak, in winter", "leaf " * 99]
TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL = TOWER | {"intermediate_size": 48, "image_size": 32, "patch_size": 8}
TEXT = TOWER | {"intermediate_size": 40, "vocab_size": 12, "bos_token_id": 10, "eos_token_id": 11}
BOTH = {"vision_config": SMALL, "text_config": TEXT}
SQUARE, CROPPED = (
    {"size": {"height": 32, "width": 32}},
    {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}},
)
STORED_LARGER = SMALL | {"image_size": 56}
# A model's class, its config, and its image processor's class and settings.
FAMILIES = {
    "vit": ("ViTForImageClassification", SMALL | {"qkv_bias": False}, "ViT", SQUARE),
    "deit": ("DeiTModel", SMALL, "DeiT", CROPPED | {"size": {"height": 37, "width": 37}}),
    "dinov2": ("Dinov2Model", STORED_LARGER | {"use_swiglu_ffn": True}, "Bit", CROPPED),
    "registers": ("Dinov2WithRegistersModel", STORED_LARGER, "Bit", CROPPED),
    "dinov3": ("DINOv3ViTModel", SMALL | {"num_register_tokens": 2}, "DINOv3ViT", SQUARE),
    "gated": ("DINOv3ViTModel", SMALL | {"use_gated_mlp": True}, "DINOv3ViT", SQUARE),
    "clip": ("CLIPModel", BOTH | {"projection_dim": 24}, "CLIP", CROPPED),
    "clip_vision": ("CLIPVisionModel", SMALL, "CLIP", CROPPED),
    "siglip": ("SiglipModel", BOTH, "Siglip", SQUARE),
    "naflex": (
        *("Siglip2Model", BOTH | {"vision_config": SMALL | {"num_patches": 16}}),
        *("Siglip2", {"patch_size": 8, "max_num_patches": 16}),
    ),
}
REAL = (
    *(
        "google/vit-base-patch16-224",
        "facebook/dinov2-small",
        "facebook/dinov2-with-registers-small",
    ),
    *("google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"),
)


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def saved(transformers, family, folder, **options):
    """A small model with random weights, and a tokenizer of whole words."""
    import tokenizers
    import torch

    name, config, processor, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**config)).eval().requires_grad_(False)
    torch.manual_seed(0)
    for tensor in model.parameters():
        tensor.normal_(0.5 * (tensor.ndim == 1), 0.2)
    model.save_pretrained(folder, **options)
    (processor := getattr(transformers, f"{processor}ImageProcessor")(**settings)).save_pretrained(
        folder
    )
    words = dict(zip(["?", "pad", "leaf", "oak", "photo", "a"], range(6), strict=True))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words | {"end": 11}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A end", None, [("end", 11)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, processor


def their_features(model, processor, images):
    inputs = processor(images=images, return_tensors="pt")
    if hasattr(model, "get_image_features"):
        return model.get_image_features(**inputs).pooler_output.detach().numpy()
    output = getattr(model, "vit", model)(**inputs)
    is_clip = "clip" in model.config.model_type
    return (output.pooler_output if is_clip else output.last_hidden_state[:, 0]).detach().numpy()


def assert_alike(ours, theirs, least=0.9999):
    ours, theirs = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (ours, theirs))
    assert (ours * theirs).sum(1).min() > least


@pytest.mark.parametrize("family", large_but(("dinov3", "clip"), FAMILIES))
def test_each_family_matches_transformers_with_random_weights(transformers, tmp_path, family):
    import torch

    model, processor = saved(transformers, family, tmp_path, max_shard_size="30KB")
    images = [image.resize((64, 64)) for image in IMAGES] if family == "naflex" else IMAGES
    (ours,) = jfsl.extract(images, f"hf:{tmp_path}").values()
    assert_alike(ours, their_features(model, processor, images))
    (spec,) = specs.parse(f"hf:{tmp_path}")
    assert bool(spec.text_tower) == hasattr(model, "get_text_features")
    if spec.text_tower:
        length = model.config.text_config.max_position_embeddings
        ids = [[5, 3, 11], [2] * (length - 1) + [11]]
        ids = torch.tensor([own + [1] * (length - len(own)) for own in ids])
        theirs = model.get_text_features(input_ids=ids).pooler_output
        np.testing.assert_allclose(spec.load_text()(["A Oak", TEXTS[2]]), theirs, atol=1e-4)


@pytest.mark.large
@pytest.mark.parametrize("name", REAL)
def test_real_weights_match_transformers(transformers, real_images, name):
    from PIL import Image

    (spec,) = specs.parse(f"hf:{name}")
    try:
        spec.check_available()
    except jfsl.InputError as error:
        pytest.skip(str(error))
    images = [Image.open(file) for file in sorted(real_images.glob("flowers*/*/*"))[:41:20]]
    (ours,) = jfsl.extract(images, spec.name).values()
    folder = spec._files.get("config.json").parent
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    assert_alike(ours, their_features(model, processor, images))
    if spec.text_tower:
        pad, file = spec._files.read("tokenizer_config.json")["pad_token"], str(spec.tokenizer())
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file, pad_token=pad)
        options = {"padding": "max_length", "max_length": 64, "truncation": True}
        ids = tokenizer([text.lower() for text in TEXTS], return_tensors="pt", **options).input_ids
        assert_alike(spec.load_text()(TEXTS), model.get_text_features(ids).pooler_output.numpy())
    if "siglip2" in name:
        assert_alike(jfsl.extract(images, "siglip2_base")["siglip2_base"], ours, 0.999999)


def test_layers_are_pooled_as_in_pytorch_at_any_size_in_one_pass(transformers, tmp_path, embedded):
    import torch

    model, processor = saved(transformers, "registers", tmp_path)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    name, options = f"hf:some/model{{}}@40px={tmp_path}", ("", "@1", "@1@3x3", "@max", "@1@std")
    ours = list(jfsl.extract(IMAGES[0], [name.format(option) for option in options]).values())
    assert len(embedded) == 1
    sizes = {"size": {"shortest_edge": 46}, "crop_size": {"height": 40, "width": 40}}
    inputs = processor(images=IMAGES[0], return_tensors="pt", **sizes)
    states = model.float()(**inputs, output_hidden_states=True).hidden_states
    first, last = (model.layernorm(state) for state in states[1:])
    maps = first[:, 5:].mT.reshape(1, -1, 5, 5)
    grid = torch.nn.functional.adaptive_avg_pool2d(maps, 3).flatten(1)
    theirs = last[:, 0], first[:, 0], grid, last[:, 5:].amax(1), maps.std((2, 3), correction=0)
    for own, other in zip(ours, theirs, strict=True):
        assert_alike(own, other.numpy())


def test_a_classifier_finds_its_model_again_and_bad_models_are_named(
    transformers, photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    saved(transformers, "vit", folder := tmp_path / "vit")
    fitted = jfsl.FewShotClassifier("hf:vit@1@2x2", "ncc").fit(photos)
    fitted.save(tmp_path / "model")
    monkeypatch.chdir(photos)
    opened = jfsl.FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(opened.predict_proba(IMAGES), fitted.predict_proba(IMAGES))
    (folder / "config.json").write_text(json.dumps({"model_type": "swin", "auto_map": "x.y"}))
    for choice, cause in (
        (f"hf:{folder}", "'swin'.*timm:NAME"),
        (f"hf:{photos}", "has no config.json"),
        ("hf:vit", "hf:OWNER/NAME"),
        ("resnet18@16px", "32 to 1024"),
    ):
        with pytest.raises(jfsl.InputError, match=cause):
            jfsl.extract(IMAGES, choice)


@pytest.mark.parametrize("name", large_but(("test_convnext",), ("test_convnext", "test_vit")))
def test_timm_models_match_timm_and_are_cached_and_saved(photos, tmp_path, embedded, name):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")

    def fresh(seed):
        torch.manual_seed(seed)
        torch.save((model := timm.create_model(name)).state_dict(), tmp_path / "weights.pth")
        model.reset_classifier(0)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model.eval()(torch.stack([transform(image) for image in IMAGES])).detach().numpy()

    choice = f"timm:{name}={tmp_path}/weights.pth"
    for seed, count in ((0, 2), (0, 2), (1, 4)):
        theirs = fresh(seed)
        np.testing.assert_allclose(jfsl.extract(IMAGES, choice)[f"timm:{name}"], theirs, atol=1e-4)
        assert len(embedded) == count
    fitted = jfsl.FewShotClassifier(choice, "ncc").fit(photos)
    fitted.save(tmp_path / "model")
    opened = jfsl.FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(opened.predict_proba(IMAGES), fitted.predict_proba(IMAGES))
    with pytest.raises(jfsl.InputError, match="timm has no model 'resnet19'"):
        jfsl.extract(IMAGES, "timm:resnet19")
