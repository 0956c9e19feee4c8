"""`kshot info`, start-up imports and terminal output."""

import sys
from pathlib import Path

import pytest

import kshot_jax as ks
from kshot_jax.progress import create_progress_bar

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_build_parser_imports_no_numerical_library(python):
    code = "import sys, kshot_jax.cli.main as m; m.build_parser(); print({'jax', 'numpy'} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "set()"


def test_info_imports_no_jax_scipy_or_sklearn(python, tmp_path):
    ks.save_model(ks.load_model(FIXTURES / "version-2.kshot"), tmp_path / "model")
    code = (
        "import sys; from kshot_jax.cli.main import main\n"
        "for path in sys.argv[1:]: main(['info', path])\n"
        "print({'jax', 'scipy', 'sklearn'} & set(sys.modules))"
    )
    paths = [tmp_path / "model", FIXTURES / "version-2.prior", FIXTURES / "version-2-estimator.kshot"]
    output = python("-c", code, *paths).stdout
    assert "Trust in the classes' names" in output
    assert output.splitlines()[-1] == "set()"


def test_info_reports_other_hyperparameters(kshot, model_path):
    assert "hyperparameters that differ" in kshot("info", FIXTURES / "version-2.kshot")
    assert "hyperparameters" not in kshot("info", model_path)


def test_info_lists_photos(kshot, model_path):
    example = ks.load_model(model_path).examples[-1]
    last_line = kshot("info", model_path, "--photos").splitlines()[-1]
    assert last_line.split() == [example.label, example.name, example.sha256[:12]]


@pytest.mark.parametrize(("path", "message"), [("missing", "There is no file"), ("photos", "is a directory")])
def test_commands_name_invalid_model_path(kshot, model_path, path, message):
    assert message in kshot("info", path, status=2)
    assert message in kshot("predict", path, "new", status=2)


def test_estimator_is_described_and_not_used_as_photo_model(kshot, model_path, blobs):
    estimator = ks.KShotClassifier().fit(*blobs(3, 2))
    ks.save_model(estimator, "estimator.kshot")
    assert "12 features, for use from Python: 3 classes, 6 examples" in kshot("info", "estimator.kshot")
    assert "is a KShotClassifier" in kshot("predict", "estimator.kshot", "new", status=2)
    for function in (ks.predict_photos, ks.evaluate_photos, ks.update_model):
        with pytest.raises(ks.InputError, match="got a KShotClassifier"):
            function(estimator, "new")
    with pytest.raises(ks.InputError, match="got a KShotClassifier"):
        ks.check_model(estimator)


def test_exit_on_error_survives_narrow_encoding_and_closed_stream(python):
    code = "import sys\nfrom kshot_jax.errors import exit_on_error\n{}\nwith exit_on_error(): print('\\u015a')"
    narrow = python("-c", code.format(""), PYTHONIOENCODING="cp1252")
    assert (narrow.returncode, narrow.stdout, narrow.stderr) == (0, "\\u015a\n", "")
    closed = python("-c", code.format("sys.stdout = None"))  # As Python starts after `>&-`.
    assert (closed.returncode, closed.stderr) == (0, "")


def test_create_progress_bar_is_enabled_only_on_terminal(capsys, monkeypatch):
    assert create_progress_bar("Embedding", 9, "image").disable
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert not create_progress_bar("Embedding", 9, "image").disable
