"""`kshot check`."""

from argparse import Namespace

from kshot_jax.cli.arguments import Commands, print_text


def _run(arguments: Namespace) -> int:
    from kshot_jax.photos.label_noise import check_model
    from kshot_jax.photos.model_store import load_photo_model
    from kshot_jax.report.tables import Table

    model = load_photo_model(arguments.model)
    suspects, twins = check_model(model, arguments.count)
    rows = [
        [example.name, example.label, likelier, f"{doubt:.0%}", example.sha256[:12]]
        for example, likelier, doubt in suspects
    ]
    if rows:
        print(Table("", "", ["Photo", "Label", "Likelier class", "Probability of a wrong label", "Hash"], rows).text(3))
        print_text("Review these photos. `kshot add MODEL --move HASH CLASS` corrects one; `--drop HASH` removes it.")
    else:
        print_text(f"None of the {len(model.examples):,} labels looks wrong.")
    for first, second in twins:
        print_text(f"'{first}' and '{second}' seem to be one class. `kshot add MODEL --rename OLD NEW` merges them.")
    return 0


def register(commands: Commands) -> None:
    """Declare the command."""
    add = commands.add("check", "list a model's photos that look mislabelled", _run, takes_model=True)
    add("-n", "--count", type=int, metavar="N", help="list the N most doubtful labels, however slight the doubt")
