"""An upload holds little memory, however slowly the store takes it."""

import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

MIB = 2**20
BYTES_A_SECOND = 100 * MIB
UPLOAD = """
import sys
from pathlib import Path
from branchwise.storage.location import Location

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

place = Location.at(sys.argv[1])
(place / "first").write_bytes(b"so that the client has started")
before = peak()
place.upload({"large": Path(sys.argv[2])}, {"large": "unchecked"})
print(peak() - before)
"""


class SlowStore(BaseHTTPRequestHandler):
    """Enough of S3 to take an upload in parts, over one narrow link. It keeps only the count of bytes."""

    protocol_version, link, received = "HTTP/1.1", threading.Lock(), 0

    def _body_sizes(self):
        if length := self.headers["Content-Length"]:
            for start in range(0, int(length), MIB):
                yield len(self.rfile.read(min(MIB, int(length) - start)))
        elif self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline(), 16):
                yield len(self.rfile.read(size + 2)) - 2
            self.rfile.readline()

    def do_PUT(self):
        for size in self._body_sizes():
            with self.link:
                time.sleep(size / BYTES_A_SECOND)
                SlowStore.received += size
        body = b"<Result><UploadId>1</UploadId></Result>" if self.path.endswith("?uploads") else b""
        if self.command == "POST" and not body:
            body = b"<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>"
        self.send_response(200)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT

    def log_message(self, *unused):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_a_gigabyte_to_a_throttled_store_adds_under_200_mib(tmp_path):
    (large := tmp_path / "large").touch()
    os.truncate(large, 1024 * MIB)
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowStore) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        uri = f"s3://bucket/folder?scheme=http&endpoint_override=127.0.0.1:{store.server_port}"
        try:
            added = int(subprocess.check_output([sys.executable, "-c", UPLOAD, uri, large]))
        finally:
            store.shutdown()
    print(f"The upload added {added / MIB:.0f} MiB.")
    assert SlowStore.received >= 1024 * MIB
    assert added < 200 * MIB
