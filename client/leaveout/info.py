"""What the server knows about a model version."""

from dataclasses import dataclass, fields
from typing import Any, Self

from leaveout.v1 import data_pb2
from leaveout.v1 import model_service_pb2 as pb
from leaveout.wire import tensors


def enum_name(enum: Any, value: int) -> str:
    """An enum value without its prefix, such as "first_order"."""
    return enum.Name(value).partition("_")[2].lower()


@dataclass(frozen=True)
class InputInfo:
    name: str
    shape: tuple[int | None, ...]  # of one row; None is an axis of any length
    dtype: str
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """Every choice of a build. docs/python.md says what each is."""

    backend: str
    curvature: str
    precision: str
    index: str
    sketch_side: int
    chunk_rows: int
    batch_bytes: int
    survey_gradient: bool
    fisher_samples: int
    factor_rows: int
    eigenvalue_rows: int
    deflation_blocks: int
    calibration_rows: int
    calibration_probes: int
    refine_groups: bool
    hold_out_suspects: bool
    validation_rows: int

    @classmethod
    def from_message(cls, plan: pb.Plan) -> Self:
        values = {field.name: getattr(plan, field.name) for field in fields(cls)}
        values["curvature"] = enum_name(pb.Curvature, plan.curvature)
        return cls(**values)


@dataclass(frozen=True)
class ModelInfo:
    """Fields from `regime` on are None or empty until `state` is "ready"."""

    name: str
    version: str
    state: str
    rows: int
    parameters: int
    inputs: tuple[InputInfo, ...]
    target_columns: tuple[str, ...]
    loss: str
    measures: tuple[str, ...]
    classes: list[Any] | None
    regime: str | None
    curvature: str | None
    l2: float | dict[str, float] | None  # one number, unless the penalised parameters differ in it
    penalised: tuple[str, ...]
    damping: float | None
    temperature: float | None
    distance: float | None
    device: str
    index: str
    index_bytes: int
    recall: float | None
    plan: Plan | None
    notes: tuple[str, ...]
    caveats: tuple[str, ...]  # the notes that every answer carries
    takes: str | None  # the raw rows that it can prepare: "table", "text" or "image"
    columns: tuple[str, ...]  # of a table

    @classmethod
    def from_message(cls, info: pb.ModelInfo) -> Self:
        ready, l2 = info.state == pb.STATE_READY, dict(sorted(info.penalty.l2.items()))
        return cls(
            name=info.name,
            version=info.version,
            state=enum_name(pb.State, info.state),
            rows=info.rows,
            parameters=info.parameters,
            inputs=tuple(
                InputInfo(
                    spec.name,
                    tuple(None if size == -1 else size for size in spec.shape),
                    tensors.dtype_name(spec.dtype),
                    tuple(spec.columns),
                )
                for spec in info.inputs
            ),
            target_columns=tuple(info.target_columns),
            loss=info.loss,
            measures=tuple(info.measures),
            classes=tensors.decode(info.classes).tolist() if info.HasField("classes") else None,
            regime=enum_name(data_pb2.Regime, info.regime) if ready else None,
            curvature=enum_name(pb.Curvature, info.curvature) if ready else None,
            l2=(l2 if len(set(l2.values())) > 1 else max(l2.values(), default=0.0)) if ready else None,
            penalised=tuple(l2),
            damping=info.damping if ready else None,
            temperature=info.temperature if ready else None,
            distance=info.distance if info.HasField("distance") else None,
            device=info.device,
            index=info.index,
            index_bytes=info.index_bytes,
            recall=info.recall if info.HasField("recall") else None,
            plan=Plan.from_message(info.plan) if info.HasField("plan") else None,
            notes=tuple(info.notes),
            caveats=tuple(info.caveats),
            takes=info.preparation.WhichOneof("kind"),
            columns=tuple([column.name for column in info.preparation.table.columns] or info.inputs[0].columns),
        )


@dataclass(frozen=True)
class Estimate:
    """What registering would take. `device_bytes` is apart from the index, which need not fit."""

    upload_bytes: int
    device_bytes: int
    budget_bytes: int
    index_bytes: int
    build_seconds: float
    curvature: str
    index: str
    refusal: str | None  # why it cannot fit, if it cannot
    plan: Plan | None = None

    @classmethod
    def from_message(cls, reply: pb.EstimateModelResponse, upload_bytes: int) -> Self:
        plan = Plan.from_message(reply.plan) if reply.HasField("plan") else None
        costs = reply.device_bytes, reply.budget_bytes, reply.index_bytes, reply.build_seconds
        curvature = enum_name(pb.Curvature, reply.curvature)
        return cls(upload_bytes, *costs, curvature, reply.index, reply.refusal or None, plan)
