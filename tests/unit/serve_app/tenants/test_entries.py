"""The tenants file, as people write it and as they get it wrong."""

import hashlib

import pytest

from replica.errors import SetupError
from serve_app.tenants.entries import MAX_FILE_BYTES, parse_tenants, read_file

A, B = (hashlib.sha256(key).hexdigest() for key in (b"a", b"b"))
CLEAN = f"""\
- name: Équipe recherche
  key_sha256: [{A}, {B}]
  weight: 2
  tokens_per_minute: 1000000
  max_concurrent: 4
  models: [m]
  cache_group: shared
"""


def test_every_field_is_read():
    tenants = parse_tenants(CLEAN.encode(), "f")
    assert [*tenants] == [bytes.fromhex(A), bytes.fromhex(B)]
    (tenant,) = set(tenants.values())
    assert (tenant.name, tenant.share.weight, tenant.models) == ("Équipe recherche", 2, {"m"})
    assert (tenant.limits, tenant.group) == ((1_000_000, 4), "group shared")


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(A, A.upper()).replace("[m]", "m").encode(),
        CLEAN.replace("1000000", "1e6").replace("max_concurrent", "max-concurrent").encode(),
        CLEAN.replace("1000000", "1,000,000").replace("weight: 2", 'weight: "2.0"').encode(),
        CLEAN.replace("  weight: 2", "  <<: {weight: 2, max_concurrent: 9}").encode(),
    ],
    ids=["windows", "mark", "upper case", "exponent", "commas", "merged"],
)
def test_other_spellings_give_the_same(raw):
    assert parse_tenants(raw, "f") == parse_tenants(CLEAN.encode(), "f")


def test_a_group_with_a_tenants_name_is_not_that_tenants_cache():
    text = f"[{{name: a, key_sha256: {A}}}, {{name: b, key_sha256: {B}, cache_group: a}}]"
    assert len({tenant.group for tenant in parse_tenants(text.encode(), "f").values()}) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must be a list"),
        (f"name: a\nkey_sha256: {A}", "must be a list"),
        ("- a", "entry 1: it must have a name"),
        ("- name: a", "key_sha256: Field required"),
        ("- {name: a, key_sha256: sk-secret}", "not the key itself"),
        ("- {name: a, key: sk-secret}", "unknown field key"),
        (f"- {{name: no, key_sha256: {A}}}", "name: .* quotes"),
        (f'- {{name: "a\\nb", key_sha256: {A}}}', "printable"),
        (f"- {{name: operator, key_sha256: {A}}}", "api_key"),
        (f"- {{name: a, key_sha256: {A}, wieght: 2}}", "did you mean weight"),
        (f"- {{name: a, key_sha256: {A}, weight: 0}}", "weight"),
        (f"- {{name: a, key_sha256: {A}, weight: .nan}}", "weight"),
        (f"- {{name: a, key_sha256: {A}, max_concurrent: yes}}", "max_concurrent: .* number"),
        (f"- {{name: a, key_sha256: {A}, models: }}", "models is blank"),
        (f"- {{name: a, key_sha256: {A}}}\n- {{name: a, key_sha256: {B}}}", "entry 2: a .* twice"),
        (f"- {{name: a, key_sha256: {A}}}\n- {{name: b, key_sha256: {A}}}", "also that of a"),
        (f"- name: a\n  key_sha256: {A}\n  name: b\n  key_sha256: {B}", "line 3: .* twice"),
    ],
)
def test_a_mistake_is_named_and_a_pasted_key_is_not_repeated(text, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        parse_tenants(text.encode(), "f")
    assert "sk-secret" not in str(refusal.value)


def test_a_file_of_comments_has_no_tenants_and_the_operators_key_is_no_tenants():
    assert parse_tenants(b"# - name: a\n", "f") == {}
    with pytest.raises(SetupError, match="api_key"):
        parse_tenants(CLEAN.encode(), "f", taken=[bytes.fromhex(B)])


def test_a_file_past_the_limit_is_refused_unparsed(tmp_path):
    (path := tmp_path / "large").write_bytes(b" " * (MAX_FILE_BYTES + 1))
    with pytest.raises(SetupError, match="bytes at most"):
        read_file(str(path))
