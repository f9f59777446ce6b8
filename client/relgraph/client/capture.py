"""Extraction of features and logits from any torch classifier, with forward hooks on its last linear layer.

torch is imported lazily, since the rest of the client does not depend on it.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy import torch
lazy from torch import Tensor, nn

from relgraph.client.forward_pass import ForwardPass, Linear
from relgraph.common.inputs.probabilities import compute_softmax

LABEL_KEYS = ("labels", "label")
"""The keys under which a dict batch may hold its labels."""


@dataclass(frozen=True)
class Captured:
    """The input and output of a linear layer, for n rows."""

    features: np.ndarray
    """(n, d) float32: the layer's input."""
    logits: np.ndarray
    """(n, C) float32: the layer's output."""
    layer: Linear
    labels: np.ndarray | None = None

    @property
    def probs(self) -> np.ndarray:
        """(n, C) float32, or (n, 2) for a binary model's single logit."""
        return compute_softmax(self.logits)

    def save(self, path: str | os.PathLike[str], **arrays: Any) -> None:
        """Write a .npz file for `relgraph audit`. `arrays` may add labels, classes, ids, sources and previews."""
        arrays = {"features": self.features, "logits": self.logits, "labels": self.labels, **arrays}
        arrays = {name: _to_pickle_free_array(values) for name, values in arrays.items() if values is not None}
        np.savez(path, **arrays)

    def save_head(self, path: str | os.PathLike[str]) -> None:
        """Write the layer's parameters to a .npz file, with which a store can compute probabilities itself."""
        arrays: dict[str, Any] = {"weight": _copy_to_numpy(self.layer.weight)}
        if self.layer.bias is not None:
            arrays["bias"] = _copy_to_numpy(self.layer.bias)
        np.savez(path, **arrays)


class Recorder:
    """Accumulates the rows of each forward pass of a model. `recording` creates it."""

    def __init__(self, model: nn.Module, layer_names: Mapping[nn.Linear, str]) -> None:
        self._model = model
        self._layer_names = layer_names
        self._batches: list[Captured] = []
        self._forward_pass: ForwardPass | None = None

    def take(self) -> Captured:
        """Return the rows recorded since the previous `take`, and clear them."""
        batches = self._batches
        self._batches = []
        if not batches:
            raise ValueError("nothing was recorded; call the model as model(...) inside the `with` block")
        return _concatenate_batches(batches)

    def _on_model_start(self, module: nn.Module, _: object) -> None:
        if module is not self._model:  # A replica shares the hooks of its original.
            raise ValueError(
                "the model is running as one of several replicas, so the order of its rows is unknown; "
                "pass the nn.DataParallel module that wraps it as `model`"
            )
        self._forward_pass = ForwardPass(self._layer_names)

    def _on_replicate(self, replicate: Callable[..., list[nn.Module]], *args: Any, **kwargs: Any) -> list[nn.Module]:
        replicas = replicate(*args, **kwargs)
        if self._forward_pass:
            self._forward_pass.add_replicas(replicas)
        return replicas

    def _on_layer_forward(
        self, layer: nn.Linear, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
    ) -> None:
        """`module` is `layer` itself, or a replica of it."""
        if self._forward_pass:
            layer_input = args[0] if args else kwargs["input"]
            self._forward_pass.add_call(layer, module, layer_input, output)

    def _on_model_return(self, _module: nn.Module, _args: object, output: object) -> None:
        forward_pass = self._forward_pass
        self._forward_pass = None
        if forward_pass is None:
            raise ValueError("calls of the model overlapped; call it from one thread at a time, and not recursively")
        calls = forward_pass.select_calls(output)
        features = np.concatenate([_copy_rows(call.features) for call in calls])
        logits = np.concatenate([_copy_rows(call.logits) for call in calls])
        self._batches.append(Captured(features, logits, calls[0].layer))


@contextmanager
def recording(model: nn.Module, layer: str | None = None) -> Iterator[Recorder]:
    """Record the forward passes of `model` without changing its outputs. Call it from one thread at a time.

    `layer` is a name from `model.named_modules()`. The default is the last `nn.Linear` that runs. `model` may be or
    contain an `nn.DataParallel`. A forward pass raises `ValueError` if its rows cannot be recorded completely and in
    order.
    """
    linear_layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    if not linear_layers:
        raise ValueError("the model has no nn.Linear layer")
    if layer is not None and layer not in linear_layers:
        raise ValueError(f"the model has no nn.Linear named {layer!r}; its last ones are {list(linear_layers)[-3:]}")
    hooked_layers = list(linear_layers.values()) if layer is None else [linear_layers[layer]]
    recorder = Recorder(model, {module: name for name, module in linear_layers.items()})
    with ExitStack() as hooks:
        for linear_layer in hooked_layers:
            hook = partial(recorder._on_layer_forward, linear_layer)
            hooks.enter_context(linear_layer.register_forward_hook(hook, with_kwargs=True))
        for module in model.modules():
            if isinstance(module, nn.DataParallel):
                hooks.enter_context(_observe_replication(module, recorder))
        hooks.enter_context(model.register_forward_pre_hook(recorder._on_model_start))
        hooks.enter_context(model.register_forward_hook(recorder._on_model_return))
        yield recorder


@contextmanager
def _observe_replication(wrapper: nn.DataParallel[Any], recorder: Recorder) -> Iterator[None]:
    """Wrap `wrapper.replicate`, which has no hook. The order of its replicas is that of the batch's chunks."""
    attributes = vars(wrapper)
    previous_override = attributes.get("replicate")
    attributes["replicate"] = partial(recorder._on_replicate, wrapper.replicate)
    try:
        yield
    finally:
        del attributes["replicate"]
        if previous_override:
            attributes["replicate"] = previous_override


def capture(model: nn.Module, batches: Iterable[Any], layer: str | None = None) -> Captured:
    """Run `model` in evaluation mode over a DataLoader or any iterable of batches, and record `layer`.

    A batch is a tensor, a tuple (inputs, labels, ...), or a dict of the model's keyword arguments and the labels.
    """
    captured_batches = []
    label_batches = []
    with ExitStack() as stack:
        recorder = stack.enter_context(recording(model, layer))
        stack.enter_context(torch.no_grad())
        for module in model.modules():  # Each module's own mode is restored on exit.
            stack.callback(partial(setattr, module, "training", module.training))
        model.eval()
        device = next(model.parameters()).device
        for batch in batches:
            inputs, labels = _split_batch(batch)
            tensors = {name: value.to(device) for name, value in inputs.items() if isinstance(value, torch.Tensor)}
            if len(tensors) == 1:  # Its key need not be the name of the model's parameter.
                model(*tensors.values())
            else:
                model(**tensors)
            captured_batches.append(recorder.take())
            if labels is not None:
                label_batches.append(_to_pickle_free_array(labels))
                _check_label_count(label_batches[-1], captured_batches[-1])
    if not captured_batches:
        raise ValueError("nothing was recorded, because `batches` is empty")
    labels = np.concatenate(label_batches) if label_batches else None
    return replace(_concatenate_batches(captured_batches), labels=labels)


def _check_label_count(labels: np.ndarray, batch: Captured) -> None:
    label_count = len(np.atleast_1d(labels))
    if label_count != len(batch.features):
        raise ValueError(
            f"a batch has {label_count} labels, but {batch.layer} received {len(batch.features)} rows; "
            "`layer` must name a layer that receives one vector for each sample"
        )


def _concatenate_batches(batches: list[Captured]) -> Captured:
    features = np.concatenate([batch.features for batch in batches])
    logits = np.concatenate([batch.logits for batch in batches])
    return Captured(features, logits, batches[-1].layer)


def _split_batch(batch: Any) -> tuple[Mapping[str, Any], Any]:
    """Return the model's inputs by name, and the labels or None."""
    if isinstance(batch, Mapping):
        inputs = {name: value for name, value in batch.items() if name not in LABEL_KEYS}
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
        return inputs, labels
    if isinstance(batch, tuple | list):
        nested_inputs, _ = _split_batch(batch[0])
        return nested_inputs, batch[1] if len(batch) > 1 else None
    return {"input": batch}, None


def _copy_to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a float32 copy, which later in-place changes to `tensor` do not affect."""
    return tensor.detach().cpu().float().numpy().copy()


def _copy_rows(tensor: Tensor) -> np.ndarray:
    """Return a (n, d) float32 copy of a tensor that has one vector for each sample."""
    return _copy_to_numpy(tensor.reshape(-1, tensor.shape[-1]))


def _to_pickle_free_array(values: Any) -> np.ndarray:
    """Return an array that numpy saves without pickle: objects such as paths become strings, and None becomes ""."""
    array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    if array.dtype != object:
        return array
    return np.array(["" if value is None else str(value) for value in array])
