"""An advised command, pasted from a report, has the words that it was built from."""

import os
import subprocess

from harness import needs
from hypothesis import given
from hypothesis import strategies as st

from hangscope.report.styled import labelled
from hangscope.shell import advised

WORDS = st.text(st.sampled_from(list(" `'\"\\$(*;\n\t\x1b\u202eéa!#~-\udcff")), max_size=8)


@needs("bash")
@given(st.lists(WORDS, min_size=1, max_size=4))
def test_a_command_survives_the_report_and_the_shell(words):
    rows = labelled("help", "", f"run {advised('printf', '%s|', *words)} now", 40)
    (command,) = (row.plain.split("`")[1] for row in rows if "`" in row.plain)
    printed = subprocess.check_output(["bash", "-c", command])
    assert os.fsdecode(printed).split("|")[:-1] == words
