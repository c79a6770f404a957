"""What a failed S3 request means: whether trying again can help, and what to tell the user."""

import http.client
from dataclasses import dataclass

import urllib3
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from dcheckpoint.storage.faults import describe

_BROKEN = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.CredentialRetrievalError,
    ResponseParserError,
    http.client.HTTPException,
    urllib3.exceptions.HTTPError,
    OSError,
)
_PASSING_STATUS = {200, 408, 429, 499, 500, 502, 503, 504}  # Complete and Copy can fail inside a 200
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted"}
_BAD_CREDENTIALS = {
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
    # The reply to a HEAD has no body, so its status is all that it says of the codes above.
    "400",
    "401",
    "403",
}
_NO_CREDENTIALS = (boto.NoCredentialsError, boto.CredentialRetrievalError, boto.TokenRetrievalError, boto.SSOError)
_CHECK = "check the credentials in storage_options or the AWS settings"
_ADVICE = {
    "NoSuchBucket": "the bucket does not exist: create it, or check its name and the endpoint",
    "AccessDenied": f"{_CHECK}, and what they are allowed to do",
    "NoSuchUpload": "something else aborted the upload",
} | dict.fromkeys(_BAD_CREDENTIALS, _CHECK)


@dataclass(frozen=True)
class Fault:
    cause: str
    """In words, which may still hold a credential."""
    code: str = ""
    """The server's error code, if it answered."""
    passing: bool = False
    """Whether the same request may work later."""
    denied: bool = False
    """Whether other credentials might be allowed what these were not."""
    bad_credentials: bool = False
    """Whether the credentials are absent, expired or unknown to the server."""


def judge(error: Exception) -> Fault:
    """Say what kind of fault a request's error is."""
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        details = error.response.get("Error", {})
        code = details.get("Code") or str(status)
        cause = f"{code} (HTTP {status}): {(details.get('Message') or '')[:300]}".rstrip(".: ")
        return Fault(
            cause + (f"; {_ADVICE[code]}" if code in _ADVICE else ""),
            code,
            passing=status in _PASSING_STATUS or code in _PASSING_CODES,
            denied=status in (401, 403),
            bad_credentials=code in _BAD_CREDENTIALS,
        )
    if isinstance(error, boto.NoCredentialsError):
        advice = "set the AWS settings, or give storage_options a key and secret, or anon=True"
        return Fault(f"found no credentials: {advice}", bad_credentials=True)
    cause = describe(error)
    if "Invalid header value" in cause:  # which it goes on to quote
        return Fault(f"a credential or an option holds a line break: {_CHECK}", bad_credentials=True)
    if isinstance(error, boto.ReadTimeoutError | TimeoutError) or "timed out" in repr(error.__context__):
        cause = f"the transfer stalled ({cause})"
    wrong_tls = "CERTIFICATE_VERIFY_FAILED" in cause or "WRONG_VERSION_NUMBER" in cause
    # botocore raises a plain RuntimeError when it renews credentials and gets expired ones.
    unusable = isinstance(error, _NO_CREDENTIALS) or "credentials are still expired" in cause
    return Fault(cause, passing=isinstance(error, _BROKEN) and not wrong_tls, bad_credentials=unusable)
