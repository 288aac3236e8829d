"""Starting the server in a process of its own on loopback, and talking to it."""

import http.client
import json
import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support import ROOT

WITHOUT_TORCH = """
import sys

class Absent:
    def find_spec(self, name, *_):
        if name in ("torch", "sklearn", "matplotlib", "onnx"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
"""
_MAIN = "from dlrm_pipeline.cli.main import main\nmain()"


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Server:
    def __init__(self, process, token):
        self.process, line = process, process.stdout.readline()
        found = re.search(r"http://127\.0\.0\.1:(\d+)(\S+):predict", line)
        assert found, line + process.communicate(timeout=60)[1]
        self.port, self.model_path = int(found[1]), found[2]
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def send(self, path, body=None, headers=None):
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, self.headers | (headers or {}))
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def predict(self, instances, **more):
        return self.send(f"{self.model_path}:predict", json.dumps({"instances": instances} | more))

    def state(self):
        return self.send(self.model_path).json

    def metrics(self):
        families = text_string_to_metric_families(self.send("/metrics").body.decode())
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


@contextmanager
def serving(*arguments, token=None, before="", cwd=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | ({"DLRM_PIPELINE_TOKEN": token} if token else {})
    command = [sys.executable, "-c", before + _MAIN, "serve", *map(str, arguments), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=environment, cwd=cwd, **pipes) as process:
        try:
            yield Server(process, token)
        finally:
            process.terminate()
            process.wait(60)
