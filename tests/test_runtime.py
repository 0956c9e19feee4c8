import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

COMPILE_SCRIPT = """
import sys
{first_import}
from kshot_jax.runtime import configure_process
configure_process()
print("jax" in sys.modules)
import os, jax
print(jax.config.jax_compilation_cache_max_size > 0, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
jax.jit(jax.lax.sin)(1.0)
"""
SIGTERM_SCRIPT = """
import os, signal, time
from kshot_jax.runtime import initialize_distributed
initialize_distributed()
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(5)
"""


@pytest.fixture
def run_script(tmp_path):
    """Runs Python without the JAX settings of the test process."""

    def run(script, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
        environment |= {"KSHOT_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu", **variables}
        root = Path(__file__).parents[1]
        return subprocess.run([sys.executable, "-c", script], cwd=root, env=environment, capture_output=True, text=True)

    return run


def test_configure_process_bounds_and_repairs_compilation_cache(run_script, tmp_path):
    assert run_script(COMPILE_SCRIPT.format(first_import="")).stdout.split() == ["False", "True", "false"]
    (entry,) = tmp_path.glob("compiled/jit_sin-*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    result = run_script(COMPILE_SCRIPT.format(first_import="import jax"))
    assert result.stdout.split() == ["True", "True", "false"]
    assert "compilation cache" not in result.stderr
    assert entry.stat().st_size > 100


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no signal handlers for SIGTERM")
def test_initialize_distributed_lets_sigterm_end_process(run_script):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    result = run_script(SIGTERM_SCRIPT, KSHOT_COORDINATOR=address, KSHOT_PROCESSES="1", KSHOT_PROCESS_ID="0")
    assert result.returncode == -signal.SIGTERM
