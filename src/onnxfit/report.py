"""The facts that each command reports, as plain values. `--json` prints exactly these."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`: a number that is not finite becomes None."""
        return {"format_version": FORMAT_VERSION, **_plain(self)}


def _plain(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return {entry.name: _plain(getattr(item, entry.name)) for entry in dataclasses.fields(item)}
    if isinstance(item, list | tuple):
        return [_plain(element) for element in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


@dataclass(frozen=True)
class Summary:
    """Where `static` is false, bytes and multiply-adds use stand-ins for the dynamic lengths."""

    nodes: int
    transposes: int
    transposed_bytes: int
    weight_bytes: int
    parameters: int
    multiply_adds: int
    static: bool


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    shape: list[int | str | None] | None
    layout: str
    evidence: list[str]


@dataclass(frozen=True)
class Finding:
    """Something about one node, and what would fix it."""

    node: str
    op: str
    reason: str
    fix: str | None = None


@dataclass(frozen=True)
class PassRecord:
    name: str
    exactness: str
    applied: int
    declined: list[Finding]


@dataclass(frozen=True)
class RolledBack:
    name: str
    reason: str


@dataclass(frozen=True)
class OutputCheck:
    name: str
    error: float
    agrees: bool
    detail: str


@dataclass(frozen=True)
class Verification(Report):
    """`status` is verified, differs, unverified (`unchecked` names what had no evidence) or skipped (not asked for).

    It is true only if the status is verified.
    """

    status: str
    message: str
    runs: int = 0
    worst_error: float | None = None
    outputs: list[OutputCheck] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.status == "verified"


@dataclass(frozen=True)
class RemainingTranspose:
    node: str
    perm: list[int]
    bytes: int
    static: bool
    pinned_above: str
    pinned_below: str


@dataclass(frozen=True)
class LiveTensor:
    name: str
    bytes: int


@dataclass(frozen=True)
class Memory:
    """Activation memory. `curve` is the live bytes along the run, at even steps of its work."""

    live_peak: int
    peak_node: str
    alive: list[LiveTensor]
    session_estimate: int
    curve: list[int]
    measured: int | None = None


@dataclass(frozen=True)
class SplitRegion:
    """`form` is loop-recompute, loop-carry, unrolled or ratio. `span` is where it lies along the run, from 0 to 1."""

    first: str
    last: str
    nodes: int
    form: str
    axis: str
    bands: int
    extra_multiply_adds: int
    span: tuple[float, float]


@dataclass(frozen=True)
class Quantization:
    groups: int
    multiply_add_share: float
    ungrouped: list[Finding]
    malformed: list[Finding]
    stock_session_error: float | None = None


@dataclass(frozen=True)
class Partition:
    device: str
    nodes: list[str]
    multiply_adds: int
    inputs: list[str]
    outputs: list[str]
    input_bytes: int
    output_bytes: int


@dataclass(frozen=True)
class PlacedUnit:
    """An op or a whole QDQ group. `partition` indexes `partitions`, None on the CPU; `after` indexes the units."""

    node: str
    op: str
    partition: int | None
    after: list[int]
    reason: str | None


@dataclass(frozen=True)
class CompilerCheck:
    """`agreement` is the share of ops that the compiler placed as predicted.

    `figures` are its own counts of work: cycles and traffic_bytes for rknn, kernels and host_copies for webgpu.
    """

    partitions: int | None
    ops_compared: int
    agreement: float | None
    differences: list[Finding]
    error: str | None = None
    figures: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class PartitionReport(Report):
    """`partitions` holds the accelerator's only. `figures` are the cost model's estimates of those in `check`."""

    target: str
    partitions: list[Partition]
    node_share: float
    multiply_add_share: float
    verdict: str
    verdict_if_static: str | None
    refused: list[Finding]
    refused_by_cause: dict[str, int]
    units: list[PlacedUnit]
    check: CompilerCheck | None = None
    exported: list[str] = field(default_factory=list)
    figures: dict[str, int] = field(default_factory=dict)
    warnings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class StepTime:
    """One exported partition. `seconds` is its time with no other running."""

    file: str
    device: str
    provider: str
    seconds: float


@dataclass(frozen=True)
class RunReport(Report):
    """Seconds for one run: the steps' times added up, the longest way through them, and the wall time."""

    steps: list[StepTime]
    threads: int
    in_sequence: float
    predicted: float
    measured: float
    samples: int = 1


@dataclass(frozen=True)
class LayerTime:
    """A node as a stock session runs it, after its own fusions. `seconds` is for all its `calls` in one run.

    `kind` is products, normalization, movement or other.
    """

    node: str
    op: str
    kind: str
    seconds: float
    calls: int
    shape: list[int] | None


@dataclass(frozen=True)
class OpTime:
    op: str
    kind: str
    seconds: float
    layers: int


@dataclass(frozen=True)
class TimingSetting:
    """`guessed_shapes` is true if the model is dynamic and nothing said which sizes it will see."""

    threads: int
    shapes: dict[str, list[int]]
    guessed_shapes: bool
    machine: str = ""


@dataclass(frozen=True)
class Latency:
    """The median seconds of a stock session on this machine's CPU, over `runs` runs of each model."""

    before: float
    after: float
    runs: int
    setting: TimingSetting


@dataclass(frozen=True)
class Profile:
    """`latency` is in seconds. `ops` has the slowest first, and `layers` are in the order of the run."""

    setting: TimingSetting
    latency: float
    ops: list[OpTime]
    layers: list[LayerTime]

    def share(self, seconds: float) -> float:
        total = sum(entry.seconds for entry in self.ops)
        return seconds / total if total else 0.0


@dataclass(frozen=True)
class Trial:
    """`flags` make the same change without --tune. `ratio` is its latency over the best before it."""

    flags: str
    outcome: str
    ratio: float | None = None


@dataclass(frozen=True)
class Timing:
    """`ratio` is after over before: the median of alternating runs, which lies in `ratio_interval`."""

    before: Profile
    after: Profile
    ratio: float
    ratio_interval: list[float]
    trials: list[Trial]


@dataclass(frozen=True)
class InspectReport(Report):
    opset: int
    producer: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    ops: dict[str, int]
    summary: Summary
    transposes: list[RemainingTranspose]
    memory: Memory
    quantization: Quantization | None
    placement: PartitionReport | None
    warnings: list[str]
    profile: Profile | None = None


@dataclass(frozen=True)
class Change:
    """One that the user asked for: inputs, size, batch, opset, types or precision. `error` is that of a lossy one."""

    name: str
    summary: str
    error: float | None = None


@dataclass(frozen=True)
class Streaming:
    """By name, the frames that a call takes and gives, and by how many of its own frames each output is late."""

    input_frames: dict[str, int]
    output_frames: dict[str, int]
    delays: dict[str, int]
    states: int
    state_bytes: int


@dataclass(frozen=True)
class PartError:
    """`name` is an output, or a part of one that is judged apart, such as `output0[:, 4:22]`."""

    name: str
    error: float


@dataclass(frozen=True)
class LayerGroup:
    """Layers that were measured together. `form` is float where they stayed so, for the `reason`.

    `time_share` is their estimated share of the float model's time. `error` is what they cause if they alone take
    their fastest form, or None if that was not measured.
    """

    layers: list[str]
    op: str
    form: str
    time_share: float
    error: float | None
    reason: str | None


@dataclass(frozen=True)
class Quantized:
    """`parts` have the errors on the samples that were held back.

    `estimated_times` are shares of the float result's time, by the kind of machine.
    """

    precision: str
    max_error: float
    calibrated_on: int
    held_back: int
    parts: list[PartError]
    groups: list[LayerGroup]
    estimated_times: dict[str, float]

    @property
    def error(self) -> float:
        return max(part.error for part in self.parts)

    @property
    def quantized_layers(self) -> int:
        return sum(len(group.layers) for group in self.groups if group.reason is None)


@dataclass(frozen=True)
class OptimizeReport(Report):
    """Also what `split` reports."""

    target: str
    before: Summary
    after: Summary
    passes: list[PassRecord]
    rolled_back: list[RolledBack]
    verification: Verification
    transposes: list[RemainingTranspose]
    memory_before: Memory
    memory_after: Memory
    memory_budget: int | None
    regions: list[SplitRegion]
    malformed: list[Finding]
    placement: PartitionReport | None
    notes: list[str]
    timing: Timing | None = None
    changes: list[Change] = field(default_factory=list)
    streaming: Streaming | None = None
    quantized: Quantized | None = None
    latency: Latency | None = None
    next_steps: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BuiltModel:
    """`error` says why it was not written. `unused` are the data files that only the replaced model may have needed."""

    output: str
    error: str | None
    report: OptimizeReport | None = None
    unused: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BuildReport(Report):
    """It is true only if every model was written."""

    models: list[BuiltModel]

    def __bool__(self) -> bool:
        return all(model.error is None for model in self.models)


@dataclass(frozen=True)
class PassEntry:
    name: str
    description: str
    exactness: str
    default: bool
    targets: list[str]
    options: list[str]


@dataclass(frozen=True)
class PassList(Report):
    passes: list[PassEntry]


@dataclass(frozen=True)
class TargetEntry:
    """`checked` is true if the profile was tested against the real compiler or runtime."""

    name: str
    description: str
    checked: bool
    source: str
    layout: str
    loops: bool
    optimizers: list[str]


@dataclass(frozen=True)
class TargetList(Report):
    targets: list[TargetEntry]
