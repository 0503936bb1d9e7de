"""A label or an `argmax` is an index along one axis. Along another, it may mean that place or the same element."""

from propc.speclang.ambiguity import two_readings
from propc.speclang.errors import PropcError, Span
from propc.speclang.tensors import Quantity


def check_label(index: Quantity, vector: Quantity, span: Span) -> None:
    """In `y[1:][left]` and `argmax(y[1:]) == left`, the label counts from `y[0]` and the vector from `y[1]`."""
    origin = vector.origin
    if origin is None:
        return
    for labels in index.label_axes:
        if origin.labels not in ((), labels) and vector.holds == "variables":
            raise two_readings(
                f"this is one of the labels [{', '.join(labels)}], but the tensor has [{', '.join(origin.labels)}]",
                span,
                "for a labelled element, write one of the tensor's own labels",
                "for a place in the tensor, write its number, counting from 0",
            )
        # A tensor without labels may be reordered to fit them, or hold several groups of them.
        is_same_axis = origin.labels == labels or vector.array.size < origin.size == len(labels)
        if is_same_axis and not origin.is_prefix:
            raise _moved(len(labels), span)


def check_winner(index: Quantity, scores: Quantity, span: Span) -> None:
    """For `argmax(scores) == index`. Fewer scores than labels must be known to be the first ones."""
    check_label(index, scores, span)
    is_prefix = scores.origin is not None and scores.origin.is_prefix
    for labels in index.label_axes:
        if len(labels) > scores.array.size and not is_prefix:
            raise _moved(len(labels), span)


def check_choices(first: Quantity, second: Quantity, span: Span) -> None:
    """In `argmax(y[1:]) == argmax(y)`, one score has two indices.

    Two heads of one tensor share no score, and a mere reordering, as for a symmetry, is plainly about places.
    """
    size = max(scores.origin.size if scores.origin else 0 for scores in (first, second))
    places = []
    for scores in (first, second):
        if (scores.origin.size if scores.origin else scores.array.size) != size:
            return
        elements = scores.origin.places if scores.origin else range(size)
        places.append({element: place for place, element in enumerate(elements)})
    left, right = places
    if left.keys() != right.keys() and any(left[element] != right[element] for element in left.keys() & right.keys()):
        raise two_readings(
            "these two choices count from different scores, so equal indices are not the same score",
            span,
            "for the same score, choose among the same scores on both sides, or compare the scores themselves",
            "for the same place, write `exists k in range(n): argmax(...) == k and argmax(...) == k`",
        )


def _moved(count: int, span: Span) -> PropcError:
    return two_readings(
        f"this label is an index among {count} elements, but here some are left out or moved",
        span,
        "for the labelled element, index the whole tensor, as in `y[label] >= y[1:]`",
        "for a place among these elements, write its number, counting from 0",
    )
