"""`init=` matches findings by the same rule as `evaluate` and `data.findings`."""

from types import SimpleNamespace

from checkpoint_factory import make_checkpoint
from pneumo.training.init_weights import match_logits


def test_synonym_of_a_finding_gets_its_logit():
    samples = SimpleNamespace(findings=("Pleural_Thickening", "Edema", "Pleural Effusion", "pneumonia"))
    assert match_logits(make_checkpoint("grad_cam").metadata, samples) == [2, None, 1, 0]
