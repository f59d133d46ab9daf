import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from servekit.runtime import BadRequest, RequestError, TooLarge
from servekit.runtime.record import Limits
from servekit.runtime.replies import Reply
from servekit.runtime.request import Part, parse_request
from tests.support import plain

IMAGE = plain("red")
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
NAMES = st.sampled_from(["body", "data", "image", "images", "top_k"]) | st.text()
BODIES = st.binary() | st.dictionaries(NAMES, JSON_VALUES).map(lambda x: json.dumps(x).encode())
TYPES = st.sampled_from(["", "application/json", "text/plain", "image/png"])


def parse(*parts, headers=None, **limits):
    return parse_request(parts, headers or {}, ["top_k"], Limits(**limits))


def json_body(value, encoding="utf-8"):
    return Part("body", json.dumps(value).encode(encoding))


@given(
    st.lists(st.binary(min_size=1), max_size=5),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]),
    st.sampled_from(["", "data:image/png;base64,"]),
    st.sampled_from(["", "="]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_spelling_of_base64_gives_the_bytes_back(files, encode, prefix, dropped, encoding):
    texts = [prefix + encode(file).decode().rstrip(dropped) for file in files]
    request = parse(json_body({"images": texts}, encoding))
    assert (request.files, request.wants_list) == (files, True)


@settings(max_examples=300)
@given(st.lists(st.builds(Part, NAMES, BODIES, TYPES), max_size=3), TYPES)
def test_any_request_is_parsed_or_refused_with_a_sendable_4xx(parts, content_type):
    try:
        request = parse(*parts, headers={"content-type": content_type})
        assert request.files or request.wants_list
        errors = [file for file in request.files if not isinstance(file, bytes)]
    except RequestError as error:
        errors = [error]
    for error in errors:
        assert 400 <= json.loads(Reply.failure(error).body)["code"] < 500


@given(TYPES)
def test_the_bytes_decide_and_not_the_declared_type(content_type):
    assert parse(Part("body", IMAGE), headers={"content-type": content_type}).files == [IMAGE]


def test_the_body_outranks_the_query_which_outranks_a_header():
    header, query = {"x-top-k": "1"}, Part("top_k", b"2")
    assert parse(Part("body", IMAGE), headers=header).options == {"top_k": "1"}
    assert parse(query, Part("body", IMAGE), headers=header).options == {"top_k": "2"}
    assert parse(query, json_body({"image": "", "top_k": 3})).options == {"top_k": 3}


def test_limits_are_inclusive():
    assert len(parse(*[Part("data", IMAGE)] * 64).files) == 64
    with pytest.raises(TooLarge, match="65 images"):
        parse(*[Part("data", IMAGE)] * 65)
    assert parse(Part("body", bytes(2**20)), request_mib=1).files
    with pytest.raises(TooLarge, match="1 MiB"):
        parse(Part("body", bytes(2**20 + 1)), request_mib=1)


def test_deeply_nested_json_is_refused():
    with pytest.raises(BadRequest, match="not valid JSON"):
        parse(Part("body", b"[" * 100_000))
