import shutil

import pytest

from kshot_jax.cli.main import main

CLASSES = ["=1+1", "<b>tea", "crème"]


@pytest.fixture
def kshot(capsys, tmp_path, monkeypatch):
    """Run a command in `tmp_path`, check its exit status, and return its standard output and error."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        try:
            actual_status = main(list(map(str, arguments)))
        except SystemExit as exit_request:
            actual_status = exit_request.code
        output = "".join(capsys.readouterr())
        assert actual_status == status, output
        return output

    return run_command


@pytest.fixture(scope="session")
def template_directory(tmp_path_factory, write_photos):
    import kshot_jax as ks

    directory = tmp_path_factory.mktemp("template")
    write_photos(directory / "photos", CLASSES, 3)
    write_photos(directory / "new", CLASSES, 2, seed=1)
    ks.save_model(ks.fit_photos(directory / "photos", backbone="cifar100-cnn"), directory / "shop.kshot")
    return directory


@pytest.fixture
def model_path(kshot, tmp_path, template_directory):
    """A model of `photos/`, with 3 photos of each of CLASSES. `new/` has 2 more of each."""
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    return tmp_path / "shop.kshot"
