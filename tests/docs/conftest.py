import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def read_blocks():
    """Return the code blocks of a page that are marked with `language`."""

    def read(page, language):
        blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.S | re.M)
        return [code for marker, code in blocks if marker == language]

    return read
