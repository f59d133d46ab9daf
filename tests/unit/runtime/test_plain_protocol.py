"""Parsing raw bodies, forms, JSON with files and KServe v1."""

import base64
import json
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servekit.runtime import BadRequest, TooLarge
from servekit.runtime.protocols.plain import Part, parse_request
from servekit.runtime.protocols.replies import FileEncoder, ListEncoder, V1Encoder
from servekit.runtime.record import Limits
from tests.support import plain

IMAGE = plain("red")
TEXT = base64.b64encode(IMAGE).decode()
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
    assert (request.items, type(request.encoder)) == (files, ListEncoder)


@given(TYPES)
def test_the_bytes_decide_and_not_the_declared_type(content_type):
    assert parse(Part("body", IMAGE), headers={"content-type": content_type}).items == [IMAGE]


def test_the_body_outranks_the_query_which_outranks_a_header():
    header, query = {"x-top-k": "1"}, Part("top_k", b"2")
    assert parse(Part("body", IMAGE), headers=header).options == {"top_k": "1"}
    assert parse(query, Part("body", IMAGE), headers=header).options == {"top_k": "2"}
    assert parse(query, json_body({"image": "", "top_k": 3})).options == {"top_k": 3}


def test_limits_are_inclusive():
    assert len(parse(*[Part("data", IMAGE)] * 64).items) == 64
    with pytest.raises(TooLarge, match="65 images"):
        parse(*[Part("data", IMAGE)] * 65)
    assert parse(Part("body", bytes(2**20)), request_mib=1).items
    with pytest.raises(TooLarge, match="1 MiB"):
        parse(Part("body", bytes(2**20 + 1)), request_mib=1)


def test_deeply_nested_json_is_refused():
    with pytest.raises(BadRequest, match="not valid JSON"):
        parse(Part("body", b"[" * 100_000))


def test_any_mix_of_parts_keeps_the_order_sent():
    a, b, c, d, e = (plain((red, 0, 0)) for red in range(5))
    parts = {
        a: Part("data", b"data:image/png;base64," + base64.b64encode(a)),
        b: Part("data", b, "image/png"),
        c: Part("photo", b"DATA:;base64," + base64.b64encode(c)),
        d: Part("image", base64.encodebytes(d)),
        e: json_body({"image": base64.b64encode(e).decode()}),
    }
    for order in permutations(parts):
        assert parse(*(parts[file] for file in order)).items == list(order)


@pytest.mark.parametrize("content_type", ["", "text/plain", "application/json"])
@pytest.mark.parametrize(
    "body",
    [
        TEXT.encode(),
        f"\ufeff{TEXT}\r\n".encode(),
        TEXT.encode("utf-16"),
        base64.encodebytes(IMAGE),
        json.dumps(TEXT).encode(),
        *(json.dumps({key: TEXT}).encode() for key in ("data", "body", "file", "b64")),
        json.dumps({"data": {"b64": TEXT}}).encode(),
    ],
    ids=range(10),
)
def test_stock_torchserves_bodies_hold_one_file(body, content_type):
    for name in ("body", "data"):
        request = parse(Part(name, body), headers={"content-type": content_type})
        assert (request.items, type(request.encoder)) == ([IMAGE], FileEncoder)


def test_a_web_form_gets_back_the_plus_signs_of_its_base64():
    file = IMAGE + bytes(-len(IMAGE) % 3) + b"\xfb\xef\xbe"
    assert b"++" in (text := base64.b64encode(file))
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert parse(Part("data", text.replace(b"+", b" ")), headers=form).items == [file]


@pytest.mark.parametrize(
    "instance",
    [
        TEXT,
        {"b64": TEXT},
        {"data": TEXT, "target": 0},
        {"data": {"b64": TEXT}},
        {"image": {"b64": TEXT}},
        {"image_bytes": {"b64": TEXT}, "key": "1"},
        {"input_1": {"b64": TEXT}},
    ],
    ids=range(7),
)
def test_kserves_instances(instance):
    fields = {"instances": [instance] * 2, "signature_name": "a", "parameters": {"top_k": 2}}
    request = parse(json_body(fields))
    assert (request.items, request.options) == ([IMAGE] * 2, {"top_k": 2})
    assert isinstance(request.encoder, V1Encoder)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"instances": [TEXT, {"data": TEXT, "image": TEXT}]}, "Instance 2 must hold one file"),
        ({"instances": [{"b64": TEXT, "top_k": 1}]}, "Instance 1 has the option top_k"),
        ({"instances": {"b64": TEXT}}, "must be a list"),
        ({"data": TEXT, "file": TEXT}, "needs one of the keys"),
    ],
)
def test_json_that_could_be_misread_is_refused(fields, words):
    with pytest.raises(BadRequest, match=words):
        parse(json_body(fields))


def test_beside_an_image_the_key_data_is_an_option():
    assert parse(json_body({"image": TEXT, "data": "x"})).options == {"data": "x"}
