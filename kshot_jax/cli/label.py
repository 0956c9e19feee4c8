"""`kshot label`."""

import signal
import sys
import threading
import webbrowser
from argparse import Namespace
from pathlib import Path

from kshot_jax.cli.arguments import BACKBONE_HELP, PHOTO_COLLECTION_HELP, Commands, print_text
from kshot_jax.cli.table_options import add_crop_option, get_table_options


def _run_label(arguments: Namespace) -> int:
    from kshot_jax.web.server import create_server, open_listener
    from kshot_jax.web.session import open_session

    # A shell starts a background job with SIGINT ignored, and the server must still stop cleanly.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    with (
        open_listener(arguments.port, arguments.output) as listener,
        open_session(
            arguments.collection,
            arguments.output,
            arguments.sort_into,
            arguments.backbone,
            not arguments.no_names,
            exact=arguments.exact,
            crop=arguments.crop,
            table_options=get_table_options(arguments),
        ) as session,
    ):
        server, url = create_server(session, listener)
        print_text(f"Label your photos at {url}")
        print_text("Every label is saved as you give it. Press Ctrl+C here to finish.")
        sys.stdout.flush()
        if not arguments.no_browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        server.run()
    print_text(session.format_exit_summary())
    return 0


def register(commands: Commands) -> None:
    summary = "label a collection of photos on a page in your browser"
    add = commands.add("label", summary, _run_label, BACKBONE_HELP, paths="collection", takes_item_table=True)
    add("collection", type=Path, nargs="+", help=PHOTO_COLLECTION_HELP)
    add("-o", "--output", type=Path, required=True, metavar="MODEL", help="the model to create, or to continue with")
    add("--sort-into", type=Path, metavar="DIR", help="for the Sort button (default: shop-sorted for shop.kshot)")
    add("--no-names", action="store_true", help="in a new model, do not use the class names as evidence")
    add("--exact", action="store_true", help="show only photos that the whole backbone has embedded")
    add_crop_option(add)
    add("--port", type=int, default=0, help="the port on this computer (default: any that is free)")
    add("--no-browser", action="store_true", help="only print the page's URL")
