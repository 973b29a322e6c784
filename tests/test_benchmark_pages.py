"""`make bench` puts its results into the docs, and leaves the rest of them alone."""

import re
import shutil

import pytest

from benchmarks import pages
from benchmarks.report import Report, setup


@pytest.fixture
def root(tmp_path):
    shutil.copytree(pages.ROOT / "docs", tmp_path / "docs")
    shutil.copy(pages.ROOT / "README.md", tmp_path)
    return tmp_path


def page(root):
    return "".join((root / name).read_text(encoding="utf-8") for name in pages.PAGES)


def prose(text):
    return re.sub(r"<!-- .*?<!-- end -->", "", text, flags=re.S)


def report_with(title):
    (report := Report()).table(title, ["Route", "Time"], [["here to there", "1 µs"]])
    return report


def test_results_replace_the_old_ones(root):
    before, report = page(root), report_with("Serving MiniLM")
    report.headline("Serving MiniLM to 16 clients", "1 ms", "a peer, 7 ms", 7)
    report.table("GGUF files", ["", "KL"], [["a file", "0.5"]])
    report.plots["from_scratch"] = "<svg/>"
    pages.write("exchange", setup(), report, root)
    assert "| here to there | 1 µs |" in page(root) and "no server" not in page(root)
    assert "| a file | 0.5 |" in (root / "docs" / "accuracy.md").read_text("utf-8")
    assert prose(page(root)) == prose(before)
    assert "clients | 1 ms | a peer, 7 ms | 7.00x |\n" in (root / "README.md").read_text("utf-8")
    assert "7.00x a peer" in (root / "docs" / "plots" / "whole_jobs.svg").read_text("utf-8")
    assert (root / "docs" / "plots" / "from_scratch.svg").read_text() == "<svg/>"


def test_each_suite_is_listed_with_what_it_last_ran_on(root):
    for suite, hardware in (("exchange", "A"), ("tensorlist", "B"), ("qlora", "A")):
        pages.write(suite, setup() | {"Hardware": hardware}, Report(), root)
    assert "| exchange, qlora | A |" in page(root) and "| tensorlist | B |" in page(root)
    pages.write("tensorlist", setup() | {"Hardware": "A"}, Report(), root)
    assert "| exchange, qlora, tensorlist | A |" in page(root) and "| B |" not in page(root)


def test_a_table_without_a_block_goes_to_that_of_its_suite(root):
    pages.write("gpu_speed", setup(), report_with("Some sizes"), root)
    assert "<!-- gpu_speed -->\n\nSome sizes:\n\n| Route |" in page(root)


def test_nothing_is_written_if_a_result_has_no_place(root):
    before, report = page(root), report_with("Serving MiniLM")
    report.headline("Something new", "1 ms", "a peer, 2 ms", 2)
    with pytest.raises(LookupError, match="Something new"):
        pages.write("exchange", setup(), report, root)
    assert page(root) == before


def test_every_table_is_generated_but_that_of_other_cpus():
    assert len(re.findall(r"^\|---", prose(page(pages.ROOT)), re.M)) == 1
