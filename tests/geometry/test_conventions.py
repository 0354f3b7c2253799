import doctest
from pathlib import Path


def test_the_examples_of_the_conventions_page_run():
    result = doctest.testfile(str(Path(__file__).parents[2] / "docs" / "conventions.md"), False, encoding="utf-8")
    assert result.attempted > 0
    assert result.failed == 0
