"""Generate small images and DICOM files for the tests."""

import io

import imagecodecs
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from pneumo.data.sources.phantoms import draw_synthetic_image

JPEG_XL_LOSSLESS = "1.2.840.10008.1.2.4.110"


def draw_image(seed, is_positive=False):
    return draw_synthetic_image(np.random.default_rng(seed), is_positive)[0]


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_image_tree(root, names):
    """Write a different synthetic image to each of `names`, relative to `root`."""
    for seed, name in enumerate(names):
        save_image(root / name, draw_image(seed))
    return root


def make_dicom(pixels, photometric="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, photometric, pixels.itemsize * 8)
    for name, value in tags.items():
        setattr(dataset, name, value)
    return dataset


def encode_lossless(pixels, syntax, precision):
    """Encode `pixels` as a codestream. JPEG 2000 keeps their sign; the other codecs take the two's complement."""
    if syntax in (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K):
        return imagecodecs.htj2k_encode(pixels, reversible=True, bitspersample=precision)
    if syntax in (uid.JPEG2000Lossless, uid.JPEG2000):
        return imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True, bitspersample=precision)
    unsigned = pixels.view(f"u{pixels.itemsize}") & (2**precision - 1)
    if syntax in (uid.JPEGLSLossless, uid.JPEGLSNearLossless):
        return imagecodecs.jpegls_encode(unsigned, bitspersample=precision, spiff=False)
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1):
        predictor = 1 if syntax == uid.JPEGLosslessSV1 else 6
        return imagecodecs.jpeg_encode(unsigned, lossless=True, predictor=predictor, bitspersample=precision)
    assert syntax == JPEG_XL_LOSSLESS
    return imagecodecs.jpegxl_encode(unsigned, lossless=True, bitspersample=precision, effort=1)


def make_compressed_dicom(pixels, syntax, codestream=None, photometric="MONOCHROME2", **tags):
    """Describe `pixels` in a dataset that holds `codestream`, by default their lossless encoding."""
    dataset = make_dicom(pixels, photometric, **tags)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encapsulate([bytes(codestream or encode_lossless(pixels, syntax, dataset.BitsStored))])
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    return dataset


def serialize_dicom(dataset):
    """Write explicit VR little endian, also under a transfer syntax that pydicom does not define."""
    dataset.preamble = bytes(128)
    pydicom.dcmwrite(file := io.BytesIO(), dataset, implicit_vr=False, little_endian=True, force_encoding=True)
    return file.getvalue()


def save_dicom(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
