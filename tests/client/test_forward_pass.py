"""`capture` and `recording` on models whose last layer runs several times in one forward pass."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from torch import nn

from relgraph.client.capture import capture, recording

INPUTS = torch.randn(11, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(11) % 3
REPLICA_COUNT = 3


class Classifier(nn.Module):
    """`forward_function(model, inputs)` defines the forward pass."""

    def __init__(self, forward_function=lambda model, inputs: model.compute_logits(inputs)):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
        self.head = nn.Linear(6, 3)
        self.forward_function = forward_function

    def compute_logits(self, inputs):
        return self.head(self.body(inputs))

    def forward(self, inputs):
        return self.forward_function(self, inputs)


def create_softmax_classifier():
    """Its output is not its logits, so it does not reveal the order of the chunks."""
    return Classifier(lambda model, inputs: model.compute_logits(inputs).softmax(1))


def replicate_module(module):
    """Like `torch.nn.parallel.replicate`, make a shallow copy that shares the hooks of `module`."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replicate_module(child))
    for name, parameter in module.named_parameters(recurse=False):
        setattr(replica, name, parameter.clone())
    return replica


def apply_in_reverse_order(replicas, chunks):
    """Run each replica on its own thread, the last chunk first."""
    outputs = []
    for replica, chunk in reversed(list(zip(replicas, chunks, strict=True))):
        with ThreadPoolExecutor(1) as pool:
            outputs.insert(0, pool.submit(replica, chunk).result())
    return outputs


def apply_concurrently(replicas, chunks):
    barrier = Barrier(len(replicas))

    def run_replica(replica, chunk):
        barrier.wait()
        return replica(chunk)

    with ThreadPoolExecutor(len(replicas)) as pool:
        return list(pool.map(run_replica, replicas, chunks))


class CpuDataParallel(nn.DataParallel):
    """Runs the `forward` of `nn.DataParallel`, with CPU versions of the four steps that need GPUs."""

    def __init__(self, module, apply_replicas=apply_in_reverse_order):
        nn.Module.__init__(self)
        self.module = module
        self.device_ids = list(range(REPLICA_COUNT))
        self.src_device_obj = self.output_device = torch.device("cpu")
        self.apply_replicas = apply_replicas

    def scatter(self, inputs, kwargs, device_ids):
        chunks = inputs[0].chunk(len(device_ids))
        return chunks, [{}] * len(chunks)

    def replicate(self, module, device_ids):
        return [replicate_module(module) for _ in device_ids]

    def parallel_apply(self, replicas, inputs, kwargs):
        return self.apply_replicas(replicas, inputs)

    def gather(self, outputs, output_device):
        return torch.cat(outputs)


class CustomParallel(nn.Module):
    """Scatters and replicates without being an `nn.DataParallel`."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, inputs):
        chunks = inputs.chunk(REPLICA_COUNT)
        replicas = [replicate_module(self.module) for _ in chunks]
        return torch.cat(apply_in_reverse_order(replicas, chunks))


def assert_has_all_rows_in_order(captured):
    reference = Classifier()
    with torch.no_grad():
        np.testing.assert_allclose(captured.features, reference.body(INPUTS), atol=1e-6)
        np.testing.assert_allclose(captured.logits, reference(INPUTS), atol=1e-6)


@pytest.mark.parametrize("apply_replicas", [apply_in_reverse_order, apply_concurrently])
@pytest.mark.parametrize("layer", [None, "module.head"])
@pytest.mark.parametrize("batch_size", [11, 5])  # The last batch of 1 row uses a single replica.
def test_capture_under_data_parallel(apply_replicas, layer, batch_size):
    model = CpuDataParallel(create_softmax_classifier(), apply_replicas)
    batches = zip(INPUTS.split(batch_size), LABELS.split(batch_size), strict=True)
    captured = capture(model, batches, layer)
    assert_has_all_rows_in_order(captured)
    np.testing.assert_array_equal(captured.labels, LABELS)
    assert captured.layer is model.module.head
    assert "replicate" not in vars(model)


def test_recording_a_model_that_contains_a_data_parallel():
    model = nn.Sequential(nn.Identity(), CpuDataParallel(create_softmax_classifier()))
    with recording(model) as recorder:
        model(INPUTS)
    assert_has_all_rows_in_order(recorder.take())


def test_recording_the_module_inside_a_data_parallel_raises():
    model = CpuDataParallel(Classifier())
    with recording(model.module), pytest.raises(ValueError, match=r"pass the nn\.DataParallel module"):
        model(INPUTS)


def test_custom_replicas_are_ordered_by_the_returned_logits():
    assert_has_all_rows_in_order(capture(CustomParallel(Classifier()), [INPUTS]))


def test_custom_replicas_of_unknown_order_raise():
    with pytest.raises(ValueError, match=r"'module\.head' ran 3 times"):
        capture(CustomParallel(create_softmax_classifier()), [INPUTS])


def test_custom_replicas_with_equal_logits_and_different_features_raise():
    classifier = Classifier()
    nn.init.zeros_(classifier.head.weight)
    with pytest.raises(ValueError, match="ran 3 times"):
        capture(CustomParallel(classifier), [INPUTS])


@pytest.mark.parametrize(
    "forward_function",
    [
        lambda model, inputs: torch.cat([model.head(chunk) for chunk in model.body(inputs).split(4)]),
        lambda model, inputs: [model.compute_logits(-inputs), model.compute_logits(inputs)][1],
        lambda model, inputs: torch.stack(list(map(model.head, [model.body(inputs)] * 3))).mean(0).softmax(1),
    ],
    ids=["chunks", "only the last call is returned", "identical calls"],
)
def test_repeated_calls_of_the_last_layer(forward_function):
    assert_has_all_rows_in_order(capture(Classifier(forward_function), [(INPUTS, LABELS)]))


def test_chunks_that_alternate_with_other_layers_need_the_layer_name():
    model = Classifier(lambda model, inputs: torch.cat([model.compute_logits(chunk) for chunk in inputs.split(4)]))
    with pytest.raises(ValueError, match="pass layer='head'"):
        capture(model, [INPUTS])
    assert_has_all_rows_in_order(capture(model, [INPUTS], layer="head"))


@pytest.mark.parametrize(
    ("forward_function", "message"),
    [
        (lambda model, inputs: model.compute_logits(inputs) + model.compute_logits(-inputs), "ran 2 times"),
        (lambda model, inputs: (model.compute_logits(inputs), model.compute_logits(-inputs)), "ran 2 times"),
        (lambda model, inputs: model.compute_logits(inputs.repeat(2, 1)).view(2, -1, 3).mean(0), "received 22 rows"),
        (lambda model, inputs: model.compute_logits(inputs[:4]), "has 11 labels"),
    ],
    ids=["sum of two views", "two outputs", "two views in one call", "fewer rows than labels"],
)
def test_rows_that_do_not_correspond_to_the_samples_raise(forward_function, message):
    with pytest.raises(ValueError, match=message):
        capture(Classifier(forward_function), [(INPUTS, LABELS)], layer="head")


def test_calls_outside_a_forward_pass_are_ignored():
    model = create_softmax_classifier()
    with recording(model) as recorder:
        model.compute_logits(-INPUTS)
        model(INPUTS)
    assert_has_all_rows_in_order(recorder.take())
