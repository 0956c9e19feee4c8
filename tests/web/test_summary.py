import pytest


def compute_true_accuracy(app):
    posterior = app.snapshot.posterior
    true_classes = [app.get_true_class(key) for key in app.snapshot.collection.hashes]
    return (posterior.classes[posterior.predicted_indices] == true_classes).mean()


@pytest.mark.parametrize("uses_names", [False, True])
def test_summarize_snapshot_counts_unnamed_classes_as_errors(workspace, uses_names):
    workspace.write_photos(yellow=12, white=12, black=12)
    if uses_names:
        workspace.enable_names()
        app = workspace.start()
        for name in ("red", "green"):
            app.submit_edit("add-class", name=name)
    else:
        app = workspace.start()
        app.label_first(red=1, green=1)
    assert app.get_summary()["accuracy"]["lower"] <= compute_true_accuracy(app)


def test_summarize_snapshot_partitions_the_collection(app):
    app.label_first(red=2, green=2)
    summary = app.get_summary()
    assert summary["labelled_count"] + summary["predicted_count"] + summary["unknown_count"] == 36
    assert sum(row["predicted_count"] for row in summary["classes"]) == summary["predicted_count"]


def test_recommend_next_step_goes_from_labels_to_sorting(workspace):
    workspace.write_photos(red=28, green=28, blue=28)
    app = workspace.start()
    steps = [app.get_summary()["next_step"]]
    app.label_first(red=6, green=6)
    app.wait_until_analyzed()
    steps.append(app.get_summary()["next_step"])
    app.label_first(red=25, green=25, blue=25)
    steps.append(app.get_summary()["next_step"])
    app.label_correctly(app.start_audit(30))
    steps.append(app.get_summary()["next_step"])
    assert steps == ["label", "unknown", "audit", "sort"]
