"""Paged listings and permissions, against a loopback server with the behavior of other S3 servers."""

import random
from urllib.parse import parse_qsl, urlsplit

import fsspec
import pytest

from earsift import storage
from earsift.errors import EarsiftError, UnreadableInputError
from earsift.sources.listing.inputs import resolve_inputs
from tests.s3 import patch_s3_environment
from tests.servers import Server
from tests.sources.listings import list_relative_paths

RELATIVE_PATHS = [f"{directory}/{index}.mp3" for directory in "abc" for index in range(4)]
ROOT = "s3://bucket/in"
PAGE_SIZE = 5


class MockBucketServer(Server):
    behavior = "standard"

    def build_response(self, request, _):
        url = urlsplit(request.path)
        key = url.path.removeprefix("/bucket").lstrip("/")
        query = dict(parse_qsl(url.query))
        if key.removeprefix("in/") in RELATIVE_PATHS:
            return 200, {"ETag": '"1"', "Content-Length": 1}, b"x"
        if self.behavior == "get only":
            status, body = 403, "<Error><Code>AccessDenied</Code></Error>"
        elif key:
            status, body = 404, "<Error><Code>NoSuchKey</Code></Error>"
        elif self.behavior == "rejects StartAfter" and "start-after" in query:
            status, body = 400, "<Error><Code>InvalidArgument</Code></Error>"
        else:
            status, body = 200, f"<ListBucketResult>{self.render_page(query)}</ListBucketResult>"
        return status, {"Content-Length": len(body)}, body.encode()

    def render_page(self, query):
        all_keys = [f"in/{path}" for path in RELATIVE_PATHS]
        keys = [key for key in all_keys if key.startswith(query.get("prefix", ""))]
        if self.behavior == "shuffled":
            random.Random(0).shuffle(keys)
        if self.behavior == "sorted within pages":
            keys = keys[2:7] + keys[:2] + keys[7:]
        start_after = (
            "" if self.behavior in ("ignores StartAfter", "version 1") else query.get("start-after", "")
        )
        token = query.get("continuation-token", f"0|{query.get('marker', start_after)}")
        page_text, _, start_after = token.partition("|")
        page_number = int(page_text)
        keys = [key for key in keys if key > start_after]
        page_size = min(PAGE_SIZE, int(query.get("max-keys", 1000)))
        pages = [keys[start : start + page_size] for start in range(0, len(keys), page_size)] or [[]]
        if self.behavior == "empty pages":
            pages = [page for full_page in pages for page in ([], full_page, [])]
        if self.behavior == "repeats token":
            page_number = 0
        xml = f"<IsTruncated>{str(page_number + 1 < len(pages)).lower()}</IsTruncated>"
        if self.behavior != "version 1":
            xml += f"<NextContinuationToken>{page_number + 1}|{start_after}</NextContinuationToken>"
        items = (
            f'<Contents><Key>{key}</Key><Size>1</Size><ETag>"1"</ETag></Contents>'
            for key in pages[page_number]
        )
        return xml + "".join(items)


@pytest.fixture(scope="module")
def bucket():
    clear_clients = fsspec.get_filesystem_class("s3").clear_instance_cache
    with MockBucketServer() as server, patch_s3_environment(server.url):
        clear_clients()
        yield server
    clear_clients()


@pytest.mark.parametrize(
    "behavior",
    ["standard", "empty pages", "ignores StartAfter", "rejects StartAfter", "shuffled", "version 1"],
)
def test_each_key_is_listed_once(behavior, bucket):
    bucket.behavior = behavior
    assert [list_relative_paths(ROOT, ROOT, max_entries=max_entries) for max_entries in (3, 1000)] == [
        RELATIVE_PATHS
    ] * 2
    assert list_relative_paths(ROOT, f"{ROOT}/b/*.mp3", max_entries=3) == RELATIVE_PATHS[4:8]
    assert sorted(storage.list_file_sizes(ROOT)) == RELATIVE_PATHS


def test_no_key_is_lost_if_only_later_pages_are_out_of_order(bucket):
    bucket.behavior = "sorted within pages"
    for max_entries in (3, 7):
        assert sorted(set(list_relative_paths(ROOT, ROOT, max_entries=max_entries))) == RELATIVE_PATHS


def test_repeated_token_is_an_error(bucket):
    bucket.behavior = "repeats token"
    with pytest.raises(EarsiftError, match="token"):
        list_relative_paths(ROOT, ROOT)


def test_named_object_needs_only_get_permission(bucket):
    bucket.behavior = "get only"
    assert list_relative_paths(ROOT, f"{ROOT}/{RELATIVE_PATHS[0]}") == RELATIVE_PATHS[:1]
    with pytest.raises(UnreadableInputError):
        resolve_inputs([ROOT])
