"""Regression with nothing but tensors: gradients by backward(), updates by hand."""

import math

import numpy as np
import torch

TOLERANCE = 1e-4


def make_houses(n=120):
    size = torch.rand(n) * 150 + 40
    rooms = torch.randint(1, 7, (n,))
    age = torch.empty(n).uniform_(0, 60)
    price = 2.1 * size + 9 * rooms - 0.8 * age + 30 + 12 * torch.randn(n)
    features = torch.stack([size, rooms.float(), age], dim=1)
    features = (features - features.mean(dim=0)) / features.std(dim=0)
    return features, price.unsqueeze(1) / 100


def minibatches(features, targets, batch_size):
    order = torch.randperm(len(features))
    for start in range(0, len(features), batch_size):
        rows = order[start : start + batch_size]
        yield features[rows], targets[rows]


def case_minibatch_descent(device):
    torch.manual_seed(42)
    X, y = make_houses()
    X, y = X.to(device), y.to(device)
    w = (0.1 * torch.randn(3, 1)).to(device).requires_grad_()
    b = torch.zeros(1, device=device, requires_grad=True)

    history = []
    for epoch in range(12):
        lr = 0.1 / (1 + 0.2 * epoch)
        for xb, yb in minibatches(X, y, 32):
            loss = ((xb @ w + b - yb) ** 2).mean()
            loss.backward()
            with torch.no_grad():
                w -= lr * w.grad
                b -= lr * b.grad
                w.grad.zero_()
                b.grad.zero_()
        with torch.no_grad():
            history.append(float((X @ w + b - y).pow(2).mean().sqrt()))

    design = torch.cat([X, torch.ones_like(y)], dim=1)
    exact = torch.linalg.lstsq(design, y).solution
    r_squared = 1 - (y - design @ exact).var() / y.var()
    return {
        "rmse": history,
        "w": w,
        "b": b,
        "exact": exact,
        "r_squared": r_squared,
        "log line": f"rmse {history[-1]:.2f}, bias {b.item():.1f}, shape {tuple(w.shape)}",
    }


def case_polynomial_with_momentum_through_data(device):
    torch.manual_seed(1)
    x = torch.linspace(-1, 1, 200, device=device)
    y = torch.cos(math.pi * x) + 0.5 * x
    powers = x[:, None] ** torch.arange(5, device=device)
    coefficients = torch.randn(5).to(device)
    coefficients.requires_grad = True
    velocity = torch.zeros_like(coefficients)

    losses = []
    for _ in range(150):
        loss = torch.mean((powers.mv(coefficients) - y) ** 2) + 1e-3 * coefficients.norm() ** 2
        coefficients.grad = None
        loss.backward()
        velocity.mul_(0.9).add_(coefficients.grad.data)
        coefficients.data.add_(velocity, alpha=-0.2)
        losses.append(loss.item())
    return losses[::10], coefficients


def case_softmax_regression_on_numpy_data(device):
    rng = np.random.default_rng(3)
    labels = rng.integers(0, 3, size=90)
    points = rng.normal(size=(90, 2)) + np.array([[2, 0], [-1, 2], [-1, -2]])[labels]
    X = torch.from_numpy(points).float().to(device)
    y = torch.tensor(labels, dtype=torch.long, device=device)

    g = torch.Generator().manual_seed(2024)
    parameters = [torch.randn((2, 3), generator=g).to(device), torch.zeros(3).to(device)]
    for p in parameters:
        p.requires_grad = True
    W, b = parameters

    losses = []
    for _ in range(60):
        logits = X @ W + b
        counts = (logits - logits.max(1, keepdim=True).values).exp()
        probs = counts / counts.sum(1, keepdim=True)
        loss = -probs[range(len(y)), y].log().mean()
        for p, grad in zip(parameters, torch.autograd.grad(loss, parameters)):
            p.data += -0.5 * grad
        losses.append(loss.detach())
    correct = (probs.argmax(dim=1) == y).sum().item()
    return torch.stack(losses), W.detach().cpu().numpy(), b, correct
