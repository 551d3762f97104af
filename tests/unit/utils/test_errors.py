"""Error messages."""

import pytest

from pneumo.utils.errors import PneumoError, require_extra


def test_missing_extra_names_install_command():
    with pytest.raises(PneumoError, match=r"pip install -e .*optuna"):
        require_extra("absent_package.plugin", "optuna")
