"""Trains on small files from a slow store (a loopback server); fault: they are fetched one at a time."""

import http.client
import http.server
import json
import multiprocessing
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

FIXED = "--fixed" in sys.argv


class SlowStore(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.02)  # the round trip to remote storage
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + random.Random(self.path).randbytes(3072))


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


class Thumbnails(torch.utils.data.Dataset):
    def __init__(self, port):
        self.port = port

    def __len__(self):
        return 320

    def fetch_file(self, index):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        connection.request("GET", f"/train/{index}.raw")
        with connection.getresponse() as reply:
            return bytearray(reply.read())

    def __getitem__(self, index):
        return torch.frombuffer(self.fetch_file(index), dtype=torch.uint8).view(3, 32, 32) / 255, index % 10


class ConcurrentThumbnails(Thumbnails):
    def __getitems__(self, indices):
        with ThreadPoolExecutor(len(indices)) as pool:
            return list(pool.map(self.__getitem__, indices))


if __name__ == "__main__":
    torch.manual_seed(0)
    server = Server(("127.0.0.1", 0), SlowStore)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    dataset = (ConcurrentThumbnails if FIXED else Thumbnails)(server.server_port)
    loader = torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2)
    samples, wait = 0, 0.0
    start = mark = time.perf_counter()
    for _images, labels in loader:
        wait += time.perf_counter() - mark
        time.sleep(0.025)  # the accelerator step
        samples += len(labels)
        mark = time.perf_counter()
    end = time.perf_counter()
    print(json.dumps({"samples": samples, "seconds": end - start, "wait_seconds": wait + end - mark}))
