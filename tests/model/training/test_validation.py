from pathlib import Path

import pytest

from model.training.validation import Accuracy, format_summary


@pytest.mark.parametrize(
    ("accuracy", "is_validated", "expected_prefix"),
    [
        (Accuracy(81.54, 90), True, "Done. Validation mAP 81.5, recall 90.0%"),
        (Accuracy(9.4, 50), True, "The model pets is unusable. Validation mAP 9.4"),
        (Accuracy(40, 0.1), True, "The model pets is unusable. Validation mAP 40.0, recall 0.1%"),
        (Accuracy(95, 90), False, "Done. Not validated (set --val); on training images, mAP 95.0"),
        (Accuracy(9.4, 0.1), False, "The model pets is unusable. Not validated"),
        (None, False, "Done. Not validated (set --val). Serve"),
    ],
)
def test_format_summary_states_the_map_and_the_usability(accuracy, is_validated, expected_prefix):
    summary = format_summary(accuracy, Path("pets"), is_validated=is_validated)
    assert summary.startswith(expected_prefix)
    assert ("yolod serve" in summary) == summary.startswith("Done")
