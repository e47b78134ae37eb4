import re

from tests.support.services import ROOT


def code_in(page, heading, language):
    """The code blocks under a heading of a docs page."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def blocks_of(page):
    """The language and the text of each code block of a docs page, in order."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
