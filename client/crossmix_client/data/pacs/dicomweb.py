"""A DICOMweb client: QIDO-RS for searches, and WADO-RS for retrieval."""

import json
import os
import ssl
import time
from collections.abc import Mapping, Sequence, Set
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any

import httpx
import tenacity
from pydicom.datadict import keyword_dict

from crossmix_client.data.io.dicom.headers import MAX_INFLATED_BYTES
from crossmix_client.data.pacs.client import (
    INSTANCE_UID,
    SERIES_UID,
    STUDY_UID,
    TIMEOUT_S,
    Attributes,
    InstanceWriter,
    PacsRequestError,
    QueryLevel,
    RemoteSeries,
    validate_results,
)
from crossmix_client.data.parallel import map_parallel
from crossmix_common.core.errors import CrossmixError

PAGE_SIZE = 200
MAX_JSON_BYTES = 1 << 26
MAX_ATTEMPTS = 5
MAX_RETRY_AFTER_S = 600
PREAMBLE_BYTES = 128
_ACCEPT_JSON = "application/dicom+json"
_ACCEPT_AS_STORED = 'multipart/related; type="application/dicom"; transfer-syntax=*'
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_BACKOFF = tenacity.wait_exponential(0.25, exp_base=3)


class _TransientError(PacsRequestError):
    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class DicomWebClient:
    """Reads its credentials from the environment, which `ps` does not show to other users.

    Args:
        url: The DICOMweb root.
        ca_file: The certificate of a private authority, in place of the system's.
        proxy: The URL of an HTTP proxy. HTTPS_PROXY is ignored: it is the route to the coordinator.
    """

    def __init__(self, url: str, *, ca_file: Path | None = None, proxy: str | None = None) -> None:
        if not (address := _parse_http_url(url)):
            raise CrossmixError(
                "URL is not a PACS address. Give the DICOMweb root, such as "
                "https://pacs.example.org/dicom-web, or dicom://AE_TITLE@HOST:PORT."
            )
        if proxy and not _parse_http_url(proxy):
            raise CrossmixError("--proxy is not a URL. Give one such as http://proxy.example.org:3128.")
        self.url = address.copy_with(username=None, password=None, query=None)
        self._route = " through --proxy" if proxy else ""
        user, token = os.environ.get("CROSSMIX_PACS_USER"), os.environ.get("CROSSMIX_PACS_TOKEN", "").strip()
        self._client = httpx.Client(
            base_url=address,
            auth=(user, os.environ.get("CROSSMIX_PACS_PASSWORD", "")) if user else None,
            headers={"Authorization": f"Bearer {token}"} if token else None,
            verify=ssl.create_default_context(cafile=ca_file),
            timeout=TIMEOUT_S,
            proxy=proxy or None,
            trust_env=False,
        )

    def close(self) -> None:
        self._client.close()

    def search_attributes(
        self, level: QueryLevel, filters: Mapping[str, str], keywords: Sequence[str]
    ) -> list[Attributes]:
        if level == "STUDY":
            return self._search_pages("studies", STUDY_UID, filters, keywords)
        series_filters = dict(filters)
        study_uid = series_filters.pop(STUDY_UID, None)
        path = f"studies/{study_uid}/series" if study_uid else "series"
        results = self._search_pages(path, SERIES_UID, series_filters, keywords)
        return [result | {STUDY_UID: study_uid} for result in results] if study_uid else results

    def retrieve_series(self, series: RemoteSeries, stored_uids: Set[str], write: InstanceWriter) -> None:
        path = f"studies/{series.study_uid}/series/{series.series_uid}"
        missing_uids = sorted(self._list_instances(path, series.instance_count) - stored_uids)
        list(
            map_parallel(lambda uid: write(uid, self._get_instance(f"{path}/instances/{uid}")), missing_uids)
        )

    def _list_instances(self, series_path: str, instance_count: int | None) -> set[str]:
        """A server may truncate a search silently. Its limit does not apply to the series' metadata."""
        instances = self._search_pages(f"{series_path}/instances", INSTANCE_UID, {}, ())
        if instance_count is None or len(instances) < instance_count:
            instances += self._get_attributes(f"{series_path}/metadata", [INSTANCE_UID])[1]
            validate_results(instances)
        return {instance[INSTANCE_UID] for instance in instances}

    def _search_pages(
        self, path: str, uid_keyword: str, filters: Mapping[str, str], keywords: Sequence[str]
    ) -> list[Attributes]:
        """A server may send short pages, so only a page without a new `uid_keyword` ends the search."""
        keywords = list(dict.fromkeys([uid_keyword, *filters, *keywords]))
        # One parameter for each field: Orthanc ignores a list whose commas are percent-encoded.
        query = {**filters, "includefield": list(map(_format_tag, keywords)), "limit": PAGE_SIZE}
        results: list[Attributes] = []
        by_uid: dict[str, Attributes] = {}
        while True:
            response, page = self._get_attributes(path, keywords, query | {"offset": len(results)})
            results += page
            validate_results(results)
            if all(result[uid_keyword] in by_uid for result in page):
                if page and "additional results" in response.headers.get("Warning", ""):
                    raise PacsRequestError("The PACS truncates its results and cannot page. Raise its limit.")
                return list(by_uid.values())
            by_uid |= {result[uid_keyword]: result for result in page}

    def _get_attributes(
        self, path: str, keywords: Sequence[str], query: Mapping[str, Any] | None = None
    ) -> tuple[httpx.Response, list[Attributes]]:
        response, content = self._get_with_retries(path, _ACCEPT_JSON, MAX_JSON_BYTES, query)
        try:
            items = json.loads(content or b"[]")
            return response, [{keyword: _read_value(item, keyword) for keyword in keywords} for item in items]
        except (ValueError, AttributeError, TypeError, LookupError, RecursionError):
            raise CrossmixError(f"{self.url} does not respond with DICOM JSON. Check the address.") from None

    def _get_instance(self, path: str) -> bytes:
        response, content = self._get_with_retries(path, _ACCEPT_AS_STORED, MAX_INFLATED_BYTES)
        header = Message()
        header["Content-Type"] = response.headers.get("Content-Type", "")
        start, end = 0, len(content)
        if boundary := header.get_boundary():
            start, end = content.find(b"\r\n\r\n") + 4, content.rfind(f"\r\n--{boundary}--".encode())
        if end < start or not content.startswith(b"DICM", start + PREAMBLE_BYTES):
            raise PacsRequestError("The PACS did not send a complete DICOM file.")
        return bytes(memoryview(content)[start:end])

    def _get_with_retries(
        self, path: str, accept: str, max_bytes: int, query: Mapping[str, Any] | None = None
    ) -> tuple[httpx.Response, bytearray]:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((httpx.RequestError, _TransientError)),
            stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
            wait=_compute_retry_delay_s,
            reraise=True,
        )
        try:
            return retrying(self._get_once, path, accept, max_bytes, query)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            hint = (
                "Give its authority's certificate with --ca-file."
                if "CERTIFICATE" in str(error)
                else "Check the address, the firewall and --proxy, then run this again to resume."
            )
            raise CrossmixError(f"{self.url} cannot be reached{self._route} ({error}). {hint}") from None
        except httpx.RequestError as error:
            raise PacsRequestError(f"The connection to the PACS keeps failing ({error}).") from None

    def _get_once(
        self, path: str, accept: str, max_bytes: int, query: Mapping[str, Any] | None
    ) -> tuple[httpx.Response, bytearray]:
        with self._client.stream("GET", path, params=query, headers={"Accept": accept}) as response:
            self._check_status(path, response)
            content = bytearray()
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > max_bytes:
                    raise PacsRequestError(f"The PACS sent over {max_bytes >> 20:,} MiB in one response.")
        return response, content

    def _check_status(self, path: str, response: httpx.Response) -> None:
        status = f"{response.status_code} {response.reason_phrase}"
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise CrossmixError(
                f"{self.url} responds {status}. Set CROSSMIX_PACS_USER and CROSSMIX_PACS_PASSWORD, "
                "or CROSSMIX_PACS_TOKEN."
            )
        if response.is_redirect or (path == "studies" and response.status_code == httpx.codes.NOT_FOUND):
            raise CrossmixError(f"{self.url} responds {status}. Give the PACS's DICOMweb root address.")
        if response.status_code in _TRANSIENT_STATUSES:
            retry_after_s = _parse_retry_after_s(response.headers.get("Retry-After", ""))
            if retry_after_s > MAX_RETRY_AFTER_S:
                raise CrossmixError(
                    f"{self.url} responds {status} with Retry-After={retry_after_s:,.0f} s. "
                    "Run this again after that time to resume."
                )
            raise _TransientError(f"The PACS responds {status}.", retry_after_s)
        if not response.is_success:
            raise PacsRequestError(f"The PACS responds {status}.")


def _parse_http_url(text: str) -> httpx.URL | None:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return None
    return url if url.scheme in ("http", "https") and url.host else None


def _parse_retry_after_s(header: str) -> float:
    """The header holds seconds or an HTTP date. Anything else counts as absent."""
    if header.isdecimal():
        return float(header)
    return mktime_tz(date) - time.time() if (date := parsedate_tz(header)) else 0


def _compute_retry_delay_s(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_BACKOFF(state), error.retry_after_s if isinstance(error, _TransientError) else 0)


def _format_tag(keyword: str) -> str:
    return f"{keyword_dict[keyword]:08X}"


def _read_value(item: Any, keyword: str) -> str:
    return str((item.get(_format_tag(keyword), {}).get("Value") or [""])[0] or "").strip()
