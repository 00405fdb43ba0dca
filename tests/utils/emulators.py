"""gs:// and s3:// on loopback, each behind a proxy that can fail its requests. Use them only with `offline`.

The proxy knows a request as a verb and an object's name: list, stat, read, write, copy or delete. A test's own
`names`, `get`, `put` and `delete` pass neither the proxy nor the product's clients.
"""

import http.client
import json
import logging
import os
import re
import socket
import threading
from contextlib import closing
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from tests.utils import offline
from tests.utils.proxy import Message, Proxy

BUCKET = "tests"


def start(scheme):
    """Also points the clients of this process, and of those that it starts, at it and at nothing else."""
    assert offline.inside(), offline.NO_NAMESPACES
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            del os.environ[name]
    emulator = {"gs": Gcs, "s3": S3}[scheme]()
    os.environ.update(emulator.environment())
    return emulator


class Emulator:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.serve()
        self.proxy, self.url = Proxy(self), f"{self.scheme}://{BUCKET}"

    def send(self, method, target, body=b"", headers=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, target, body, {k: v for k, v in (headers or {}).items() if k != "expect"})
            answer = connection.getresponse()
            return Message(answer.status, {name.lower(): value for name, value in answer.getheaders()}, answer.read())

    def answer(self, request):
        return self.send(request.first, request.target, request.body, request.headers)

    def contents(self, prefix):
        return {name.removeprefix(prefix): self.get(name) for name in self.names(prefix)}

    def fill(self, prefix, contents):
        for name, data in contents.items():
            self.put(prefix + name, data)

    def clear(self, prefix):
        for name in self.names(prefix):
            self.delete(name)


class Gcs(Emulator):
    scheme, objects = "gs", f"/storage/v1/b/{BUCKET}/o"

    def serve(self):
        from gcp_storage_emulator.server import create_server
        from gcp_storage_emulator.storage import Storage

        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        Storage._write_config_to_file = lambda self: None  # It would write out all that it holds after each request.
        server = create_server("127.0.0.1", self.port, in_memory=True, default_bucket=BUCKET)
        server._api.daemon, self.lock = True, threading.Lock()
        server.start()
        no_bin = json.dumps({"softDeletePolicy": {"retentionDurationSeconds": "0"}})
        self.send("PATCH", f"/storage/v1/b/{BUCKET}", no_bin, {"content-type": "application/json"})

    def environment(self):
        gcsfs = {"STORAGE_EMULATOR_HOST": self.proxy.url, "FSSPEC_GS_TOKEN": "anon", "NO_GCE_CHECK": "true"}
        tensorstore = {"TENSORSTORE_GCS_HTTP_URL": self.proxy.url, "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test"}
        # With a driver named and credentials that do not load, Orbax does not ask Google for the bucket's layout.
        array_record = {"CLOUD_STORAGE_EMULATOR_ENDPOINT": self.proxy.url}
        return (
            array_record
            | gcsfs
            | tensorstore
            | {"TENSORSTORE_GCS_BACKEND": "gcs", "GOOGLE_APPLICATION_CREDENTIALS": os.devnull}
        )

    def describe(self, request):
        path, query = _parts(request)
        name = path.partition("/o/")[2]
        if "/upload/" in path:
            in_body = re.search(rb'"name": "([^"]*)"', request.body[:2000])
            return f"write {query.get('name') or query.get('upload_id') or in_body[1].decode()}"
        if request.first != "GET":
            return f"{'delete' if request.first == 'DELETE' else 'copy'} {name.partition('/rewriteTo/')[0]}"
        if path.endswith("/o"):
            return f"list {query.get('prefix') or query.get('startOffset', '')}"
        return f"{'read' if query.get('alt') == 'media' else 'stat'} {name}"

    def answer(self, request):
        """Adds what TensorStore needs and the emulator lacks: generations, conditions on them, and ranges of names."""
        (verb, _, name), (_, query) = self.describe(request).partition(" "), _parts(request)
        with self.lock:
            if verb == "list":
                return self._within(super().answer(request), query.get("startOffset", ""), query.get("endOffset"))
            found = self.send("GET", self._address(name)) if name else None
            generation = json.loads(found.body)["generation"] if found and found.first == 200 else "0"
            if generation != "0" or verb == "write":
                if query.get("ifGenerationMatch", generation) != generation:
                    return self.refusal(412)
                if query.get("ifGenerationNotMatch") == generation:
                    return Message(304, {}, b"")
            answer = super().answer(request)
        return answer._replace(headers=answer.headers | {"x-goog-generation": generation})

    def _within(self, answer, start, end):
        if answer.first != 200:
            return answer
        listing = json.loads(answer.body)
        listing["items"] = [x for x in listing["items"] if start <= x["name"] and (not end or x["name"] < end)]
        return answer._replace(body=json.dumps(listing).encode())

    def refusal(self, status):
        error = {"error": {"code": status, "message": http.client.responses[status]}}
        return Message(status, {"content-type": "application/json"}, json.dumps(error).encode())

    def _address(self, name):
        return f"{self.objects}/{quote(name, safe='')}"

    def names(self, prefix):
        return [x["name"] for x in json.loads(self.send("GET", f"{self.objects}?prefix={quote(prefix)}").body)["items"]]

    def get(self, name):
        answer = self.send("GET", f"{self._address(name)}?alt=media")
        return answer.body if answer.first == 200 else None

    def put(self, name, data):
        # Its upload of plain media fails on an empty file.
        begun = self.send("POST", f"/upload{self.objects}?uploadType=resumable&name={quote(name, safe='')}")
        assert self.send("PUT", "/" + begun.headers["location"].split("/", 3)[3], data).first == 200

    def delete(self, name):
        assert self.send("DELETE", self._address(name)).first < 300


class S3(Emulator):
    scheme = "s3"

    def serve(self):
        import boto3
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        # One request at a time, as moto may close an object that another thread reads.
        server = make_server("127.0.0.1", self.port, create_backend_app("s3"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
        self.client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{self.port}", **keys)
        self.client.create_bucket(Bucket=BUCKET)

    def environment(self):
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_REGION": "us-east-1"}
        files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
        addresses = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), self.proxy.url)
        return keys | files | addresses | {"AWS_EC2_METADATA_DISABLED": "true"}

    def describe(self, request):
        path, query = _parts(request)
        name = "".join(path.split("/", 2)[2:])
        if "delete" in query:
            return f"delete {re.search(rb'<Key>(.*?)</Key>', request.body)[1].decode()}"
        if source := request.headers.get("x-amz-copy-source"):
            return f"copy {unquote(source).lstrip('/').partition('/')[2]}"
        if request.first == "GET" and not name:
            return f"list {query.get('prefix', '')}"
        verb = {"GET": "read", "HEAD": "stat", "DELETE": "delete"}.get(request.first, "write")
        return f"{verb} {name}"

    def refusal(self, status):
        code = {403: "AccessDenied", 429: "TooManyRequests", 502: "BadGateway", 503: "SlowDown"}[status]
        body = f"<Error><Code>{code}</Code><Message>{http.client.responses[status]}</Message></Error>"
        return Message(status, {"content-type": "application/xml"}, body.encode())

    def names(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def get(self, name):
        try:
            return self.client.get_object(Bucket=BUCKET, Key=name)["Body"].read()
        except self.client.exceptions.NoSuchKey:
            return None

    def put(self, name, data):
        self.client.put_object(Bucket=BUCKET, Key=name, Body=data)

    def delete(self, name):
        self.client.delete_object(Bucket=BUCKET, Key=name)


def _parts(request):
    address = urlsplit(request.target)
    return unquote(address.path), dict(parse_qsl(address.query, keep_blank_values=True))
