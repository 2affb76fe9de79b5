"""The cell that `preempt demo` submits. It is read as text, and never imported.

A network with one hidden layer learns to tell two spirals apart. Nothing here knows about
checkpoints, and it needs nothing but Python.
"""

import math
import random

random.seed(0)
HIDDEN, EPOCHS, BATCH = 32, 240, 10

points = []
for index in range(400):
    label, radius = index % 2, random.uniform(0.15, 1.0)
    angle = 5.0 * radius + math.pi * label + random.gauss(0, 0.15)
    points.append((2 * radius * math.cos(angle), 2 * radius * math.sin(angle), label))
weights = [[random.gauss(0, 1) for _ in range(3)] + [random.gauss(0, 0.1)] for _ in range(HIDDEN)]


def predict(x: float, y: float) -> tuple[float, list[float]]:
    hidden = [math.tanh(a * x + b * y + bias) for a, b, bias, _ in weights]
    score = sum(unit[3] * h for unit, h in zip(weights, hidden, strict=True))
    return 1 / (1 + math.exp(-score)), hidden


def train_on(batch: list[tuple[float, float, int]], rate: float) -> float:
    rows = [(x, y, label, *predict(x, y)) for x, y, label in batch]
    errors = [(x, y, (p - label) * rate / len(rows), hidden) for x, y, label, p, hidden in rows]
    weights[:] = [
        updated(unit, [(x, y, e, hidden[n]) for x, y, e, hidden in errors])
        for n, unit in enumerate(weights)
    ]
    return -sum(math.log(max(p if label else 1 - p, 1e-12)) for _, _, label, p, _ in rows) / len(
        rows
    )


def updated(unit: list[float], errors: list[tuple[float, float, float, float]]) -> list[float]:
    a, b, bias, out = unit
    inner = [(x, y, error * out * (1 - h * h)) for x, y, error, h in errors]
    return [
        a - sum(x * slope for x, _, slope in inner),
        b - sum(y * slope for _, y, slope in inner),
        bias - sum(slope for _, _, slope in inner),
        out - sum(error * h for _, _, error, h in errors),
    ]


losses = []
for epoch in range(EPOCHS):
    random.shuffle(points)
    for start in range(0, len(points), BATCH):
        losses.append(train_on(points[start : start + BATCH], rate=0.3))
    if epoch % 20 == 0:
        print(f"epoch {epoch}: loss {losses[-1]:.4f}")
accuracy = sum((predict(x, y)[0] > 0.5) == label for x, y, label in points) / len(points)
