from pathlib import Path

import pytest

from kshot_jax.data.label_tables import read_label_table
from kshot_jax.data.tables.records import TableOptions


class Project:
    """A directory of placeholder image files, each with distinct content, and the messages from reading its tables."""

    def __init__(self, root):
        self.root = root
        self.messages = []

    def create_files(self, *names):
        for name in names:
            self.write_file(name, name)

    def write_file(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def read_labels(self, content=None, name="labels.csv", classes=(), **options):
        if content is not None:
            self.write_file(name, content)
        labels = read_label_table(self.root / name, self.messages.append, classes, TableOptions(**options))
        return {Path(str(path)).resolve().relative_to(self.root).as_posix(): label for path, label in labels.items()}

    @property
    def log(self):
        return "\n".join(self.messages)


@pytest.fixture
def project(tmp_path):
    # Nested, so that a search of sibling directories cannot reach other tests' files.
    return Project(tmp_path.resolve() / "project")
