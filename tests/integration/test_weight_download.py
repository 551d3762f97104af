"""A failed download of pretrained weights."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import TINY, make_train_command, run_process


class DisconnectingHub(BaseHTTPRequestHandler):
    """Sends the headers of a file, and closes the connection before its body."""

    download_count = 0

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"Content-Length": "100000", "ETag": '"abc"', "X-Repo-Commit": "0" * 40}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        DisconnectingHub.download_count += 1
        self.do_HEAD()

    def log_message(self, *arguments):
        pass


def test_interrupted_weight_download_exits_with_one_line(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), DisconnectingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub_variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = make_train_command(
            *TINY[:3], "model=timm", "model.network.name=test_resnet", f"hydra.run.dir={tmp_path}/run"
        )
        result = run_process(
            command, env=environment | hub_variables | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        )
        hub.shutdown()
    assert (result.returncode, DisconnectingHub.download_count > 0) == (1, True)
    (line,) = result.stderr.strip().splitlines()
    assert line.startswith("error: cannot get 'test_resnet'")
