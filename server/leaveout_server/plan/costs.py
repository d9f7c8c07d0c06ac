"""What a build takes in memory and arithmetic, from shapes alone."""

from leaveout_server.curvature.ekfac import formed_elements, rotated_sides
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.optimum import in_row_space

_PRODUCTS_FOR_AN_ELEMENT = 40  # forming a whole gradient is bound by memory, not by arithmetic


def exact_bytes(objective: Objective) -> int:
    """The most memory that building exact curvature takes."""
    roots, size = len(objective.rows) * objective.rank, len(objective.theta)
    return 8 * (roots * size + 3 * roots**2 if in_row_space(roots, size) else 5 * size**2)


def exact_products(objective: Objective) -> int:
    """Roughly, the multiplications that it takes."""
    rows, size = len(objective.rows), len(objective.theta)
    roots, footprint = rows * objective.rank, objective.footprint
    if in_row_space(roots, size):
        return roots**2 * (size + roots) + roots * footprint.products
    return size**3 + (rows * size**2 if all(footprint.single) else roots * (size**2 + footprint.products))


def gradient_products(objective: Objective) -> int:
    """Roughly, the multiplications in a pass that takes one gradient of each row."""
    return objective.pass_products + len(objective.rows) * formed_elements(objective) * _PRODUCTS_FOR_AN_ELEMENT


def _rotated(objective: Objective, power: int) -> int:
    """The sum of that power of the size of each of EK-FAC's factors."""
    return sum(
        layer.groups * size**power
        for layer in objective.network.layout.layers
        for size, rotated in zip((layer.outputs, layer.inputs), rotated_sides(layer), strict=True)
        if rotated
    )


def build_bytes(objective: Objective) -> int:
    """The device memory that a planned build needs at least, apart from its index."""
    kronecker = objective.theta.itemsize * (3 * _rotated(objective, 2) + 7 * len(objective.theta))
    curvature = exact_bytes(objective) if objective.exact else kronecker
    return objective.network.bytes + curvature + objective.footprint.row_bytes()


def build_products(objective: Objective) -> int:
    """Roughly, the multiplications in a planned build."""
    if objective.exact:
        return exact_products(objective)
    size, plan, rows = objective.footprint, objective.plan, len(objective.rows)
    turning = size.products * _rotated(objective, 2) // len(objective.theta)
    sampled = (plan.fisher_samples or objective.rank) * (plan.factor_rows + plan.eigenvalue_rows)
    passes = (sampled + rows) * (2 * size.forward + size.products + turning) + rows * size.forward
    return passes + 10 * _rotated(objective, 3)
