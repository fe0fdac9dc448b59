import pytest

from latentstore.storage.redaction import redact


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("read https://me:p@ss@host/a@b: gone", "read https://host/a@b: gone"),
        ("https://token@host/a", "https://host/a"),
        ("s3://KEY:se/cr+et@bucket/a", "s3://bucket/a"),
        ("url='https://host/a.mp4?X-Amz-Signature=1&b=2', 403", "url='https://host/a.mp4', 403"),
        ("https://a/b?x=1: bad, and az://c/d?sv=1&sig=2.", "https://a/b: bad, and az://c/d."),
    ],
)
def test_secrets_are_removed(text, clean):
    assert redact(text) == clean


@pytest.mark.parametrize(
    "text",
    ["s3://bucket/what?.mp4", "http://host:9000/me@2x.png", "abfs://box@account/a", "zip://a::s3://b/c@d", "why? a@b"],
)
def test_other_text_is_kept(text):
    assert redact(text) == text
