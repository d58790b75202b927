from pathlib import Path

from tests.surface import surface


def test_the_public_surface_is_as_released():
    """A line may be added, or gain a name or an optional parameter. Any other change breaks a promise."""
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()
