"""Each trained method's loss and gradient, against PyTorch code written from its description."""

import types

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image, ImageEnhance

from jfsl.learners.base import Mask
from jfsl.learners.options import TrainOptions
from jfsl.learners.registry import TRAINED
from jfsl.learners.trained import baseline
from jfsl.models.architectures.trainable import Conv4, ResNet18
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.models.runs import Recipe
from jfsl.models.state import weights_of
from jfsl.runtime.convolution import convolve
from jfsl.training.augmentation import enhance
from jfsl.training.step import Input, Stepper

torch = pytest.importorskip("torch")
F = torch.nn.functional
WAYS, SHOTS, QUERIES, DIM = 3, 2, 2, 64
SUPPORT = WAYS * SHOTS


def conv(x, kernel, bias=None):
    return F.conv2d(x, kernel.permute(3, 2, 0, 1), bias, padding=1)


def norm(x, w, name):
    return F.batch_norm(x, None, None, w[f"{name}/scale"], w[f"{name}/bias"], training=True)


def maps(w, x, pools=4):
    for layer in range(4):
        name = f"backbone/layers/{layer}"
        kernel = w[f"{name}/kernel"]
        if f"scale/{name}/kernel" in w:
            kernel = kernel.detach() * w[f"scale/{name}/kernel"]
        x = F.relu(norm(conv(x, kernel), w, f"{name}/norm"))
        x = F.max_pool2d(x, 2) if layer < pools else x
    return x


def means(rows, y):
    return torch.stack([rows[y == c].mean(0) for c in range(WAYS)])


def distances(a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


def dense(w, name, x):
    return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]


def baseline_loss(w, x, y):
    return F.cross_entropy(maps(w, x).flatten(1) @ w["head/matrix"] + w["head/vector"], y)


def baseline_pp_loss(w, x, y):
    f, kernel = maps(w, x).flatten(1), F.normalize(w["head/matrix"], dim=0) * w["head/vector"]
    return F.cross_entropy(10 * f / (f.norm(dim=1, keepdim=True) + 1e-5) @ kernel, y)


def protonet_loss(w, x, y):
    f = maps(w, x).flatten(1)
    return F.cross_entropy(-distances(f[SUPPORT:], means(f[:SUPPORT], y[:SUPPORT])), y[SUPPORT:])


def matchingnet_loss(w, x, y):
    def cell(name, suffix=""):
        own = (
            w[f"head/{name}/from_input"].T,
            w[f"head/{name}/from_hidden"].T,
            *w[f"head/{name}/biases"],
        )
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return {f"{name}{suffix}": tensor for name, tensor in zip(names, own, strict=True)}

    f, order = maps(w, x).flatten(1), y[:SUPPORT].argsort(stable=True)
    both = cell("forward", "_l0") | cell("backward", "_l0_reverse")
    out = torch.func.functional_call(torch.nn.LSTM(DIM, DIM, bidirectional=True), both, f[order])[0]
    g, queries = f[order] + out[:, :DIM] + out[:, DIM:], f[SUPPORT:]
    h, c, reader = queries, torch.zeros_like(queries), torch.nn.LSTMCell(2 * DIM, DIM)
    for _ in range(SUPPORT):
        inputs = torch.cat([queries, (h @ g.T).softmax(1) @ g], 1), (h, c)
        h, c = torch.func.functional_call(reader, cell("reader"), inputs)
        h = h + queries
    h, g = (v / (v.norm(dim=1, keepdim=True) + 1e-5) for v in (h, g))
    chances = (100 * (h @ g.T).relu()).softmax(1) @ F.one_hot(y[order]).float()
    return F.nll_loss((chances + 1e-6).log(), y[SUPPORT:])


def relationnet_loss(w, x, y):
    m = maps(w, x, pools=2)
    prototypes = means(m[:SUPPORT], y[:SUPPORT])
    x = torch.stack([torch.cat([p, query]) for query in m[SUPPORT:] for p in prototypes])
    for index, name in enumerate(("first", "second")):
        x = conv(x, w[f"head/{name}"], bias=torch.linspace(-0.1, 0.1, DIM))
        x = F.max_pool2d(norm(x, w, f"head/norms/{index}").relu(), 2)
    scores = dense(w, "head/output", dense(w, "head/hidden", x.flatten(1)).relu())
    return F.cross_entropy(scores.view(-1, WAYS), y[SUPPORT:])


def adapt(w, names, steps, logits, y):
    for _ in range(steps):
        slopes = torch.autograd.grad(F.cross_entropy(logits(w), y), [w[name] for name in names])
        w = w | {name: w[name] - 0.01 * slope for name, slope in zip(names, slopes, strict=True)}
    return w


def maml_loss(w, x, y):
    def logits(w, x):
        return dense(w, "head", maps(w, x).flatten(1))

    w = adapt(w, list(w), 5, lambda w: logits(w, x[:SUPPORT]), y[:SUPPORT])
    return F.cross_entropy(logits(w, x[SUPPORT:]), y[SUPPORT:])


def meta_transfer_loss(w, x, y):
    queries, support = (maps(w, part).flatten(1) for part in (x[SUPPORT:], x[:SUPPORT]))
    w = adapt(w, ["head/kernel", "head/bias"], 50, lambda w: dense(w, "head", support), y[:SUPPORT])
    return F.cross_entropy(dense(w, "head", queries), y[SUPPORT:])


def feat_loss(w, x, y):
    def attend(x):
        mixed = F.scaled_dot_product_attention(
            *(x @ w[f"head/{n}"] for n in ("query", "key", "value"))
        )
        scale, bias = w["head/norm/scale"], w["head/norm/bias"]
        return F.layer_norm(x + dense(w, "head/output", mixed), [DIM], scale, bias)

    f = maps(w, x).flatten(1)
    logits = -distances(f[SUPPORT:], attend(means(f[:SUPPORT], y[:SUPPORT]))) / 8
    centres = torch.stack([attend(f[y == c]).mean(0) for c in range(WAYS)])
    return F.cross_entropy(logits, y[SUPPORT:]) + 0.3 * F.cross_entropy(
        -distances(f, centres) / 4, y
    )


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.slow
def test_the_loss_and_gradient_are_pytorchs(name):
    method, rng = TRAINED[name], np.random.default_rng(0)
    recipe = Recipe(name, "conv4", 20, None, WAYS, SHOTS, QUERIES, "", {}, 201, "", 0.3, (8, 4))
    backbone = Conv4(nnx.Rngs(0), pools=2 if method.input == "maps" else 4)
    model = method.model(recipe, backbone, nnx.Rngs(1))
    model.set_attributes(rate=0.0, raise_if_not_found=False)
    fields = {"method": method, "recipe": recipe, "loss": None, "steps": 1, "seed": 0}
    fields["options"] = TrainOptions(augment=False)
    stepper = Stepper(types.SimpleNamespace(**fields, teacher=lambda: None), model)
    state = stepper.start()
    params = {k: v + rng.normal(0, 0.02, v.shape).astype("f4") for k, v in state.params.items()}
    labels = np.tile(np.arange(WAYS), (method.episodes_per_step, SHOTS + QUERIES))
    pixels = rng.integers(0, 256, (*labels.shape, 20, 20, 3), np.uint8)
    gradient, statistics, loss = jax.jit(stepper.gradient)(
        state._replace(params=params), Input(pixels, labels, {})
    )

    w = {key: torch.tensor(np.asarray(value), requires_grad=True) for key, value in params.items()}
    images = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    losses = [
        globals()[f"{name}_loss"](w, x.permute(0, 3, 1, 2), torch.tensor(labels[0])) for x in images
    ]
    sum(losses).backward()
    assert float(loss) == pytest.approx(sum(losses).item() / len(losses), rel=1e-3)
    for key, tensor in w.items():
        expected = np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy()
        assert np.linalg.norm(gradient[key] - expected) <= 0.04 * np.linalg.norm(expected) + 1e-5, (
            key
        )
    assert np.abs(statistics["backbone/layers/1/norm/mean"]).max() > 0


@pytest.mark.parametrize("kind", [baseline.Affine, baseline.Cosine])
def test_the_baselines_fit_their_heads_as_pytorchs_sgd_does(kind):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 8)).astype("f4"), np.arange(6) % 3
    start, layer = (
        kind.fresh(jax.random.key(0), 8, 3),
        torch.nn.Linear(8, 3, kind is baseline.Affine),
    )
    layer.weight.data = torch.tensor(np.asarray(start[0]).T)
    if kind is baseline.Cosine:
        layer = torch.nn.utils.parametrizations.weight_norm(layer)
    else:
        layer.bias.data = torch.tensor(np.asarray(start.bias))
    inputs = torch.tensor(x) if kind is baseline.Affine else 2 * F.normalize(torch.tensor(x))
    sgd = torch.optim.SGD(layer.parameters(), 0.01, momentum=0.9, dampening=0.9, weight_decay=1e-3)
    epochs = np.stack([rng.permutation(6) for _ in range(30)])
    for rows in (part for epoch in epochs for part in (epoch[:4], epoch[4:])):
        sgd.zero_grad()
        F.cross_entropy(layer(inputs[rows]), torch.tensor(y[rows])).backward()
        sgd.step()
    order, real = (np.pad(a, ((0, 0), (0, 2))).reshape(-1, 4) for a in (epochs, epochs >= 0))
    mask = Mask(np.ones(6, bool), np.ones(3, bool))
    fitted = baseline.descend(
        start, jax.numpy.array(x), jax.numpy.array(y), mask, order, real, 0.01
    )
    np.testing.assert_allclose(fitted(x), layer(inputs).detach(), atol=1e-4)


@pytest.mark.slow
def test_the_trainable_resnet_is_torchvisions_in_both_modes():
    torch.manual_seed(0)
    theirs = pytest.importorskip("torchvision").models.resnet18()
    ours = ResNet18(Checkpoint({k: v.numpy().copy() for k, v in theirs.state_dict().items()}, ""))
    body, x = torch.nn.Sequential(*list(theirs.children())[:-2]), torch.randn(8, 3, 96, 96)
    for mode, tolerance in (("eval", 1e-4), ("train", 1e-3)):
        getattr(ours, mode)(), getattr(theirs, mode)()
        expected, actual = (
            body(x).detach().permute(0, 2, 3, 1),
            nnx.jit(lambda m, x: m(x))(ours, x.permute(0, 2, 3, 1).numpy()),
        )
        np.testing.assert_allclose(actual, expected, atol=tolerance * expected.max().item())
    np.testing.assert_allclose(
        weights_of(ours)["stem/norm/mean"], theirs.bn1.running_mean, atol=1e-6
    )


@pytest.mark.parametrize(
    ("side", "size", "stride", "inputs"),
    [
        (9, 3, 1, 32),
        (14, 3, 1, 32),
        (3, 3, 1, 32),
        (8, 3, 1, 3),
        (8, 3, 2, 32),
        (7, 3, 2, 32),
        (8, 1, 2, 32),
        (11, 7, 2, 3),
    ],
)
def test_convolutions_have_pytorchs_gradients(side, size, stride, inputs):
    x, kernel = (
        torch.randn(shape, requires_grad=True)
        for shape in ((3, side, side + 2, inputs), (size, size, inputs, 16))
    )
    y = F.conv2d(x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), None, stride, size // 2)
    y.backward(slope := torch.randn_like(y))
    ours, pull = jax.vjp(
        lambda *both: convolve(*both, stride), x.detach().numpy(), kernel.detach().numpy()
    )
    pairs = zip(
        (ours, *pull(slope.permute(0, 2, 3, 1).numpy())),
        (y.detach().permute(0, 2, 3, 1), x.grad, kernel.grad),
        strict=True,
    )
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.abs().max().item())


def test_colour_jitter_is_pillows():
    pixels = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    image, factors = Image.fromarray(pixels), (1.3, 0.7, 1.4)
    for kind, factor in zip(
        (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors, strict=True
    ):
        image = kind(image).enhance(factor)
    np.testing.assert_allclose(enhance(pixels[None].astype("f4"), *factors)[0], image, atol=3)
