import asyncio
import base64
import io
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from image_factory import draw_image, make_dicom, save_dicom, save_image
from pneumo import load
from pneumo.serve.app import create_app
from pneumo.serve.middleware import AccessPolicy
from pneumo.utils.files import escape_formulas
from support import STORED_RUNS, TINY, get_error_message, train

BASE_URL = "http://127.0.0.1"


def make_client(run, **access):
    """Return a client that calls the application directly, without a socket."""
    return TestClient(create_app(load(run), AccessPolicy(**access)), base_url=BASE_URL)


def encode_image(pixels, kind="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind)
    return buffer.getvalue()


def upload_image(client, contents, name="a.png", **params):
    return client.post("/predict", files={"file": (name, contents)}, params=params)


def decode_data_uri(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))), float)


@pytest.fixture(scope="module")
def client(cnn_run):
    return make_client(cnn_run)


def train_multiclass_run(directory, *classes):
    for seed in range(60):
        save_image(directory / f"data/{classes[seed % 3]}/{seed}.png", draw_image(seed, seed % 3))
    labels = [f"data.labels.{name}={name}" for name in classes]
    return train(directory / "run", f"data.root={directory}/data", *labels, *TINY[2:], "trainer.max_epochs=1")


@pytest.fixture
def multiclass_run(tmp_path_factory):
    return train_multiclass_run(tmp_path_factory.mktemp("causes"), "normal", "bacterial", "viral")


@pytest.fixture
def no_negative_run(tmp_path_factory):
    return train_multiclass_run(tmp_path_factory.mktemp("no_normal"), "apical", "basal", "hilar")


@pytest.mark.parametrize("kind", ["cnn_run", "svm_run", "lung_run", "multiclass_run", "no_negative_run"])
def test_responses_equal_the_rows_of_predict(kind, request, tmp_path, monkeypatch):
    run = request.getfixturevalue(kind)
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "=a.png", draw_image(4, True))
    save_image(tmp_path / "b.png", draw_image(0) * 0)
    save_dicom(tmp_path / "c.dcm", make_dicom(draw_image(2).astype(np.uint16) * 16, PatientName="Doe^Jane"))
    (tmp_path / "d.jpg").write_text("no image")
    get_error_message("predict", run, ".", "-o", "out.csv", "--report", "out.html")
    client, table = make_client(run), pd.read_csv("out.csv")
    responses = [
        upload_image(client, (tmp_path / name).read_bytes(), name) for name in ("=a.png", "b.png", "c.dcm", "d.jpg")
    ]
    rows = [response.json() for response in responses]
    assert all(row.pop("use") == "for research, not for diagnosis" for row in rows)

    assert [response.status_code for response in responses] == [200, 200, 200, 422]
    assert all(list(row) == list(table) for row in rows)
    assert rows[1]["unfamiliar"] == "blank" and rows[1].get("prediction") is None
    assert (rows[0].get("probability") is None) == (kind in ("lung_run", "no_negative_run"))
    as_csv = escape_formulas(pd.DataFrame(rows)).to_csv(index=False)
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(as_csv)), table, atol=1e-5)
    image_response = upload_image(client, (tmp_path / "c.dcm").read_bytes(), pictures=True)
    assert (image_response.json()["overlay"] is None) == (kind == "svm_run")
    assert "Doe" not in image_response.text.replace(image_response.json()["film"], "").replace(
        image_response.json()["overlay"] or "-", ""
    )


def test_concurrent_requests_do_not_mix(client, cnn_run):
    files = [encode_image(draw_image(seed, seed % 2)) for seed in range(8)]
    expected = load(cnn_run).explain(files)
    with client, ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda n: upload_image(client, files[n % 8], str(n), pictures=True).json(), range(48)))
    for number, row in enumerate(rows):
        assert row["path"] == str(number)
        assert row["probability"] == pytest.approx(expected[number % 8].result["probability"], abs=1e-5)
        differences = [abs(decode_data_uri(row["overlay"]) - np.asarray(one.overlay)).mean() for one in expected]
        assert np.argmin(differences) == number % 8 and row["overlay"] == rows[number % 8]["overlay"]


def test_invalid_requests_get_one_line_errors(client):
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    for status, response in [
        (400, client.post("/predict")),
        (400, client.post("/predict", content=b"junk", headers=form)),
        (400, client.post("/predict", files={"image": b"x"})),
        (400, client.post("/predict", files=[("file", b"x"), ("file", b"y")])),
        (422, upload_image(client, b"")),
        (422, upload_image(client, encode_image(draw_image(0))[:500], pictures=True)),
        (422, upload_image(client, b"x", pictures="perhaps")),
        (404, client.get("/docs")),
    ]:
        assert response.status_code == status and len(response.json()["error"].splitlines()) == 1
    assert client.get("/health").json() == {"status": "ok"}
    assert list(client.get("/openapi.json").json()["paths"]) == ["/health", "/predict"]


def test_large_upload_is_not_written_to_disk(client, monkeypatch):
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", lambda self: pytest.fail("spooled to disk"))
    assert upload_image(client, encode_image(draw_image(0).repeat(16, 0).repeat(16, 1), "BMP")).status_code == 200


def test_size_limit(client, monkeypatch):
    monkeypatch.setattr("pneumo.serve.middleware.MAX_BODY_BYTES", 5000)
    request = client.build_request("POST", "/predict", files={"file": bytes(6000)})
    chunked = client.post(
        "/predict", content=iter([request.read()]), headers={"Content-Type": request.headers["Content-Type"]}
    )
    assert client.send(request).status_code == chunked.status_code == 413


def test_full_queue_rejects_uploads_and_stalled_uploads_time_out(client, monkeypatch):
    monkeypatch.setattr("pneumo.serve.middleware.UPLOAD_TIMEOUT_SECONDS", 0.5)
    form, files = {"Content-Type": "multipart/form-data; boundary=x"}, {"file": encode_image(draw_image(0))}

    async def send_requests():
        started = asyncio.Semaphore(0)

        async def iter_stalled_body():
            started.release()
            yield await asyncio.Future()

        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(client.app), base_url=BASE_URL) as user:
            slow = asyncio.gather(
                *(user.post("/predict", content=iter_stalled_body(), headers=form) for _ in range(16))
            )
            for _ in range(16):
                await started.acquire()
            during = [await user.post("/predict", files=files), await user.get("/health")]
            return [
                response.status_code for response in (*during, *await slow, await user.post("/predict", files=files))
            ]

    assert asyncio.run(send_requests()) == [503, 200, *[408] * 16, 200]


def test_unknown_hosts_and_origins_are_rejected(client):
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert client.get("/", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200
    for headers in (
        {"Host": "other.example"},
        {"Host": "localhost.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:9999"},
        {"Origin": "null"},
    ):
        assert client.get("/", headers=headers).status_code == 403
        assert client.post("/predict", files={"file": b"x"}, headers=headers).status_code == 403


def test_token_is_required_except_for_health(cnn_run):
    client = make_client(cnn_run, token="s3cret", names=["xray.example"])
    assert {client.get(path).status_code for path in ("/", "/?token=wröng", "/openapi.json")} == {401}
    assert upload_image(client, b"x").status_code == 401
    assert client.get("/health").status_code == client.get("/?token=s3cret").status_code == 200
    assert client.get("/", headers={"Authorization": "Bearer s3cret", "Host": "xray.example"}).status_code == 200


def test_invalid_startup_options_are_rejected(cnn_run, monkeypatch):
    monkeypatch.delenv("PNEUMO_TOKEN", raising=False)
    assert "needs a token" in get_error_message("serve", "no-run", "--host", "0.0.0.0")
    assert "needs a token" in get_error_message("serve", "no-run", "--allow-host", "xray.example")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "cannot listen" in get_error_message("serve", cnn_run, "--port", port)
        assert "predicts nothing" in get_error_message("serve", STORED_RUNS / "format1/autoencoder", "--port", port)
