"""The families of transformers that jfsl builds, with the names that `transformers` gives them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jfsl.errors import InputError

ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu", "silu", "relu")


class Family(NamedTuple):
    """The names of its tensors. An empty one is a part that it lacks."""

    layers: str
    norms: tuple[str, str]
    attention: tuple[str, ...]  # The queries, keys, values and output.
    mlp: tuple[str, str]
    last_norm: str
    patches: str
    positions: str
    class_tokens: tuple[str, ...] = ()
    first_norm: str = ""
    gated_mlp: tuple[
        str, ...
    ] = ()  # The gate, the values unless the gate has them, and the output.
    layer_scale: bool = False
    antialias: bool = False  # When positions are resized.
    text_norm: str = ""
    defaults: Mapping[str, Any] = {}  # For what config.json leaves out.
    text_defaults: Mapping[str, Any] = {}


_VIT = Family(
    "encoder.layer",
    ("layernorm_before", "layernorm_after"),
    (*(f"attention.attention.{n}" for n in ("query", "key", "value")), "attention.output.dense"),
    ("intermediate.dense", "output.dense"),
    "layernorm",
    "embeddings.patch_embeddings.projection",
    "embeddings.position_embeddings",
    ("embeddings.cls_token",),
    defaults={"layer_norm_eps": 1e-12},
)
_DINOV2 = _VIT._replace(
    norms=("norm1", "norm2"),
    mlp=("mlp.fc1", "mlp.fc2"),
    gated_mlp=("mlp.weights_in", "mlp.weights_out"),
    layer_scale=True,
    defaults={"patch_size": 14},
)
_SIGLIP = Family(
    "encoder.layers",
    ("layer_norm1", "layer_norm2"),
    tuple(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")),
    ("mlp.fc1", "mlp.fc2"),
    "post_layernorm",
    "embeddings.patch_embedding",
    "embeddings.position_embedding.weight",
    text_norm="final_layer_norm",
    defaults={"hidden_act": "gelu_pytorch_tanh"},
    text_defaults={"max_position_embeddings": 64, "vocab_size": 32000},
)
FAMILIES = {
    "vit": _VIT,  # DINO and most of DeiT's checkpoints are of this type too.
    "deit": _VIT._replace(class_tokens=("embeddings.cls_token", "embeddings.distillation_token")),
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2._replace(antialias=True, defaults={"num_register_tokens": 4}),
    "dinov3_vit": _DINOV2._replace(
        layers="layer",
        attention=tuple(f"attention.{name}_proj" for name in "qkvo"),
        mlp=("mlp.up_proj", "mlp.down_proj"),
        gated_mlp=("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
        last_norm="norm",
        patches="embeddings.patch_embeddings",
        positions="",
        defaults={"layer_norm_eps": 1e-5, "key_bias": False, "hidden_size": 384}
        | {"intermediate_size": 1536, "num_attention_heads": 6},
    ),
    "clip": _SIGLIP._replace(
        class_tokens=("embeddings.class_embedding",),
        first_norm="pre_layrnorm",
        defaults={"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32},
        text_defaults={"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
        | {"max_position_embeddings": 77, "vocab_size": 49408},
    ),
    "siglip": _SIGLIP,  # So is SigLIP 2 at a fixed resolution.
    "siglip2": _SIGLIP,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """One tower, in the words of config.json."""

    model_type: str
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6
    image_size: int = 224  # That of the stored positions.
    patch_size: int = 16
    num_register_tokens: int = 0
    use_gated_mlp: bool = False
    rope_theta: float = 100.0
    query_bias: bool = True
    key_bias: bool = True
    value_bias: bool = True
    proj_bias: bool = True
    mlp_bias: bool = True
    projection_dim: int = 0
    vocab_size: int = 0
    max_position_embeddings: int = 0
    pad_token_id: int = 1

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]


def towers(content: Mapping[str, Any]) -> tuple[Config, Config | None]:
    """The vision tower that a config.json describes, and its text tower if it has one."""
    given = content.get("model_type", "")
    if (kind := given.removesuffix("_vision_model")) not in FAMILIES:
        raise InputError(
            f"jfsl cannot build its architecture, '{given}'. It builds {', '.join(FAMILIES)}. For "
            "other architectures, give the model's name in timm as timm:NAME."
        )
    if not FAMILIES[kind].text_norm or kind != given:
        projects = "WithProjection" in str(content.get("architectures"))
        return _tower(kind, {**content} | ({} if projects else {"projection_dim": 0})), None
    # Old files of CLIP keep the real values under a second name.
    vision, text = (
        (content.get(f"{tower}_config") or {}) | (content.get(f"{tower}_config_dict") or {})
        for tower in ("vision", "text")
    )
    shared = {"projection_dim": content.get("projection_dim", 512) * (kind == "clip")}
    text = {**FAMILIES[kind].text_defaults} | text | shared
    if kind != "clip":
        text["projection_dim"] = text.get("projection_size") or text.get("hidden_size", 768)
    return _tower(kind, vision | shared), _tower(kind, text)


def _tower(kind: str, content: dict[str, Any]) -> Config:
    own = {**FAMILIES[kind].defaults} | {k: v for k, v in content.items() if v is not None}
    if not own.get("qkv_bias", True):
        own |= {f"{part}_bias": False for part in ("query", "key", "value")}
    if kind.startswith("dinov2"):
        own["intermediate_size"] = int(own.get("hidden_size", 768) * own.get("mlp_ratio", 4))
        if own.get("use_swiglu_ffn"):
            narrower = -(-int(own["intermediate_size"] * 2 / 3) // 8) * 8
            own |= {"intermediate_size": narrower, "use_gated_mlp": True, "hidden_act": "silu"}
    if kind == "siglip2":
        own["image_size"] = own.get("patch_size", 16) * round(own.get("num_patches", 256) ** 0.5)
    if own.get("hidden_act", "gelu") not in ACTIVATIONS:
        raise InputError(f"jfsl lacks its activation, '{own['hidden_act']}'. Try timm:NAME.")
    names = {field.name for field in dataclasses.fields(Config)}
    return Config(kind, **{name: own[name] for name in names & own.keys() - {"model_type"}})
