"""scikit-learn's linear estimators as graphs. This needs no torch, unless there are measures."""

from dataclasses import replace
from typing import Any

import numpy as np
import sklearn
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.utils.class_weight import compute_class_weight

from leaveout.arguments import RegisterOptions
from leaveout.export.exported import Exported, input_specs, matching
from leaveout.export.fitted import check_fitted_rows
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.graph_pb2 import Argument, Graph, Node
from leaveout.wire import tensors
from leaveout.wire.errors import FailedPrecondition, InvalidArgument
from leaveout.wire.rows import Rows

_SUPPORTED = (LinearRegression, Ridge, LogisticRegression, PoissonRegressor)


def _check(estimator: Any, rows: Rows) -> None:
    kind = type(estimator).__name__
    if type(estimator) not in _SUPPORTED:
        names = ", ".join(supported.__name__ for supported in _SUPPORTED)
        raise InvalidArgument(f"{kind} is not supported; register one of {names}, or a torch module")
    if tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 7):
        raise FailedPrecondition(f"estimators need scikit-learn 1.7 or later, not {sklearn.__version__}; upgrade it")
    if not hasattr(estimator, "coef_"):
        raise InvalidArgument(f"the {kind} is not fitted; call fit() first")
    if getattr(estimator, "positive", False):
        raise InvalidArgument("positive=True puts the fit on a boundary, where influence is undefined; turn it off")
    shape = next(iter(rows.inputs.values())).shape
    if rows.by_keyword or shape[1:] != (estimator.n_features_in_,):
        raise InvalidArgument(f"the {kind} takes one array [rows, {estimator.n_features_in_}], not {list(shape)}")
    if rows.targets is None:
        raise InvalidArgument("training rows need targets; pass (inputs, targets)")


def _setting(estimator: Any, name: str, default: Any) -> Any:
    """The setting, or `default` if this release of scikit-learn lacks it or gives it as "deprecated"."""
    value = getattr(estimator, name, default)
    return default if isinstance(value, str) and value == "deprecated" else value


def _refuse_l1(estimator: Any) -> None:
    penalty = _setting(estimator, "penalty", "elasticnet")
    if penalty == "l1" or (penalty == "elasticnet" and _setting(estimator, "l1_ratio", 0)):
        raise InvalidArgument("an L1 penalty has no curvature at 0, so influence is undefined; refit with l1_ratio=0")


def _logistic_l2(estimator: Any, count: int) -> dict[str, float]:
    inverse = _setting(estimator, "C", None)
    l2 = (estimator.alpha if inverse is None else 1 / inverse) / count
    if not l2 or _setting(estimator, "penalty", "l2") is None:
        return {}
    _refuse_l1(estimator)
    if estimator.solver != "liblinear":
        return {"coef": l2}
    # liblinear fits the intercept as the weight of a constant column, and penalises it.
    return {"coef": l2, "intercept": l2 / _setting(estimator, "intercept_scaling", 1) ** 2}


def _classifier(estimator: Any, rows: Rows, weights: np.ndarray | None) -> Exported:
    classes = estimator.classes_
    binary = len(classes) == 2
    scheme = getattr(estimator, "multi_class", "auto")
    if scheme == ("multinomial" if binary else "ovr") or (not binary and estimator.solver == "liblinear"):
        raise InvalidArgument("only binary and multinomial logistic regression are supported; refit with the defaults")
    assert rows.targets is not None
    numbers = tensors.class_numbers(rows.targets[:], classes.tolist(), "training row")
    if len(np.unique(numbers)) < len(classes) and estimator.class_weight is not None:
        raise InvalidArgument("the rows lack one of the estimator's classes; pass those that it was fitted on")
    by_class = np.zeros(0)
    if estimator.class_weight is not None:
        labels = classes[numbers]
        by_class = compute_class_weight(estimator.class_weight, classes=classes, y=labels, sample_weight=weights)
        weights = by_class[numbers] * (1 if weights is None else weights)
    spec = pb.ModelSpec(
        loss=pb.Loss(name=pb.LOSS_NAME_BINARY_CROSS_ENTROPY if binary else pb.LOSS_NAME_CROSS_ENTROPY),
        penalty=pb.Penalty(l2=_logistic_l2(estimator, len(rows))),
        classes=tensors.encode(np.array(classes.tolist()), packed=False),
        solver=pb.Solver(balanced=estimator.class_weight == "balanced"),
        class_weights=by_class.tolist(),
    )
    return Exported(spec, {}, replace(rows, targets=numbers), weights)


def _regressor(estimator: Any, rows: Rows, weights: np.ndarray | None) -> Exported:
    alphas = np.unique(getattr(estimator, "alpha", 0.0))
    if len(alphas) > 1:
        raise InvalidArgument("one alpha for each target is not supported; register each target as its own model")
    if isinstance(estimator, PoissonRegressor):
        _refuse_l1(estimator)
        loss, l2 = pb.LOSS_NAME_POISSON, alphas[0] * (1 if weights is None else weights.mean())
    else:
        loss, l2 = pb.LOSS_NAME_MSE, 2 * alphas[0] / (len(rows) * len(np.atleast_2d(estimator.coef_)))
    solver = pb.Solver(averaged=loss == pb.LOSS_NAME_POISSON and bool(l2))
    spec = pb.ModelSpec(loss=pb.Loss(name=loss), penalty=pb.Penalty(l2={"coef": l2}), solver=solver)
    return Exported(spec, {}, rows, weights)


def export_estimator(model: Any, rows: Rows, weights: np.ndarray | None, options: RegisterOptions) -> Exported:
    """Unless `damping` is given, the rows must be those that it was fitted on."""
    _check(model, rows)
    exported = (_classifier if isinstance(model, LogisticRegression) else _regressor)(model, rows, weights)
    spec = exported.spec

    coef = model.coef_.toarray() if hasattr(model.coef_, "toarray") else np.asarray(model.coef_)
    exported.weights = {"coef": coef}
    if model.fit_intercept:
        exported.weights["intercept"] = np.asarray(model.intercept_).reshape(coef.shape[:-1])
    if options.damping is None:
        check_fitted_rows(model, exported, weights)
    exported.aliases = {name: name for name in exported.weights}
    globs = "*" if options.parameters is None else options.parameters
    spec.parameters.extend(matching(globs, exported.aliases, "parameters"))
    for name in set(spec.penalty.l2) - set(spec.parameters):
        del spec.penalty.l2[name]
    spec.inputs.extend(input_specs(exported.rows, {}))

    arguments = [Argument(input=0), *(Argument(weight=name) for name in exported.weights)]
    nodes, output_shape = [Node(operator="aten.linear.default", arguments=arguments)], coef.shape[:-1]
    if spec.loss.name == pb.LOSS_NAME_BINARY_CROSS_ENTROPY:  # one number for each row, as decision_function gives
        nodes.append(Node(operator="aten.squeeze.dim", arguments=[Argument(node=0), Argument(integer=1)]))
        output_shape = ()
    spec.graph.CopyFrom(Graph(nodes=nodes, output=Argument(node=len(nodes) - 1)))
    if options.measures:
        from leaveout.export.functions import add_measures

        exported.outputs = np.linspace(0.5, 1.5, int(np.prod(output_shape))).reshape(1, *output_shape)
        add_measures(exported, options.measures)
    return exported
