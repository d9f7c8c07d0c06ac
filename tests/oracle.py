"""Independent truth: a plain per-row autograd loop and dense float64 matrices. It shares no code with leaveout."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch.func import functional_call


def squared_error(outputs, targets):
    return F.mse_loss(outputs, targets.reshape(outputs.shape))


def next_token_loss(logits, labels):
    return F.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum")


def margin(logits, labels):
    chance = logits.softmax(1)[0, labels[0]]
    return (chance / (1 - chance)).log()


def _double(value):
    value = torch.as_tensor(value)
    return value.double() if value.is_floating_point() else value


def each_row(data):
    inputs, targets = data
    for row in range(len(targets)):
        one = slice(row, row + 1)
        named = {name: _double(x[one]) for name, x in inputs.items()} if isinstance(inputs, dict) else None
        yield named or _double(inputs[one]), _double(targets[one])


class Oracle:
    def __init__(self, module, train, loss, l2=0.0, weights=None):
        self.module = copy.deepcopy(module).double().eval()
        self.shapes = {name: p.shape for name, p in self.module.named_parameters() if p.requires_grad}
        self.theta = torch.cat([self.module.get_parameter(name).detach().flatten() for name in self.shapes])
        self.train, self.loss = train, loss
        self.rows = list(each_row(train))
        self.weights = torch.ones(len(self.rows)).double() if weights is None else _double(weights)
        by_name = l2 if isinstance(l2, dict) else dict.fromkeys(self.shapes, l2)
        self.l2 = torch.cat(
            [torch.full([s.numel()], by_name.get(name, 0.0), dtype=torch.float64) for name, s in self.shapes.items()]
        )

    def named(self, theta):
        pieces = theta.split([shape.numel() for shape in self.shapes.values()])
        return {name: piece.reshape(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def outputs(self, theta, inputs):
        positional, keywords = ((), inputs) if isinstance(inputs, dict) else ((inputs.clone(),), {})
        result = functional_call(self.module, self.named(theta), positional, keywords)
        return getattr(result, "logits", result)

    def values(self, function, data, theta):
        return np.array([float(function(self.outputs(theta, x), y).sum()) for x, y in each_row(data)])

    def gradients(self, function, data):
        theta = self.theta.clone().requires_grad_()
        rows = each_row(data)
        return torch.stack([torch.autograd.grad(function(self.outputs(theta, x), y).sum(), theta)[0] for x, y in rows])

    def gauss_newton(self, shares=None):
        theta, matrix = self.theta.clone().requires_grad_(), 0
        for share, (x, y) in zip(self.weights if shares is None else shares, self.rows, strict=True):
            outputs = self.outputs(theta, x)
            jacobian = torch.stack([torch.autograd.grad(o, theta, retain_graph=True)[0] for o in outputs.flatten()])
            inner = torch.autograd.functional.hessian(lambda o, y=y: self.loss(o, y).sum(), outputs.detach())
            matrix = matrix + share * jacobian.T @ inner.reshape(len(jacobian), -1) @ jacobian
        return matrix / len(self.rows)

    def objective(self, theta, shares):
        inputs, targets = map(_double, self.train)
        outputs = self.outputs(theta, inputs)
        losses = torch.stack([self.loss(outputs[i, None], targets[i, None]).sum() for i in range(len(targets))])
        return shares @ losses / len(shares) + self.l2 @ theta.square() / 2

    def hessian(self, theta, shares):
        return torch.autograd.functional.hessian(lambda t: self.objective(t, shares), theta, vectorize=True)

    def scores(self, queries, measure=None, damping=None):
        """With the true Hessian, or with the Gauss-Newton matrix if there is damping."""
        if damping is None:
            curvature = self.hessian(self.theta, self.weights)
        else:
            curvature = self.gauss_newton() + torch.diag(self.l2 + damping)
        training = self.gradients(self.loss, self.train) * self.weights[:, None] / len(self.rows)
        inverse = torch.linalg.pinv(curvature, hermitian=True, rtol=1e-13)
        return (self.gradients(measure or self.loss, queries) @ inverse @ training.T).numpy()

    def refit(self, shares=None, extra=lambda theta: 0):
        """The minimum with other row weights, by L-BFGS and then Newton's method."""
        shares = self.weights if shares is None else shares
        theta = self.theta.clone().requires_grad_()

        def total(at):
            return self.objective(at, shares) + extra(at)

        def closure():
            theta.grad = None
            (value := total(theta)).backward()
            return value

        torch.optim.LBFGS([theta], max_iter=1000, tolerance_change=1e-13, line_search_fn="strong_wolfe").step(closure)
        theta = theta.detach()
        for _ in range(20):
            gradient = torch.autograd.functional.jacobian(total, theta)
            if gradient.norm() < 1e-14:
                return theta
            hessian = torch.autograd.functional.hessian(total, theta, vectorize=True)
            theta = theta - torch.linalg.pinv(hessian, hermitian=True, rtol=1e-13) @ gradient
        raise AssertionError("the oracle's refit did not converge")

    def without(self, rows):
        return self.weights.index_fill(0, torch.as_tensor(rows), 0)

    def train_to_minimum(self):
        """Returns the module at the minimum, which becomes the oracle's weights too."""
        self.theta = self.refit()
        self.module.load_state_dict(self.named(self.theta), strict=False)
        return copy.deepcopy(self.module)


def assert_close(found, expected, tolerance=1e-6):
    """Every element within `tolerance` times the largest expected, which must not be 0."""
    expected = np.asarray(expected, dtype=float)
    assert np.shape(found) == expected.shape
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)
