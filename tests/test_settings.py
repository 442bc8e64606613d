"""The exceptions that invalid settings raise."""

import pytest

from earsift import UsageError
from earsift.audio.features.cepstra import CepstraSettings
from earsift.settings import parse_settings


def test_usage_error_is_value_error():
    with pytest.raises(ValueError, match="stride"):
        CepstraSettings(stride=0)


def test_parse_preserves_post_init_error():
    with pytest.raises(UsageError) as direct:
        CepstraSettings(stride=0)
    with pytest.raises(UsageError) as parsed:
        parse_settings(CepstraSettings, {"stride": 0}, "job.toml")
    assert str(parsed.value) == str(direct.value)
