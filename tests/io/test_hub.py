import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


def test_weights_are_fetched_once_and_nothing_is_reported(tmp_path):
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append((self.path, self.headers["User-Agent"]))
            self.send_response(200)
            for header in (("ETag", '"1"'), ("X-Repo-Commit", "a" * 40), ("Content-Length", "7")):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HOME": str(tmp_path),
            "PATH": os.environ["PATH"],
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        }
        script = (
            "from huggingface_hub import hf_hub_download; from mvdet.io.hub import fetch\n"
            "print(open(fetch(hf_hub_download, 'some/model', filename='model.safetensors')).read())"
        )
        counts = []
        for _ in range(2):
            result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
            assert result.stdout == "weights\n", result.stderr
            counts.append(len(requests))
        server.shutdown()
    assert counts[0] == counts[1] > 0
    assert all(path.endswith("/model.safetensors") and "torch" not in agent for path, agent in requests)
