"""The check of a model's weight files, which reads the model without a runtime."""

from contextlib import suppress

import pytest
from support import models

from ortprobe.errors import UsageError
from ortprobe.inputs.files import check_external_data


def test_any_damage_to_a_model_passes_or_is_a_usage_error(tmp_path):
    path = models.external_data(tmp_path)
    whole = path.read_bytes()
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(UsageError, match="there is no file"):
        check_external_data(path)
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + b"\xff" + whole[at + 1 :]):
            with suppress(UsageError):
                check_external_data(models.save(damaged, path))
