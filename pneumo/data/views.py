"""Parse a radiograph's view from a table cell or a DICOM tag."""

import re

AP = "AP"
PA = "PA"
LATERAL = "LATERAL"
CT = "CT"  # a CT slice, which is not a radiograph

VIEW_BY_WORD = {
    **dict.fromkeys(["AP", "ANTEROPOSTERIOR", "ANTERIORPOSTERIOR"], AP),
    **dict.fromkeys(["PA", "POSTEROANTERIOR", "POSTERIORANTERIOR"], PA),
    **dict.fromkeys(["LL", "RL", "LAT", "LLAT", "RLAT", "LATERAL"], LATERAL),
    **dict.fromkeys(["CT", "AXIAL", "CORONAL", "SAGITTAL"], CT),
}


def parse_view(text: str) -> str:
    """Return AP, PA, LATERAL or CT, or "" if `text` names none of them or several."""
    words = re.findall(r"[A-Z]+", text.upper())
    if words == ["L"]:  # beside other words, L means "left"
        return LATERAL
    if "".join(words) in VIEW_BY_WORD:  # such as "A-P" and "postero-anterior"
        return VIEW_BY_WORD["".join(words)]
    views = {VIEW_BY_WORD[word] for word in words if word in VIEW_BY_WORD}
    # A lateral decubitus is a frontal view of a patient who lies on one side.
    if any(word.startswith("DECUB") for word in words):
        views.discard(LATERAL)
    # "AP axial" is a radiograph with a tilted beam.
    if len(views) > 1 and "CT" not in words:
        views.discard(CT)
    return views.pop() if len(views) == 1 else ""
