"""Measure the latency, correctness and memory of the service: python benchmarks/serving.py RUN FULL_SIZE"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import psutil

import pneumo
from pneumo.data.sources.files import iter_image_files

CLIENT_COUNT, MAX_FILE_COUNT, TARGET_MS = 8, 50, 150


@contextmanager
def start_server(run: Path) -> Iterator[tuple[httpx2.Client, psutil.Process]]:
    command = [sys.executable, "-m", "pneumo", "serve", str(run), "--port", "0", "--device", "cpu"]
    environment = {key: value for key, value in os.environ.items() if key != "PNEUMO_TOKEN"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            match = next(filter(None, (re.search(r"http://\S+", line) for line in server.stdout or ())), None)
            if not match:
                raise SystemExit("the server did not start")
            with httpx2.Client(base_url=match[0], timeout=60, trust_env=False) as client:
                yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def request_prediction(client: httpx2.Client, file: Path) -> dict[str, Any]:
    response = client.post("/predict?pictures=true", files={"file": (file.name, file.read_bytes())})
    return response.raise_for_status().json()


def main(run: Path, directory: Path, requests: int) -> None:
    files = list(iter_image_files(directory))[:MAX_FILE_COUNT]
    expected = pneumo.load(run).predict(files).fillna({"prediction": ""})
    with start_server(run) as (client, server):
        sequential, latencies = [request_prediction(client, file) for file in files], []
        for response, row in zip(sequential, expected.itertuples(), strict=True):
            is_equal = (
                abs(response["probability"] - row.probability) < 1e-4
                and (response["prediction"] or "") == row.prediction
            )
            if not (is_equal and response["overlay"]):
                raise SystemExit(f"{row.path}: the response has no heatmap, or differs from predict's")
        for file in files * 3:
            start_time = time.perf_counter()
            request_prediction(client, file)
            latencies.append(1000 * (time.perf_counter() - start_time))
        median, p95, maximum = np.percentile(latencies, [50, 95, 100])
        print(
            f"{len(files)} files with heatmap, three times each: median {median:.0f} ms, "
            f"95th percentile {p95:.0f} ms, slowest {maximum:.0f} ms (target: {TARGET_MS} ms)"
        )

        def check_response(index: int) -> tuple[bool, float]:
            """Return whether the response equals the file's sequential response, and the server's memory in MB."""
            is_correct = request_prediction(client, files[index % len(files)]) == sequential[index % len(files)]
            return is_correct, server.memory_info().rss / 1e6

        before, start_time = server.memory_info().rss / 1e6, time.perf_counter()
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            is_correct, memory = zip(*pool.map(check_response, range(requests)), strict=True)
        rate = requests / (time.perf_counter() - start_time)
    print(f"{requests} requests from {CLIENT_COUNT} clients: {sum(is_correct)} correct, {rate:.1f} per second")
    print(
        f"Server memory: {before:.0f} MB at the start, {memory[requests // 2]:.0f} MB halfway, "
        f"{memory[-1]:.0f} MB at the end, {max(memory):.0f} MB at the peak"
    )
    if not all(is_correct):
        raise SystemExit("some responses were incorrect")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    main(**vars(parser.parse_args()))
