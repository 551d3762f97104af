import pytest

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import write_text


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": null}', '{"format": "four"}', '{"format": 0}'])
def test_damaged_config_and_metrics_are_reported(tmp_path, text):
    directory = RunDirectory(tmp_path)
    for file, read_file in [(directory.config, directory.read_config), (directory.metrics, directory.read_metrics)]:
        write_text(file, text)
        with pytest.raises(PneumoError, match=f"{file.name} is damaged"):
            read_file()
