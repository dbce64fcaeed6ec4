"""SUR's networks, losses and schedules, against PyTorch."""

import argparse

import jax
import numpy as np
import optax
import pytest
from conftest import picture
from flax import nnx

import jfsl
from jfsl import cli
from jfsl.config import default_config
from jfsl.learners.trained import domain, layered
from jfsl.learners.trained.base import Batch, Model
from jfsl.models import runs
from jfsl.models.architectures.resnet12 import ResNet12

torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
F = torch.nn.functional


def authors_network(seed):
    """torchvision's ResNet18 has their keys, once it has their stem and head."""
    torch.manual_seed(seed)
    network = torchvision.models.resnet18()
    network.conv1 = torch.nn.Conv2d(3, 64, 5, 2, 1, bias=False)
    network.maxpool = network.fc = torch.nn.Identity()
    network.cls_fn = torch.nn.ParameterDict(
        {"scale": torch.tensor(10.0), "weight": torch.ones(512, 9)}
    )
    network(torch.randn(4, 3, 84, 84))  # This moves the running statistics.
    return network.eval()


def add_film(network):
    def film(channels):
        gamma, beta = 0.1 * torch.randn(2, 1, channels)
        return torch.nn.ParameterDict({"gamma": 1 + gamma, "beta": beta})

    def apply(own, x):
        return own["gamma"][..., None, None] * x + own["beta"][..., None, None]

    network.film_normalize = film(3)
    network.conv1.register_forward_pre_hook(lambda _, x: apply(network.film_normalize, *x))
    for block in [
        m for m in network.modules() if isinstance(m, torchvision.models.resnet.BasicBlock)
    ]:
        for number, norm in enumerate((block.bn1, block.bn2), 1):
            block.add_module(f"film{number}", own := film(norm.num_features))
            norm.register_forward_hook(lambda _, __, x, own=own: apply(own, x))
    network.train()(torch.randn(4, 3, 84, 84))
    return network.eval()


def save(folder, tensors, zipped):
    folder.mkdir(parents=True)
    notes = {"epoch": 3, "args": argparse.Namespace(lr=1), "best_val_acc": np.float64(50)}
    content = notes | {"state_dict": tensors}
    torch.save(content, folder / "model_best.pth.tar", _use_new_zipfile_serialization=zipped)


@pytest.mark.large
def test_the_authors_checkpoints_give_their_features(tmp_path, capsys, sweep, photos):
    networks = {"ilsvrc": authors_network(0), "cub_film": add_film(authors_network(0))}
    own = networks["cub_film"].state_dict().items()
    save(tmp_path / "weights/imagenet-net", networks["ilsvrc"].state_dict(), False)
    kept = {k: v for k, v in own if any(part in k for part in ("film", "cls", "running"))}
    save(tmp_path / "weights/birds-film", kept, True)
    command = ["import-sur", str(tmp_path), f"--output={tmp_path}/bank"]
    assert cli.main(command) == 0

    images = [picture(label, 0, (84, 84)) for label in range(2)]
    ours = jfsl.extract(images, [f"{tmp_path}/bank/{part}" for part in ("networks", "film")])
    swapped = torch.tensor(np.stack(images)).permute(0, 3, 2, 1) / 127.5 - 1
    for name, network in networks.items():
        np.testing.assert_allclose(ours[name], network(swapped).detach(), atol=2e-3, rtol=2e-3)

    save(tmp_path / "weights/fungi-net", {"conv1.weight": torch.ones(64, 3, 5, 5)}, True)
    assert cli.main(command) == 1 and "lacks the tensor" in capsys.readouterr().err
    assert cli.main([*command[:1], str(photos), *command[2:]]) == 1
    seen = photos.rename(tmp_path / "cub")
    assert "training split of cub" in sweep(seen, fails=True, extractors=tmp_path / "bank/film")


@pytest.mark.large
def test_resnet12s_layers_match_pytorch():
    network, images = (
        ResNet12(nnx.Rngs(0), width=4),
        np.random.default_rng(0).normal(size=(3, 21, 21, 3)),
    )

    def layer(ours, x):
        kernel = torch.tensor(np.array(ours.kernel[...])).permute(3, 2, 0, 1)
        return F.batch_norm(F.conv2d(x, kernel, padding="same"), None, None, training=True)

    x, expected = torch.tensor(images).permute(0, 3, 1, 2).float(), []
    for block in range(4):
        expected.append(F.silu(layer(network.convs[3 * block], x)))
        expected.append(F.silu(layer(network.convs[3 * block + 1], expected[-1])))
        residual = layer(network.convs[3 * block + 2], expected[-1])
        expected.append(F.silu(residual + layer(network.shortcuts[block], x)))
        x = F.max_pool2d(expected[-1], 2, ceil_mode=True)
    ours = nnx.jit(lambda own, x: [*own.intermediates(x)])(network, images.astype("f4"))
    for mine, theirs in zip(ours, expected, strict=True):
        np.testing.assert_allclose(mine, theirs.permute(0, 2, 3, 1), atol=2e-3)


def test_the_cosine_head_at_every_place_matches_pytorch():
    recipe = runs.Recipe("dense_cls", "", 0, 0, 0, 0, 0, "", {}, outputs=7)
    head, maps = domain.CosineHead(recipe, (6,), nnx.Rngs(0)), torch.randn(4, 6, 3, 3)
    kernel = F.normalize(torch.tensor(np.array(head.directions[...])).T)[..., None, None]
    labels = torch.tensor([0, 6, 2, 2])
    expected = F.cross_entropy(
        10 * F.conv2d(F.normalize(maps), kernel), labels[:, None, None].expand(4, 3, 3)
    )
    batch = Batch(maps.permute(0, 2, 3, 1).numpy(), labels.numpy())
    np.testing.assert_allclose(
        layered.dense_loss(Model(lambda x: x, head), batch, None), expected, 1e-5
    )


@pytest.mark.parametrize("present", [(0, 2, 3), (1,)])
def test_the_ensembles_and_the_students_losses_match_pytorch(present):
    torch.manual_seed(0)
    logits, labels = (3 * torch.randn(4, 5, 6)).requires_grad_(), torch.randint(6, [5])
    wrong = logits.softmax(2) * (1 - F.one_hot(labels, 6))
    pairs = [
        -(wrong[i] * (wrong[j] + 1e-7).log() + wrong[j] * (wrong[i] + 1e-7).log()).sum(1).mean() / 2
        for i in present
        for j in present
        if i < j
    ]
    expected = sum(F.cross_entropy(logits[i], labels) for i in present)
    (expected := expected + 10 * sum(pairs) / max(len(pairs), 1)).backward()
    values = logits.detach().numpy()
    ours = jax.value_and_grad(layered.cooperative_loss)(
        values, labels.numpy(), np.isin(range(4), present)
    )
    np.testing.assert_allclose(ours[0], expected.item(), 1e-5)
    np.testing.assert_allclose(ours[1], logits.grad, atol=1e-5)

    soft = F.cross_entropy(logits[0] / 5, (logits[1:] / 5).softmax(2).mean(0))
    expected = 0.2 * F.cross_entropy(logits[0], labels) + 0.8 * 25 * soft
    ours = layered.distillation_loss(values[0], values[1:], labels.numpy())
    np.testing.assert_allclose(ours, expected.item(), 1e-5)


@pytest.mark.parametrize("module", [domain, layered])
def test_the_optimisers_follow_pytorchs(module):
    train, theirs = default_config().train, torch.tensor([1.0, -2.0], requires_grad=True)
    train.lr, train.check_every, schedules = 0.1, 20, torch.optim.lr_scheduler
    if module is domain:
        optimiser = torch.optim.SGD([theirs], 0.1, 0.9, weight_decay=7e-4)
        schedule = schedules.CosineAnnealingWarmRestarts(optimiser, 20)
    else:
        optimiser = torch.optim.Adam([theirs], 0.1, weight_decay=5e-4)
        schedule = schedules.MultiStepLR(optimiser, range(72, 96, 2), 0.1 ** (1 / 3))
    rule, ours = module.optimiser(train, 96), np.array([1, -2], np.float32)
    moments = rule.init(ours)
    for step in range(96):
        theirs.grad = torch.tensor([np.sin(step), 0.5], dtype=torch.float32)
        update, moments = rule.update(theirs.grad.numpy(), moments, ours)
        ours = optax.apply_updates(ours, update)
        optimiser.step(), schedule.step()
    np.testing.assert_allclose(ours, theirs.detach(), atol=2e-4)
