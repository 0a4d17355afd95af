"""Reads the examples of a Markdown page."""

import re


def extract_code_blocks(page, language, heading=None):
    """Return the code in `language` of the page, or only of its level-2 section `heading`."""
    text = page.read_text("utf-8")
    if heading is not None:
        (text,) = [each for each in text.split("\n## ") if each.startswith(f"{heading}\n")]
    return "\n".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```", text))
