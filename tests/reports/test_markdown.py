"""--markdown, read as a forge would read it."""

import pytest
from markdown_it import MarkdownIt

from jaxcomm.core.causes import finding
from jaxcomm.core.report import Report
from jaxcomm.reports.render.markdown import render


@pytest.mark.parametrize(
    "text", ["<img src=x>", "[a](http://b.example)", "a | `b` **c** _d_", "# e", "1. f", "&amp; @g"]
)
def test_what_a_user_wrote_stays_text(text):
    found = finding("wrong-result", text, evidence=(text,))
    tokens = MarkdownIt("commonmark").parse(render(Report(summary=text, findings=(found,))))
    lines = [token.children for token in tokens if token.type == "inline"]
    read = ["".join(x.content for x in line if x.type == "text") for line in lines]
    assert sum(line.endswith(text) for line in read) == 3
    assert {x.content for line in lines for x in line if x.type == "html_inline"} <= {"<!-- -->"}
