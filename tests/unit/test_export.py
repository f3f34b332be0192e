from html.parser import HTMLParser

import pytest
import viewed
from harness import hangscope
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from hangscope.model import bundle
from hangscope.model.diagnosis import Diagnosis, Difference, Finding, Link, Location
from hangscope.model.ranks import RankSet
from hangscope.report.html_report import to_html
from hangscope.report.markdown_report import to_markdown
from hangscope.verdict import diagnose
from hangscope.verdict.overview import Inspection


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags += [tag] * (tag != "code")
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def saying(text):
    place = Location(text, 1, text, text)
    finding = Finding(
        code="lock-held",
        confidence="likely",
        summary=text,
        chain=[Link(0, text, text, place)],
        location=place,
        observation=text,
        differences=[Difference(text, [(RankSet.of(1), text)], place)],
        evidence=[text],
        help=[text],
    )
    return Diagnosis(status="hang", summary=text, findings=[finding], gaps=[text])


_PIECES = [*"`*_[]()<>#!|~\\&\"'\n -+:.;1a", "```", "<img src=x>", "&lt;", "](http://a.b)", "1. "]
job_text = st.lists(st.sampled_from(_PIECES), max_size=12).map(lambda parts: "".join(parts) + "z")


@given(job_text)
@example("1) z")
@example(") `a`b` *z*")
def test_text_from_the_job_adds_no_markup_to_markdown(text):
    def page(text):
        parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
        return Page(parser.render(to_markdown(saying(text))))

    def signs(text):
        return text.replace("`", "").replace(" ", "")

    assert page(text).tags == page("z").tags
    assert signs(text.replace("\n", "\\n")) in signs(page(text).text.rpartition("Not seen")[2])


def test_github_links_nothing_in_the_markdown():
    markdown = to_markdown(saying("all_reduce #57 (by @ann) at www.example.com, after 1.5 s"))
    assert "- `all_reduce` `#57` (by `@ann`) at `www.example.com`, after 1.5 s\n" in markdown


@given(job_text)
def test_text_from_the_job_adds_no_markup_to_html(text):
    page, usual = Page(to_html(saying(text))), Page(to_html(saying("z")))
    assert (page.tags, page.attributes) == (usual.tags, usual.attributes)


def test_the_html_page_is_whole_and_loads_nothing():
    inspection = Inspection(viewed.hostile())
    page = Page(to_html(inspection.diagnosis, inspection.overview))
    assert not {"script", "link", "img", "a"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    for words in ("Who waits for whom", "Ranks", "Stacks", "they first differ", "<script>"):
        assert words in page.text


def test_markdown_of_a_real_capture(snapshot):
    assert to_markdown(diagnose(viewed.mismatch())).rpartition("Diagnosed by")[0] == snapshot


@pytest.mark.parametrize(
    ("form", "start"),
    [("text", "hang["), ("json", "{"), ("markdown", "- **When"), ("html", "<!doctype html>")],
)
def test_analyze_prints_each_format_with_the_same_exit_code(form, start):
    result = hangscope(
        "analyze", viewed.BUNDLE, "--format", form, env={"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, result.stdout.startswith(start)) == (1, True), result.stderr


def test_two_formats_at_once_are_an_error():
    result = hangscope("analyze", viewed.BUNDLE, "--json", "--format", "html")
    assert (result.returncode, "ask for different things" in result.stderr) == (2, True)


def test_view_without_a_terminal_prints_the_report_and_loads_no_textual():
    result = hangscope("view", viewed.BUNDLE, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (result.returncode, result.stdout) == (1, hangscope("analyze", viewed.BUNDLE).stdout)
    assert ("hangscope.cli.view" in result.stderr, " textual" in result.stderr) == (True, False)


def test_view_without_a_path_lists_captures_or_says_how_to_make_one(tmp_path):
    def view():
        return hangscope("view", cwd=tmp_path, env={"TMPDIR": str(tmp_path)})

    nothing = view()
    assert (nothing.returncode, "hangscope demo --tui" in nothing.stderr) == (2, True)
    saved = bundle.save(viewed.lock_chain(), tmp_path / "out")
    assert view().stdout == f"{saved.relative_to(tmp_path)}\n"


def test_the_pages_own_markup_is_not_escaped():
    assert "&amp;" not in to_html(diagnose(viewed.mismatch()))
