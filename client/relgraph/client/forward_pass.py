"""Selection of the calls of a linear layer that hold a batch's rows, completely and in order.

A layer usually runs once in a forward pass. Under `nn.DataParallel` it runs once for each replica, on several threads
and in any order. A model may also call it repeatedly: on chunks of the batch, on augmented views, or in a loop.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

lazy import torch
lazy from torch import nn

# A dataclass evaluates its annotations, which would import torch, but it does not evaluate a type alias.
type Linear = nn.Linear
type Tensor = torch.Tensor


@dataclass(frozen=True)
class ReplicaPosition:
    """Replica `index` processes chunk `index` of the `count` chunks of a batch."""

    index: int
    count: int


@dataclass(frozen=True, eq=False)
class LayerCall:
    layer: Linear
    """The model's own layer, even if a replica of it was called."""
    replica: ReplicaPosition | None
    features: Tensor
    logits: Tensor


class ForwardPass:
    """The calls of linear layers during one call of a model. Any thread may add a call."""

    def __init__(self, layer_names: Mapping[Linear, str]) -> None:
        self._layer_names = layer_names
        self._lock = threading.Lock()
        self._position_by_module: dict[nn.Module, ReplicaPosition] = {}
        self._call_counts: Counter[Linear] = Counter()
        self._last_layer: Linear | None = None
        # Only the calls of each replica's or thread's latest layer are kept. Keeping all would retain every activation.
        self._latest_calls: dict[ReplicaPosition | threading.Thread, list[LayerCall]] = {}

    def add_replicas(self, replicas: Sequence[nn.Module]) -> None:
        for index, replica in enumerate(replicas):
            position = ReplicaPosition(index, len(replicas))
            self._position_by_module.update(dict.fromkeys(replica.modules(), position))

    def add_call(self, layer: Linear, module: nn.Module, features: Tensor, logits: Tensor) -> None:
        """`module` is `layer` or its replica. The last layer is not known yet, so the tensors are not copied."""
        replica = self._position_by_module.get(module)
        with self._lock:
            calls = self._latest_calls.setdefault(replica or threading.current_thread(), [])
            if calls and calls[0].layer is not layer:
                calls.clear()
            calls.append(LayerCall(layer, replica, features, logits))
            self._call_counts[layer] += 1
            self._last_layer = layer

    def select_calls(self, model_output: object) -> list[LayerCall]:
        """Return the calls of the last layer whose concatenated rows are the batch's, or raise `ValueError`."""
        layer = self._last_layer
        if layer is None:
            raise ValueError("the model returned without running its linear layer")
        calls = [call for calls in self._latest_calls.values() for call in calls if call.layer is layer]
        for call in calls:
            if not _has_one_vector_per_sample(call.features):
                raise ValueError(
                    f"{layer} received input of shape {tuple(call.features.shape)}, not one vector for each sample; "
                    "pass the name of the classification layer as `layer`"
                )
        outputs = list(_iter_tensors(model_output))
        ordered_calls = self._order_calls(layer, calls, outputs)
        self._check_row_count(layer, ordered_calls, outputs)
        return ordered_calls

    def _order_calls(self, layer: Linear, calls: list[LayerCall], outputs: list[Tensor]) -> list[LayerCall]:
        name = self._layer_names[layer]
        call_count = self._call_counts[layer]
        has_all_calls = len(calls) == call_count
        if has_all_calls and (ordered_calls := _order_by_replica(calls)):
            return ordered_calls
        if ordered_calls := _order_by_output(calls, outputs):
            return ordered_calls
        if not has_all_calls:
            raise ValueError(
                f"layer {name!r} ran {call_count} times in one forward pass, alternating with other layers; "
                f"pass layer={name!r} to record all its calls"
            )
        # Multi-sample dropout repeats the same call in evaluation mode.
        if all(call.replica is None and _has_equal_rows(call.features, calls[0].features) for call in calls):
            return calls[:1]
        raise ValueError(
            f"layer {name!r} ran {call_count} times in one forward pass, and the model's output does not identify the "
            "calls that hold the batch's rows; record a model that runs it once, or that returns its logits unchanged"
        )

    def _check_row_count(self, layer: Linear, calls: list[LayerCall], outputs: list[Tensor]) -> None:
        """Raise if the model returned scores for a different number of rows than the layer received."""
        row_count = sum(len(_as_rows(call.logits)) for call in calls)
        if any(output.shape[:1] == (row_count,) for output in outputs):
            return
        for output in outputs:
            if _has_logit_shape(output, layer) and len(_as_rows(output, layer.out_features)) != row_count:
                raise ValueError(
                    f"the model returned a tensor of shape {tuple(output.shape)}, but layer "
                    f"{self._layer_names[layer]!r} received {row_count} rows; it must receive one for each sample"
                )


def _order_by_replica(calls: list[LayerCall]) -> list[LayerCall] | None:
    """Return the calls in the order of their chunks, if each replica, or the unreplicated model, made exactly one."""
    first_replica = calls[0].replica
    if first_replica is None:
        return calls if len(calls) == 1 else None
    positions = [ReplicaPosition(index, first_replica.count) for index in range(first_replica.count)]
    call_by_position = {call.replica: call for call in calls}
    if len(calls) != len(positions) or call_by_position.keys() != set(positions):
        return None
    return [call_by_position[position] for position in positions]


def _order_by_output(calls: list[LayerCall], outputs: list[Tensor]) -> list[LayerCall] | None:
    """Return the calls whose concatenated logits the model returned, if there is exactly one such sequence."""
    layer = calls[0].layer
    sequences = set()
    for output in outputs:
        if _has_logit_shape(output, layer):
            sequence = _match_logits(calls, _as_rows(output, layer.out_features))
            if sequence:
                sequences.add(tuple(sequence))
    return list(sequences.pop()) if len(sequences) == 1 else None


def _match_logits(calls: list[LayerCall], logits: Tensor) -> list[LayerCall] | None:
    """Split (n, C) `logits` into the logits of distinct calls. Return None if that is impossible or ambiguous."""
    unused_calls = [call for call in calls if call.logits.numel()]
    sequence = []
    remaining_logits = logits
    while len(remaining_logits):
        matches = [
            call
            for call in unused_calls
            if _has_equal_rows(call.logits, remaining_logits[: len(_as_rows(call.logits))])
        ]
        if not matches or not all(_has_equal_rows(call.features, matches[0].features) for call in matches):
            return None
        sequence.append(matches[0])
        unused_calls.remove(matches[0])
        remaining_logits = remaining_logits[len(_as_rows(matches[0].logits)) :]
    return sequence


def _iter_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested tuples, lists and mappings, such as the output of a Hugging Face model."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_tensors(item)


def _has_one_vector_per_sample(tensor: Tensor) -> bool:
    return tensor.shape[1:-1].numel() == 1


def _has_logit_shape(tensor: Tensor, layer: Linear) -> bool:
    """Whether `tensor` has shape (n, C), or (n,) for a binary model's single logit."""
    if tensor.ndim < 2:
        return tensor.ndim == 1 and layer.out_features == 1
    return tensor.shape[-1] == layer.out_features and _has_one_vector_per_sample(tensor)


def _as_rows(tensor: Tensor, column_count: int | None = None) -> Tensor:
    return tensor.detach().reshape(-1, column_count or tensor.shape[-1])


def _has_equal_rows(left: Tensor, right: Tensor) -> bool:
    """Compare exactly, across devices and dtypes. NaN equals NaN."""
    left_rows = _as_rows(left).cpu().float()
    right_rows = _as_rows(right).cpu().float()
    return left_rows.shape == right_rows.shape and torch.allclose(left_rows, right_rows, rtol=0, atol=0, equal_nan=True)
