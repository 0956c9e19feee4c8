"""Compares `kshot` with baselines on the same features of real domains.

    python benchmarks/domains.py fetch DOMAINS                 the ten domains, or those of DOMAINS/*/SOURCE.json
    python benchmarks/domains.py embed DOMAINS features.npz
    python benchmarks/domains.py table features.npz            or DOMAINS, which is then embedded
    python benchmarks/domains.py prompts features.npz          selects the prompt templates for class names
    python benchmarks/domains.py balance features.npz          compares norms of the DINOv2 block

DOMAINS contains NAME/{train,test}/CLASS/. The first 8 training and 10 test photos of each class are used.
"""

import argparse
import functools
import itertools
import warnings
from pathlib import Path

import numpy as np
from plots import plot_accuracy_by_domain
from results import save_table
from ten_domains import features, scoring, sources
from ten_domains.baselines import BASELINES

from kshot_jax.array_ops import l2_normalize
from kshot_jax.backbones.registry import DEFAULT_BACKBONE, load_backbone
from kshot_jax.backbones.text import clean_names
from kshot_jax.errors import exit_on_error
from kshot_jax.evaluation.metrics import compute_half_width
from kshot_jax.io.archive import save_arrays
from kshot_jax.report.tables import Number, Table
from kshot_jax.runtime import configure_process

PROMPT_TEMPLATES = (
    "this is a photo of {}.",
    "{}",
    "a photo of a {}.",
    "a photo of {}.",
    "a close-up photo of a {}.",
    "a low resolution photo of a {}.",
    "an image of {}",
    "a photo of the {}.",
)
# A row's title, its format, and its value as a function of `get`, which returns a metric for each domain.
TABLE_ROWS = (
    ("Accuracy", ".1%", lambda get: get("accuracy").mean()),
    ("Log loss", ".3f", lambda get: get("log loss").mean()),
    ("Mean calibration gap", ".1%", lambda get: abs(get("confidence") - get("accuracy")).mean()),
    ("Coverage of 90% sets, worst domain", ".1%", lambda get: get("coverage").min()),
    ("Mean size of 90% sets", ".2f", lambda get: get("set size").mean()),
    ("AUROC for held-out classes", ".3f", lambda get: get("auroc").mean()),
    ("False unknown rate, worst domain", ".1%", lambda get: get("false unknown rate").max()),
    ("Out-of-distribution photos marked unknown", ".1%", lambda get: get("ood recall").mean()),
)


def get_metric(results, metric):
    return np.array([metrics.get(metric, np.nan) for metrics in results.values()])


def load_domains(arguments, **options):
    return features.read_domains(arguments.source, lambda: load_backbone(arguments.backbone), **options)


def fetch_domains(arguments):
    for name, source in sources.read_sources(arguments.source).items():
        photo_count = sources.fetch_photos(source, arguments.source / name, arguments.host)
        print(f"{name}: {photo_count} photos fetched", flush=True)


def write_features(arguments):
    save_arrays(arguments.output, features.embed_domains(arguments.source, load_backbone(arguments.backbone)))


def describe_protocol(arguments, domain_count):
    hyperparameters = (
        "hyperparameters that were fitted without the scored domain"
        if arguments.left_out
        else "the packaged hyperparameters, which may have been fitted on these domains"
    )
    return (
        f"Each of {domain_count} domains is one task with all its classes, scored on {arguments.draws} support sets. "
        f"kshot uses {hyperparameters}. The baselines get the same features and names, and are tuned and calibrated on "
        "the other domains. The AUROC is that of the familiarity when a quarter of the classes is held out. The "
        "difference is kshot's accuracy minus the baseline's, with its interval over the domains."
    )


def measure_methods(arguments):
    domains = load_domains(arguments)
    has_names = all(domain.names.any() for domain in domains.values())
    accuracies = {}
    caption = describe_protocol(arguments, len(domains))
    for shots in (0, 1, 5) if has_names else (1, 5):
        methods = {"kshot": scoring.score_kshot(domains, shots, arguments.draws, arguments.left_out)}
        for name, baseline in BASELINES.items():
            if shots or name == "Names alone":
                methods[name] = scoring.score_baseline(baseline, domains, shots, arguments.draws)
        title = {0: "Names only", 1: "1 shot"}.get(shots, f"{shots} shots")
        rows = []
        for row_title, format_spec, compute_value in TABLE_ROWS:
            values = [compute_value(functools.partial(get_metric, results)) for results in methods.values()]
            rows.append([row_title, *("" if np.isnan(value) else Number(value, format_spec) for value in values)])
        accuracies[title] = {name: get_metric(results, "accuracy") for name, results in methods.items()}
        kshot_accuracy, *baseline_accuracies = accuracies[title].values()
        differences = [100 * (kshot_accuracy - accuracy) for accuracy in baseline_accuracies]
        cells = [Number(points.mean(), "+.1f", compute_half_width(points)) for points in differences]
        rows.append(["Accuracy difference, points", "", *cells])
        table = Table(f"Photos: {title.lower()}", caption, ["Metric", *methods], rows)
        save_table("domains", f"shots-{shots}", table)
        caption = "The protocol is that of the previous table."
    rows = [
        [name, len(domain.class_names), *(Number(accuracy["kshot"][index], ".1%") for accuracy in accuracies.values())]
        for index, (name, domain) in enumerate(domains.items())
    ]
    columns = ["Domain", "Classes", *accuracies]
    save_table("domains", "by-domain", Table("Photos: kshot's accuracy in each domain", caption, columns, rows))
    if arguments.plot:
        accuracies.pop("Names only", None)
        plot_accuracy_by_domain(arguments.plot, list(domains), accuracies)


def select_prompts(arguments):
    """Rank each triple of `PROMPT_TEMPLATES` on the training photos, and score it on the test photos."""
    domains = load_domains(arguments).values()
    embed_texts = load_backbone(arguments.backbone).embed_names
    subsets = [[0], *map(list, itertools.combinations(range(len(PROMPT_TEMPLATES)), 3))]
    accuracy = np.empty((2, len(subsets), len(domains)))
    for index, domain in enumerate(domains):
        texts = [template.format(name) for template in PROMPT_TEMPLATES for name in clean_names(domain.class_names)]
        vectors = l2_normalize(embed_texts(texts)).reshape(len(PROMPT_TEMPLATES), len(domain.class_names), -1)
        for split, (x, y) in enumerate([(domain.train[:, 0], domain.train_y), (domain.test, domain.test_y)]):
            predictions = [(x @ l2_normalize(vectors[subset].mean(axis=0)).T).argmax(axis=1) for subset in subsets]
            accuracy[split, :, index] = np.mean(predictions == y, axis=1)
    train, test = accuracy
    best_index = train.sum(axis=1).argmax()
    left_out_indices = (train.sum(axis=1, keepdims=True) - train).argmax(axis=0)
    best_templates = [PROMPT_TEMPLATES[index] for index in subsets[best_index]]
    rows = [
        [f'"{PROMPT_TEMPLATES[0]}"', Number(test[0].mean(), ".1%")],
        [f"Chosen on all domains: {best_templates}", Number(test[best_index].mean(), ".1%")],
        ["Chosen with the scored domain left out", Number(test[left_out_indices, range(len(domains))].mean(), ".1%")],
    ]
    caption = "Each triple of 8 prompt templates is ranked on the training photos, and scored on the test photos."
    save_table("domains", "prompts", Table("Prompts", caption, ["Prompts", "Accuracy from names alone"], rows))


def compare_block_norms(arguments):
    rows = []

    def score_variant(title, **options):
        """Append a row, and return each domain's accuracy and log loss as `[2, domains]`."""
        domains = load_domains(arguments, **options)
        results = [scoring.score_kshot(domains, shots, arguments.draws, arguments.left_out) for shots in (1, 5)]
        metrics = np.mean([[get_metric(result, key) for key in ("accuracy", "log loss")] for result in results], axis=0)
        rows.append([str(title), Number(metrics[0].mean(), ".1%"), Number(metrics[1].mean(), ".3f")])
        return metrics

    accuracy, loss = np.stack([score_variant(norm, dinov2_norm=norm) for norm in (0, 0.15, 0.3, 0.45, 0.6)], axis=1)
    if next(iter(load_domains(arguments).values())).test.shape[1] > features.ENSEMBLE_COLUMNS["colour"].start:
        score_variant("The default, without the color block", with_color=False)
    selected = ((loss.sum(axis=1, keepdims=True) - loss).argmin(axis=0), np.arange(loss.shape[1]))
    cells = Number(accuracy[selected].mean(), ".1%"), Number(loss[selected].mean(), ".3f")
    rows.append(["Chosen with the scored domain left out", *cells])
    caption = "The scores are means over the domains at 1 and 5 shots, with names. The SigLIP 2 block has norm 1."
    columns = ["Norm of the DINOv2 block", "Accuracy", "Log loss"]
    save_table("domains", "balance", Table("The default backbone's blocks", caption, columns, rows))


def run_command(argv=None):
    commands = {
        "fetch": fetch_domains,
        "embed": write_features,
        "table": measure_methods,
        "prompts": select_prompts,
        "balance": compare_block_norms,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path, nargs="?", default=Path("features.npz"))
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--left-out", type=Path, help="a directory of DOMAIN.json: hyperparameters fitted without it")
    parser.add_argument("--draws", type=int, default=6, help="episodes for each domain and number of shots")
    parser.add_argument("--plot", type=Path, help="an image file for each domain's accuracy")
    parser.add_argument("--host", default="https://github.com", help="the base URL of the repositories")
    arguments = parser.parse_args(argv)
    commands[arguments.command](arguments)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    configure_process()
    with exit_on_error():
        run_command()
