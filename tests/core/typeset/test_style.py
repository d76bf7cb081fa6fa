import pytest

from pxcache_core.typeset.style import PageStyle


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"font": "6x12"}, "font must be 5x8 or 14px"),
        ({"width": 0}, "width must be"),
        ({"height": 9000}, "height must be"),
        ({"patch": "28"}, "patch must be"),
        ({"columns": True}, "columns must be"),
        ({"reflow": "no"}, "reflow must be"),
        ({"wrap": -1}, "wrap must be"),
        ({"wrap": 2}, "wrap must be"),
        ({"columns": 100}, "no room for 100 column"),
        ({"height": 27}, "no room"),
    ],
)
def test_impossible_values_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        PageStyle(**fields)
