"""The alerts and statistics that a monitor reports."""

from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from typing import Self


class DriftKind(IntEnum):
    """The first four values are those of the proto's `DriftKind`. The others are sent by name."""

    OOD = 1
    FEATURES = 2
    CLASS_MIX = 3
    LABELS = 4
    ACCURACY = 5
    INVALID = 6
    UNKNOWN_LABELS = 7
    REPEATS = 8

    @property
    def public_name(self) -> str:
        """The name in the API, in logs and in metric labels."""
        return "foreign" if self == DriftKind.OOD else self.name.lower()


class ResolutionReason(StrEnum):
    """Why an alert stopped firing. Only `RECOVERY` means that the traffic is back at its baseline."""

    RECOVERY = "recovery"
    STORE_REPLACED = "store_replaced"
    ACCEPTED = "accepted"
    SOURCE_DELETED = "forgotten"
    HANDED_OVER = "handed_over"
    """A server that stopped had seen more of the source, so its state replaced this server's."""
    NO_LABELS = "no_labels"
    INPUTS_SHIFTED = "inputs_moved"
    """The disagreement with the labels turned out to be caused by the inputs."""


@dataclass(frozen=True)
class Alert:
    """The proto's `DriftAlert` documents each field. Classes and columns are indices here."""

    kind: DriftKind
    firing: bool = True
    sustained: bool = False
    divergence: float = 0
    threshold: float = 0
    rows_seen: int = 0
    time: float = 0
    onset_row: int = 0
    onset_time: float = 0
    classes: list[int] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)
    ended_by: str = ""

    def as_resolved(self, reason: ResolutionReason, rows_seen: int, now: float) -> Self:
        return replace(self, firing=False, sustained=False, rows_seen=rows_seen, time=now, ended_by=reason.value)


@dataclass(frozen=True)
class DriftStatistic:
    """One kind's divergence at the longest time scale."""

    kind: DriftKind
    divergence: float
    threshold: float
    firing: bool
    sustained: bool
