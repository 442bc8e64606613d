import logging
import sys

import pytest

from earsift.cli import logs


@pytest.mark.parametrize("is_terminal", [False, True])
def test_logs_redact_secrets_and_escape_control_characters(is_terminal, capsys, monkeypatch):
    logger = logging.getLogger("earsift")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "level", logger.level)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    secret = "hunter2"
    url = f"https://ann:{secret}@example.org/a.mp3?X-Amz-Signature={secret}"
    with logs.configure_logging(quiet=False, verbose=True):
        try:
            raise OSError(f"cannot read {url} \x1b[31m")
        except OSError:
            logger.debug("%s failed\nforged line", url, exc_info=True)
    stderr = capsys.readouterr().err
    assert "https://example.org/a.mp3 failed\\nforged line\nTraceback" in stderr
    assert "OSError: cannot read https://example.org/a.mp3 \\x1b[31m" in stderr
    assert secret not in stderr
