import pytest

from model.class_names import match_class_name


@pytest.mark.parametrize(
    ("name", "known_names", "expected"),
    [
        ("Traffic_Light", ["traffic light"], "traffic light"),
        ("cafe\u0301\xa0table", ["caf\xe9 table"], "caf\xe9 table"),
        ("A", ["a", "A"], "A"),
        ("CAR", ["car", "Car"], "CAR"),
        ("-1", ["1", "_1"], "-1"),
    ],
)
def test_match_class_name_returns_only_unambiguous_match(name, known_names, expected):
    assert match_class_name(name, known_names) == expected
