from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given, settings
from hypothesis import strategies as st

from latentstore.storage.s3.signing import Keys, Signer


@settings(max_examples=25)
@given(
    st.text("aZ9/ +%?#~*é顔", min_size=1),
    st.sampled_from([None, "a/token+="]),
    st.integers(0, 2**40),
    st.integers(0, 2**32),
)
def test_signatures_equal_botocores_also_across_midnight(key, token, first, start):
    signer = Signer("127.0.0.1:9", "eu-west-3", Keys("access", "se/cret", token))
    auth = S3SigV4Auth(Credentials("access", "se/cret", token), "s3", "eu-west-3")
    path = f"/bucket/{quote(key)}"
    dates = set()
    for now in (start, start + 0.5, start + 86_400):
        line, *lines = signer.request(path, first, first + 9, now).decode().removesuffix("\r\n\r\n").split("\r\n")
        headers = dict(header.split(":", 1) for header in lines)
        ours = headers.pop("authorization")
        request = AWSRequest("GET", f"http://127.0.0.1:9{path}", headers)
        request.context["timestamp"] = headers["x-amz-date"]
        signature = auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
        names = auth.signed_headers(auth.headers_to_sign(request))
        assert (
            ours == f"AWS4-HMAC-SHA256 Credential={auth.scope(request)}, SignedHeaders={names}, Signature={signature}"
        )
        assert (line, headers.get("x-amz-security-token")) == (f"GET {path} HTTP/1.1", token)
        dates.add(headers["x-amz-date"])
    assert len(dates) == 2
