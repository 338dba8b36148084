"""JupyterLab: that of the job's environment, or else the worker's. Kernels are always the job's."""

import sys

from gpufleet.service_spec import KEY_VARIABLE
from worker.kinds.base import Kind, StagedLaunch

_START = f"""
has() {{ "$1" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$2'))" 2> /dev/null; }}
workers_python=$1 own=$2; shift 2
export JUPYTER_TOKEN="${KEY_VARIABLE}" JUPYTER_RUNTIME_DIR="$own/runtime"
export JUPYTERLAB_WORKSPACES_DIR="$own/workspaces"
# The account may have no home of its own.
[ -w "$HOME" ] || export JUPYTER_CONFIG_DIR="$own/config" JUPYTER_DATA_DIR="$own/data" \\
  IPYTHONDIR="$own/ipython"
python=$(command -v python || command -v python3)
if ! has "$python" ipykernel; then
  echo "EnvironmentError: the job's environment can't run a notebook. Add ipykernel to it." >&2; exit 1
fi
mkdir -p "$own/kernels/python3"
cat > "$own/kernels/python3/kernel.json" << END
{{"argv": ["$python", "-m", "ipykernel_launcher", "-f", "{{connection_file}}"],
  "display_name": "Python 3", "language": "python", "metadata": {{"debugger": true}}}}
END
export JUPYTER_PATH="$own${{JUPYTER_PATH:+:$JUPYTER_PATH}}"
has "$python" jupyterlab && exec "$python" -m jupyterlab "$@"
has "$workers_python" jupyterlab && exec "$workers_python" -E -m jupyterlab "$@"
echo "EnvironmentError: neither the node nor the job's environment has JupyterLab. Add jupyterlab to it." >&2
exit 1
"""
_OPTIONS = (
    *("--ip=127.0.0.1", "--port-retries=0", "--no-browser", "--allow-root"),
    # Requests come with the server's host name, and only with the key.
    "--ServerApp.allow_remote_access=True",
    "--ServerApp.trust_xheaders=True",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)


class Notebook(Kind):
    runs_own_program = is_used_by_hand = has_port = True

    def prepare(self, launch: StagedLaunch) -> list[str]:
        own = launch.folder.data / ".cache" / "jupyter"
        return [
            "/bin/sh",
            "-c",
            _START,
            "notebook",
            sys.executable,
            str(own),
            f"--port={launch.port}",
            *_OPTIONS,
        ]


KIND = Notebook()
