import sys

from kshot_jax.cli.main import main

sys.exit(main())
