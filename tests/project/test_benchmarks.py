import re
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import chart, page
from benchmarks.method import Trial, median_seconds


def test_a_wrong_result_stops_the_run():
    with pytest.raises(SystemExit, match="liar gave a wrong result"):
        median_seconds({"liar": Trial(lambda: 1, check=lambda one: one == 2)}, fresh_heap=False)


def test_writing_a_part_leaves_the_rest_of_the_page():
    before = "a\n<!-- x -->\nold\n<!-- /x -->\nb\n<!-- y -->\n<!-- /y -->\n"
    assert page.replaced(before, "x", "new") == before.replace("old\n", "\nnew\n\n")


def test_the_chart_shows_the_faster_way_to_load_safetensors():
    usual = SimpleNamespace(size=50, save=1, load=2)
    results = {name: usual for names in chart.ROWS.values() for name in names}
    results["safetensors, pread"] = SimpleNamespace(size=50, save=None, load=4)
    text = "|".join(map(str.strip, ElementTree.fromstring(chart.draw("<", results)).itertext()))
    assert "|safetensors|50.0|4.0|1.0|" in re.sub(r"\|+", "|", text)


def test_a_section_has_the_notes_of_its_suite_above_the_tables():
    def report():
        """What it measures.

        How.
        """

    assert page.section("x", report, ["a", "b"]) == "## x\n\nWhat it measures.\n\nHow.\n\na\n\nb"
