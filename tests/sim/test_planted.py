import pytest

from sim.planted import BUGS, ROOT, SET_BUGS


@pytest.mark.parametrize("bug", BUGS + SET_BUGS, ids=lambda bug: bug.name)
def test_a_planted_bug_has_one_place_in_the_source(bug):
    assert (ROOT / bug.file).read_text().count(bug.right) == 1
