from hypothesis import given
from hypothesis import strategies as st

from jointnet.sweep.grid import expand_grid, format_directory_name, parse_grid


def test_expand_grid_one_at_a_time_varies_each_key_from_baseline():
    grid = parse_grid(["a=1,2,3", "b=[x, y],{z: 1e-3}"])
    assert [tuple(setting.values()) for setting in expand_grid(grid, 1, one_at_a_time=True)] == [
        ("1", "[x, y]"),
        ("2", "[x, y]"),
        ("3", "[x, y]"),
        ("1", "{z: 1e-3}"),
    ]


@given(st.sets(st.text(max_size=200) | st.sampled_from(["a", "A", "a/b", "a_b"]), min_size=2, max_size=6))
def test_format_directory_name_is_unique_and_portable(values):
    names = {format_directory_name({"key": value}).casefold() for value in values}
    assert len(names) == len(values)
    assert all(name.isascii() and "/" not in name and len(name) < 140 for name in names)
