import numpy as np
import pytest

from relgraph.core.classes import Classes


@pytest.mark.parametrize(
    ("classes", "labels", "expected_indices"),
    [
        (Classes(3), [2, -1, 3, -2], [2, -1, 3, 3]),
        (Classes(3), ["2", "", "-1", "cat"], [2, -1, -1, 3]),
        (Classes(2, ["dog", "cat"]), ["cat", "Cat", ""], [1, 2, -1]),
        (Classes(2, ["dog", "cat"], [1, 2]), [2, 0, -1], [1, 2, -1]),
        (Classes(2, numbers=[-1, 1]), [-1, 1, 0], [0, 1, 2]),
        (Classes(2, numbers=[-1, 1]), ["-1", "1", ""], [0, 1, -1]),
        (Classes(2, ["1", "0"]), ["1", "0"], [0, 1]),
        (Classes(2, ["1", "0"]), [1, 0], [1, 0]),
    ],
)
def test_labels_are_encoded_as_class_indices(classes, labels, expected_indices):
    np.testing.assert_array_equal(
        classes.encode_labels(np.array(labels)), np.array(expected_indices, np.int64), strict=True
    )


def test_classes_are_shown_with_the_users_labels():
    assert Classes(2).labels.tolist() == [0, 1]
    assert Classes(2, numbers=[5, 9]).labels.tolist() == [5, 9]
    assert Classes(2, ["dog", "cat"], [5, 9]).labels.tolist() == ["dog", "cat"]
