"""Secrets are removed from URLs, and all other text is preserved."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earsift.redaction import redact, redact_prose

BASE_URL = "https://cdn.example.org"


@pytest.mark.parametrize(
    ("signed_path", "expected_path"),
    [
        (
            "/a.mp3?X-Amz-Algorithm=A&X-Amz-Credential=S&X-Amz-Date=1&X-Amz-Signature=S&versionId=3",
            "/a.mp3?versionId=3",
        ),
        ("/a.mp3?AWSAccessKeyId=S&Expires=1&Signature=S%2B", "/a.mp3"),
        ("/a.mp3?Policy=S&Signature=S&Key-Pair-Id=S", "/a.mp3"),
        ("/a.mp3?X-Goog-Signature=S&X-Goog-Date=1&generation=7", "/a.mp3?generation=7"),
        ("/a.mp3?sp=r&st=1&se=2&spr=https&sv=3&sr=b&skoid=4&sig=S", "/a.mp3"),
        ("/a.mp3?md5=S&expires=1", "/a.mp3"),
        ("/a.mp3?hdnts=exp=1~hmac=S#t=10", "/a.mp3#t=10"),
        ("/a.mp3?token=S", "/a.mp3"),
        ("/a.mp3#access_token=S", "/a.mp3"),
        ("/get.php?id=7&api_key=S&authToken=S", "/get.php?id=7"),
        ("/go?to=https%3A%2F%2Fb.org%2Fa.mp3%3Fsig%3DS", "/go?to=https%3A%2F%2Fb.org%2Fa.mp3"),
    ],
)
def test_query_signature_removed(signed_path, expected_path):
    assert (
        redact(f"at '{BASE_URL}{signed_path}', which failed")
        == f"at '{BASE_URL}{expected_path}', which failed"
    )
    assert redact(BASE_URL + expected_path) == BASE_URL + expected_path


@pytest.mark.parametrize(
    "url",
    [
        f"{BASE_URL}/get.php?id=7&author=ann&design=2&keyword=a&key=12&se=3&hash=ab",
        f"{BASE_URL}/get.php?key=shows/2024/a-long-name.mp3",
        f"{BASE_URL}:8080/users/ann@example.org/a@2x.mp3?",
        "http://minio:9000/bucket/ann@example.org/a.mp3",
        "http://[::1]:8000/a@b.org/c",
        "abfs://container@account.dfs.core.windows.net/a.mp3",
        "sftp://ann@host/a.mp3",
        "tcp://head:8786: ask ann@example.org",
    ],
)
def test_url_without_secrets_unchanged(url):
    assert redact(url) == url


def test_distinct_tokens_give_distinct_urls():
    first_url, second_url = (redact(f"{BASE_URL}/get.php?token={token}") for token in ("secret1", "secret2"))
    assert first_url != second_url
    assert "secret" not in first_url + second_url


@settings(derandomize=True)
@given(
    st.sampled_from(["http", "https", "s3", "sftp", "tls"]),
    st.text("aZ/#?@:%!& ", max_size=6),
    st.sampled_from(["example.org", "127.0.0.1:80", "localhost"]),
)
def test_password_removed(scheme, password_infix, host):
    user = "" if scheme.startswith(("http", "s3")) else "ann@"
    assert redact(f"{scheme}://ann:p{password_infix}w@{host}/a.mp3") == f"{scheme}://{user}{host}/a.mp3"


@pytest.mark.parametrize("password", ["12/ab", "/ab", "#ab", "12?ab"])
def test_password_with_port_prefix_removed(password):
    assert redact(f"https://ann:{password}@example.org/a.mp3") == "https://example.org/a.mp3"


def test_deeply_nested_urls():
    url = "http://a.org/?u=" * 5000
    assert redact(url) == url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("/videoplayback?itag=140&ip=10.0.0.1&lsig=S&pot=S", "/videoplayback?itag=140"),
        ("/api/itag/140/sig/S%3D/lsig/S/file/index.m3u8", "/api/itag/140/file/index.m3u8"),
        ("/signature/9f86d081a4c7/a.mp3", "/a.mp3"),
        ("/exp=1~acl=%2F*~hmac=9f86d0/7/a.mp3", "/7/a.mp3"),
    ],
)
def test_path_and_googlevideo_signatures_removed(url, expected):
    assert redact(BASE_URL + url) == redact_prose(BASE_URL + url) == BASE_URL + expected


@pytest.mark.parametrize(
    "path", ["/sig/2024-meeting/a.mp3", "/signature/Episode12/a.mp3", "/ip/4/a.mp3?pot=2"]
)
def test_ordinary_path_unchanged(path):
    assert redact(BASE_URL + path) == BASE_URL + path


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com或者发送邮件至info@example.org",
        "请访问https://example.com:或者写信给info@example.org/谢谢",
        "https://example.jpまたはメール:info@example.jpまで",
        "ดูที่https://example.co.thหรือinfo@example.org",
        "https://пример.рф—или—info@example.org",
        "https://example.com,info@example.org",
        "https://example.com:info@example.org",
        "Go to https://example.com:then write to ann@example.org today",
        "http://intranet:8080/ann@example.org or https://example.com/@ann",
        "Read https://example.com/terms?policy=privacy&session=morning#sign=leo.",
        "https://example.com吗?token=是什么",
    ],
)
def test_prose_without_secrets_unchanged(text):
    assert redact_prose(text) == text


@pytest.mark.parametrize(
    ("before", "after"),
    [("请访问", "然后点击播放"), ("(", "), then"), ("See ", ",and"), ("«", "»"), ("", ". Next")],
)
@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (f"{BASE_URL}/a.mp3?Expires=1&Signature=abc%3D", f"{BASE_URL}/a.mp3"),
        (f"{BASE_URL}/音声.mp3?name=声&token=abc", f"{BASE_URL}/音声.mp3?name=声"),
        ("https://ann:p@ss/wörd@example.org/a.mp3", "https://example.org/a.mp3"),
        ("https://ann.lee:abc@example.org", "https://example.org"),
    ],
)
def test_prose_loses_only_secrets(before, after, url, expected):
    assert redact_prose((before + url + after) * 2) == (before + expected + after) * 2
