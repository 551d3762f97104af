"""The FastAPI application: its routes and their schemas."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Annotated

import numpy as np
from fastapi import Depends, FastAPI, Header, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from pneumo.data.io.limits import HEADER_BYTES, IMAGE_SIGNATURE
from pneumo.data.sources.files import DICOM_SUFFIXES, RASTER_SUFFIXES, SYSTEM_FILE_NAMES
from pneumo.data.sources.phantoms import draw_synthetic_image
from pneumo.inference.predictor import Predictor
from pneumo.reporting.page import encode_image
from pneumo.reporting.prediction_page import (
    Row,
    describe_predictions,
    iter_row_images,
    render_prediction_page,
    to_records,
)
from pneumo.serve.middleware import (
    MAX_BODY_BYTES,
    MAX_FILE_BYTES,
    MAX_PENDING_UPLOADS,
    TOO_LARGE_MESSAGE,
    UPLOAD_TIMEOUT_SECONDS,
    AccessMiddleware,
    AccessPolicy,
    build_error_response,
)
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import FORMULA_PREFIXES, compute_fingerprint
from pneumo.utils.log import INTENDED_USE
from pneumo.utils.outputs import OUTPUT_MARKER
from pneumo.utils.threads import limit_threads

DEFAULT_IMAGE_SIZE = 512
MAX_IMAGE_SIZE = 2048
ERROR_DESCRIPTIONS = {
    400: "The body is not a form with one file.",
    401: "The token is missing or wrong.",
    403: "The Host or the Origin is not allowed.",
    408: f"The upload took more than {UPLOAD_TIMEOUT_SECONDS} seconds.",
    409: "The header X-Pneumo-Model, which the served page sends, names another model.",
    413: f"The file is larger than {MAX_FILE_BYTES:,} bytes.",
    422: "The file is not a readable image, or a parameter is invalid.",
    503: f"{MAX_PENDING_UPLOADS} uploads are already pending.",
}
INVALID_FORM_MESSAGE = "send one image as multipart/form-data, in the field 'file'"
# FastAPI's own File() would spool to disk, so the body schema is written manually.
FORM_SCHEMA = {"type": "object", "required": ["file"], "properties": {"file": {"type": "string", "format": "binary"}}}
REQUEST_BODY_SCHEMA = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": FORM_SCHEMA}}}}
# What upload.js needs to search a dropped directory as `iter_image_files` does, without uploading the other files.
SKIP_RULES = {
    "systemNames": sorted(SYSTEM_FILE_NAMES),
    "outputMarkers": [OUTPUT_MARKER, ".hydra"],
    "imageSuffixes": sorted(RASTER_SUFFIXES | DICOM_SUFFIXES),
    "imageSignature": IMAGE_SIGNATURE.pattern.decode(),
    "headerBytes": HEADER_BYTES,
    "nonImageError": "DICOM without an image",
}
MODEL_CHANGED_MESSAGE = (
    "the server now runs another model or threshold: download the CSV of these results, then reload the page"
)


class ErrorResponse(BaseModel):
    error: str


class PredictionResponse(BaseModel):
    """A row of `pneumo predict`.

    With more than two classes, each has a probability_CLASS too. A multi-label model has probability_FINDING and
    prediction_FINDING for each finding; `probability`, `prediction` and `threshold` are those of the first.
    """

    model_config = ConfigDict(extra="allow")

    path: str = Field(description="The upload's name.")
    probability: float | None = Field(
        None, description="The probability of disease; null if all the model's classes are diseases."
    )
    prediction: str | None = Field(None, description="The predicted class; null if the model abstains.")
    area: float | None = Field(None, description="From a U-Net: the fraction of the image that its mask covers.")
    error: str
    unfamiliar: str = Field(description="Why the image is out of distribution, or empty.")
    trained_on: str | None = Field(None, description="Only from a model trained on synthetic images.")
    threshold: float | None = None
    use: str = Field(description="The intended use of the prediction.")
    film: str | None = Field(None, description="With pictures=true: the image, as a data URI.")
    overlay: str | None = Field(None, description="With pictures=true: the image under its heatmap or contour.")


def create_app(model: Predictor, access: AccessPolicy) -> FastAPI:
    """Return the application that serves `model` to the requests that `access` allows."""

    @limit_threads()
    def predict_row(name: str, contents: bytes, image_size: int | None, finding: str | None = None) -> Row:
        chunk = next(model.iter_predictions([name], [contents]))
        # The page demonstrates the score and the heatmap on its synthetic images, even where the model abstains.
        is_demonstration = not model.metadata.synthetic and contents in demo_images.values()
        images = dict(iter_row_images(model, chunk, image_size, finding, is_demonstration)) if image_size else {}
        return to_records(chunk.table)[0] | images.get(0, {})

    # The predictor's lock serializes calls anyway, and each additional thread would keep its memory and torch pool.
    worker = ThreadPoolExecutor(1)
    demo_images = _make_demo_images()
    # This warms up the model, and a model that cannot predict fails before the server listens.
    first_row = worker.submit(predict_row, "", demo_images["Healthy"], DEFAULT_IMAGE_SIZE).result()
    # The ID is stable across restarts with the same model, so that an open page keeps working.
    messages = describe_predictions(model, 0, 0)
    model_id = compute_fingerprint(
        [model.config.model_dump(), model.metadata.splits, first_row, messages, model.thresholds]
    )
    upload_config = {
        "maxBytes": MAX_FILE_BYTES,
        "tooLargeMessage": TOO_LARGE_MESSAGE,
        "modelId": model_id,
        "columns": [name for name in first_row if name not in ("film", "overlay")],
        "formulaPrefixes": FORMULA_PREFIXES,
        "viewerSize": MAX_IMAGE_SIZE,
        "skipRules": SKIP_RULES,
    }
    page = render_prediction_page(model, messages, upload_config=upload_config, demo_images=demo_images)

    async def check_model_id(x_pneumo_model: Annotated[str | None, Header(include_in_schema=False)] = None) -> None:
        if x_pneumo_model not in (None, model_id):
            raise HTTPException(409, MODEL_CHANGED_MESSAGE)

    # FastAPI's documentation pages load from a CDN.
    app = FastAPI(
        title="pneumo",
        summary="For research, not for diagnosis.",
        version=version("pneumo"),
        docs_url=None,
        redoc_url=None,
    )
    app.add_middleware(AccessMiddleware, access=access)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        return build_error_response(error)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        detail = error.errors()[0]
        return build_error_response(HTTPException(422, f"{'.'.join(map(str, detail['loc'][:2]))}: {detail['msg']}"))

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> Response:
        return build_error_response(HTTPException(500, f"internal server error ({type(error).__name__})"))

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return HTMLResponse(page)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        """Report that the server is running. This needs no token."""
        return {"status": "ok"}

    @app.post(
        "/predict",
        response_model=PredictionResponse,
        responses={
            status: {"model": ErrorResponse, "description": text} for status, text in ERROR_DESCRIPTIONS.items()
        },
        openapi_extra=REQUEST_BODY_SCHEMA,
        dependencies=[Depends(check_model_id)],
    )
    async def predict(
        request: Request,
        pictures: bool = False,
        finding: Annotated[str | None, Query(description="With pictures=true: the finding of the heatmap.")] = None,
        size: Annotated[
            int | None, Query(ge=1, le=MAX_IMAGE_SIZE, description="With pictures=true: their maximum size in pixels.")
        ] = None,
    ) -> Response:
        """Score one image."""
        if not pictures and (finding, size) != (None, None):
            raise HTTPException(422, "finding and size require pictures=true")
        try:
            finding = model.resolve_finding(finding)
        except PneumoError as error:
            raise HTTPException(422, str(error)) from None
        image_size = (size or DEFAULT_IMAGE_SIZE) if pictures else None
        name, contents = await _read_upload(request)
        row = await asyncio.wrap_future(worker.submit(predict_row, name, contents, image_size, finding))
        return JSONResponse(row | {"use": INTENDED_USE}, 422 if row["error"] else 200)

    @app.get("/messages", include_in_schema=False, dependencies=[Depends(check_model_id)])
    async def get_messages(
        scored: Annotated[int, Query(ge=0, le=10**9)], ood: Annotated[int, Query(ge=0)]
    ) -> list[str]:
        return describe_predictions(model, scored, ood)

    return app


def _make_demo_images() -> dict[str, bytes]:
    """Return synthetic PNG images to try on the page, by title."""
    healthy, opacity, faint_opacity = (
        draw_synthetic_image(np.random.default_rng(seed), is_positive)[0]
        for seed, is_positive in ((0, False), (4, True), (2, True))
    )
    images = {"Healthy": healthy, "Opacity": opacity, "Faint opacity": faint_opacity, "Upside down": healthy[::-1]}
    return {title: encode_image(Image.fromarray(pixels), "PNG") for title, pixels in images.items()}


class InMemoryParser(MultiPartParser):
    spool_max_size = MAX_BODY_BYTES


async def _read_upload(request: Request) -> tuple[str, bytes]:
    """Return the name and the contents of the uploaded file, without writing to disk."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(400, INVALID_FORM_MESSAGE)
    try:
        form = await InMemoryParser(request.headers, request.stream(), max_files=1).parse()
    except (MultiPartException, ClientDisconnect, ValueError):
        raise HTTPException(400, INVALID_FORM_MESSAGE) from None
    try:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise HTTPException(400, INVALID_FORM_MESSAGE)
        return file.filename or "upload", await file.read()
    finally:
        await form.close()
