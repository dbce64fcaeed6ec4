"""Our learners in PyTorch, each on a batch of episodes.

`support` and `queries` are [episode, block, image, dim], and `targets` [episode, image, way].
"""

import torch
import torch.nn.functional as F

from peers.timing import COMPILES, compiled, mixed_precision


def unit(x):
    return F.normalize(x, dim=-1)


def cross_entropy(logits, targets):
    """Summed over the episodes, and over each one's images."""
    return -(logits.log_softmax(-1) * targets).sum()


def _head_logits(weights, x):
    w1, b1, w2, b2 = weights
    with mixed_precision():
        return torch.baddbmm(b2, torch.baddbmm(b1, x, w1).tanh(), w2).float()


def _head_loss(weights, x, targets):
    penalty = sum(torch.linalg.vector_norm(w, dim=(1, 2)).sum() for w in weights[::2])
    return cross_entropy(_head_logits(weights, x), targets) / x.shape[1] + 0.1 * penalty


@compiled
def _head_step(weights, moments, count, x, targets):
    """Compiled whole, so that the penalty's gradient and Adam are one kernel."""
    count += 1
    gradients = torch.func.grad(_head_loss)(weights, x, targets)
    for weight, gradient, (first, second) in zip(weights, gradients, moments, strict=True):
        first.lerp_(gradient, 0.1), second.lerp_(gradient**2, 0.001)
        weight -= 5e-4 * first / (1 - 0.9**count) / ((second / (1 - 0.999**count)).sqrt() + 1e-8)


def head(support, targets, queries, whole=COMPILES):
    """The full library's settings at 40 ways."""
    x, (episodes, _, ways), dim = support[:, 0], targets.shape, support.shape[-1]
    shapes = ((dim, dim, 1024), (dim, 1, 1024), (1024, 1024, ways), (1024, 1, ways))
    weights = [x.new_empty(episodes, *shape).uniform_(-(n**-0.5), n**-0.5) for n, *shape in shapes]
    if whole:
        moments, count = [[torch.zeros_like(w) for _ in range(2)] for w in weights], x.new_zeros(())
        for _ in range(100):
            _head_step(weights, moments, count, x, targets)
    else:
        adam = torch.optim.Adam([weight.requires_grad_() for weight in weights], 5e-4, fused=True)
        for _ in range(100):
            adam.zero_grad()
            _head_loss(weights, x, targets).backward()
            adam.step()
    with torch.no_grad():
        return _head_logits(weights, queries[:, 0])


def _span_logits(first_layer, b1, w2, b2, gain):
    return gain * ((first_layer + b1) / gain).tanh() @ w2 + b2


def _norm(x, y=None):
    return (x * (x if y is None else y)).sum((1, 2), keepdim=True).abs().sqrt()


@compiled
def _span_step(weights, velocity, lr, gram, inverse, targets, gain):
    def loss(*parts):
        error = cross_entropy(_span_logits(*parts, gain), targets) / gram.shape[1]
        return error + 0.1 * _norm(parts[2]).sum()

    a, _, w2, _ = weights
    first_layer = gram @ a
    data, b1, slope, b2 = torch.func.grad(loss, (0, 1, 2, 3))(first_layer, *weights[1:])
    norm = _norm(a, first_layer)
    w1 = inverse @ (data + 0.1 * a / norm)
    direction = w1 * norm / _norm(w1, gram @ w1), b1, slope * _norm(w2) / _norm(slope), b2
    velocity = [(v + d) / 2 for v, d in zip(velocity, direction, strict=True)]
    return [w - lr * v for w, v in zip(weights, velocity, strict=True)], velocity


def span(support, targets, queries):
    x, (episodes, images, ways) = support[:, 0], targets.shape
    gram = x @ x.mT
    scale = gram.diagonal(0, 1, 2).mean(1)[:, None, None]
    damping = 0.3 * (scale - gram.mean((1, 2), keepdim=True)) + 3e-4 * scale
    inverse = torch.linalg.inv_ex(gram + damping * torch.eye(images, device=x.device))[0]
    steps = torch.arange(ways, device=x.device)
    codes = (2 / ways) ** 0.5 * torch.cos(torch.pi * (steps[:, None] + 0.5) * steps[1:] / ways)
    a = inverse @ (goals := targets @ codes)
    a *= 6 * (_norm(goals) / _norm(goals, gram @ a)) ** 2
    balance = (_norm(a, gram @ a) / (ways - 1) ** 0.5).sqrt().clamp(min=6 / 32)
    zeros = [x.new_zeros(episodes, 1, width) for width in (ways - 1, ways)]
    weights, gain = [a / balance, zeros[0], codes.T * balance, zeros[1]], 32 / (ways - 1) ** 0.5
    velocity = list(map(torch.zeros_like, weights))
    for lr in torch.linspace(0.1, 0.01, 10, device=x.device):
        weights, velocity = _span_step(weights, velocity, lr, gram, inverse, targets, gain)
    return _span_logits(queries[:, 0] @ (x.mT @ weights[0]), *weights[1:], gain)


def ncc(support, targets, queries):
    return queries[:, 0] @ unit(targets.mT @ support[:, 0]).mT


def _sur_logits(alpha, norms, products):
    shares = alpha.sigmoid().square()
    mixed = (shares @ products.flatten(2)).view(len(products), *products.shape[2:])
    return mixed * (10 * (shares @ norms * shares.sum(2, keepdim=True)).rsqrt())


@compiled
def _sur_loss(alpha, norms, products, targets):
    return cross_entropy(_sur_logits(alpha, norms, products), targets) / targets.shape[1]


def sur(support, targets, queries):
    """As in ours, the steps touch only inner products. Blocks have the norm 1."""
    centroids = F.normalize(targets.mT, 1, -1)[:, None] @ support
    norms, products = centroids.square().sum(-1), support @ centroids.mT
    alpha = support.new_zeros(len(support), 1, support.shape[1], requires_grad=True)
    adadelta = torch.optim.Adadelta([alpha], 3000 / targets.shape[2])

    for _ in range(40):
        adadelta.zero_grad()
        _sur_loss(alpha, norms, products, targets).backward()
        adadelta.step()
    with torch.no_grad():
        return _sur_logits(alpha, norms, queries @ centroids.mT)


def compress(blocks):
    return unit(torch.asinh(3 * blocks.shape[-1] ** 0.5 * unit(blocks)))


def ridge(support, targets, queries):
    """For classes of equal size. It skips the temperature, which changes no prediction."""
    (episodes, blocks, images, _), ways = support.shape, targets.shape[2]
    mean = support.mean(2, keepdim=True)
    centred, goals = support - mean, targets - 1 / ways
    relative = centred.square().mean(2, keepdim=True) + 1e-12
    relative /= relative.mean(3, keepdim=True)
    evening = (relative + 0.1 + 10 / images).rsqrt()
    evening /= (evening * relative).mean(3, keepdim=True)
    scaled = centred * evening
    grams, identity = scaled @ centred.mT, torch.eye(images, device=support.device)
    shift = support.new_zeros(episodes, 1, blocks + 2, requires_grad=True)

    def solve():
        factors = shift.exp()
        kernel = (factors[..., :-2] @ grams.flatten(2)).view(episodes, images, images)
        penalty = 0.1 * factors[..., -2:-1] * kernel.diagonal(0, 1, 2).mean(1)[:, None, None]
        return factors, kernel, penalty, torch.linalg.inv_ex(kernel + penalty * identity)[0]

    adam = torch.optim.Adam([shift], betas=(0.5, 0.999), eps=0.3)
    for step in range(6 if images > ways else 0):
        factors, _, penalty, inverse = solve()
        freedom = penalty * inverse.diagonal(0, 1, 2)[..., None] - 1 / images
        left_out = goals - penalty * (inverse @ goals) / freedom
        adam.zero_grad()
        (
            2 * shift.square().sum() + cross_entropy(12 * factors[..., -1:] * left_out, targets)
        ).backward()
        adam.param_groups[0]["lr"] = 0.4 - 0.35 * step / 6
        adam.step()
    with torch.no_grad():
        factors, kernel, _, inverse = solve()
        dual = inverse @ goals
        if images > ways:
            dual = dual @ _blending(targets.mT @ (kernel @ dual) * ways / images, 1 - ways / images)
        solution = scaled.mT @ dual[:, None] * factors[..., :-2].mT[..., None]
        return (queries @ solution - mean @ solution).sum(1)


def _blending(means, share):
    identity = torch.eye(means.shape[1], device=means.device)
    within = torch.linalg.inv_ex(1.001 * identity - (means + means.mT) / 2)[0]
    cosines = within * (means * within).sum(1, keepdim=True).abs().rsqrt()
    cosines *= ((means * identity).sum((1, 2)) / (means * cosines).sum((1, 2)))[:, None, None]
    return (1 - share / 2) * identity + share / 2 * cosines
