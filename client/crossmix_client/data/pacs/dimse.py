"""A DIMSE client: C-FIND for searches, and C-GET or C-MOVE for retrieval, under the study root."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from pydicom import Dataset, uid
from pynetdicom import AE, Association, build_context, build_role, evt

from crossmix_client.data.io.dicom.headers import CT_CLASSES
from crossmix_client.data.pacs.client import (
    INSTANCE_UID,
    MAX_RESULTS,
    SERIES_UID,
    STUDY_UID,
    TIMEOUT_S,
    UID_PATTERN,
    Attributes,
    InstanceWriter,
    PacsRequestError,
    QueryLevel,
    RemoteSeries,
    validate_results,
)
from crossmix_common.core.errors import CrossmixError

FIND_MODEL, MOVE_MODEL, GET_MODEL = (uid.UID(f"1.2.840.10008.5.1.4.1.2.2.{n}") for n in (1, 2, 3))
"""The Study Root Query/Retrieve Information Models."""

MAX_PDU_BYTES = 1 << 17
RETRIEVE_TIMEOUT_S = 600
"""Between two messages of a retrieval. A PACS need not report progress, and may read from slow storage."""

SUCCESS, CANCELED, PENDING = 0x0000, 0xFE00, (0xFF00, 0xFF01)
OUT_OF_RESOURCES, MOVE_DESTINATION_UNKNOWN, DATASET_MISMATCH = 0xA700, 0xA801, 0xA900

AUXILIARY_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
    uid.RawDataStorage,
    uid.UID("1.3.12.2.1107.5.9.1"),  # Siemens CSA Non-Image Storage
)
"""Dose screens and protocols, which scanners also file under Modality CT."""

LOSSLESS_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.RLELossless,
)
STORAGE_SYNTAXES = {
    **dict.fromkeys(CT_CLASSES, LOSSLESS_SYNTAXES),
    **dict.fromkeys(AUXILIARY_CLASSES, (*LOSSLESS_SYNTAXES, uid.JPEGBaseline8Bit)),
}
"""CT is accepted only in lossless syntaxes, so that negotiation can never degrade it."""


@dataclass
class _Retrieval:
    """The state of one C-GET or C-MOVE, which its C-STORE sub-operations update."""

    series: RemoteSeries
    stored_uids: set[str]
    write: InstanceWriter
    write_error: OSError | None = None


class DimseClient:
    """Opens an association for each request, so that one aborted request does not affect the next.

    Args:
        url: dicom://AE_TITLE@HOST:PORT of the PACS.
        ae_title: This machine's AE title, as the PACS knows it.
        move_address: HOST:PORT on which to receive C-MOVE's images. Without it, C-GET is used.
    """

    def __init__(self, url: str, *, ae_title: str, move_address: str | None = None) -> None:
        self._called_title, self._host, self._port = _parse_address(url, "URL", "dicom://AE_TITLE@HOST:PORT")
        self._name = f"{self._called_title} at {self._host}:{self._port}"
        self._retrieval: _Retrieval | None = None
        self._uses_move = move_address is not None
        try:
            AE(self._called_title)
            self._ae = AE(ae_title)
        except ValueError:
            raise CrossmixError(
                f"An AE title has 1 to 16 ASCII characters. Check {self._called_title!r} in "
                f"dicom://AE_TITLE@HOST:PORT, and --ae-title={ae_title!r}."
            ) from None
        self._ae.connection_timeout = self._ae.acse_timeout = TIMEOUT_S
        self._ae.dimse_timeout = self._ae.network_timeout = RETRIEVE_TIMEOUT_S
        self._ae.maximum_pdu_size = MAX_PDU_BYTES
        if move_address is not None:
            self._start_storage_server(move_address)

    def close(self) -> None:
        self._ae.shutdown()

    def search_attributes(
        self, level: QueryLevel, filters: Mapping[str, str], keywords: Sequence[str]
    ) -> list[Attributes]:
        keys = dict.fromkeys([STUDY_UID if level == "STUDY" else SERIES_UID, *keywords], "") | dict(filters)
        results: list[Attributes] = []
        with self._open_association(FIND_MODEL) as association:
            for status, match in association.send_c_find(_build_identifier(level, keys), FIND_MODEL):
                if status.get("Status") not in PENDING:
                    _check_status("C-FIND", status)
                elif len(results) > MAX_RESULTS:
                    break
                else:
                    results.append({key: str((match or Dataset()).get(key) or "").strip() for key in keys})
            validate_results(results)
        return results

    def retrieve_series(self, series: RemoteSeries, stored_uids: Set[str], write: InstanceWriter) -> None:
        if series.instance_count is not None and len(stored_uids) >= series.instance_count:
            return
        identifier = _build_identifier("SERIES", {STUDY_UID: series.study_uid, SERIES_UID: series.series_uid})
        self._retrieval = retrieval = _Retrieval(series, set(stored_uids), write)
        try:
            with self._open_association(MOVE_MODEL if self._uses_move else GET_MODEL) as association:
                *_, (status, _) = (
                    association.send_c_move(identifier, self._ae.ae_title, MOVE_MODEL)
                    if self._uses_move
                    else association.send_c_get(identifier, GET_MODEL)
                )
        finally:
            self._retrieval = None
        if retrieval.write_error:
            raise retrieval.write_error
        if status.get("Status") == MOVE_DESTINATION_UNKNOWN:
            raise CrossmixError(
                f"{self._name} has no C-MOVE destination {self._ae.ae_title!r}. "
                "Register --ae-title and the address of --move-to in the PACS."
            )
        _check_status("C-MOVE" if self._uses_move else "C-GET", status)
        if len(retrieval.stored_uids) < (sent_count := status.get("NumberOfCompletedSuboperations") or 0):
            raise PacsRequestError(
                f"The PACS sent {sent_count:,} instances, and {len(retrieval.stored_uids):,} are here. Check "
                f"that it has the address of --move-to for --ae-title={self._ae.ae_title!r}."
            )

    @contextmanager
    def _open_association(self, model: uid.UID) -> Iterator[Association]:
        # The acceptor picks one transfer syntax for a context, so each syntax has a context of its own.
        storage = STORAGE_SYNTAXES if model == GET_MODEL else {}
        contexts = [build_context(name, syntax) for name, syntaxes in storage.items() for syntax in syntaxes]
        association = self._ae.associate(
            self._host,
            self._port,
            [build_context(model), *contexts],
            self._called_title,
            max_pdu=self._ae.maximum_pdu_size,
            ext_neg=[build_role(name, scp_role=True) for name in storage],
            evt_handlers=[(evt.EVT_C_STORE, self._store_instance)],
        )
        try:
            self._check_association(association, model)
            yield association
            association.release()
        finally:
            if association.is_established:
                association.abort()

    def _check_association(self, association: Association, model: uid.UID) -> None:
        if association.is_rejected:
            raise CrossmixError(
                f"{self._name} rejects the association. Check its AE title, and that it allows "
                f"--ae-title={self._ae.ae_title!r} from this machine."
            )
        if any(context.abstract_syntax == model for context in association.rejected_contexts):
            hint = (
                "Use C-MOVE, with --move-to." if model == GET_MODEL else "Ask its administrator to allow it."
            )
            raise CrossmixError(f"{self._name} does not offer {model.name}. {hint}")
        if not association.is_established:
            raise CrossmixError(
                f"{self._name} cannot be reached. Check the address and the firewall, "
                "then run this again to resume."
            )

    def _start_storage_server(self, move_address: str) -> None:
        _, host, port = _parse_address(f"//{move_address}", "--move-to", "HOST:PORT")
        for name, syntaxes in STORAGE_SYNTAXES.items():
            self._ae.add_supported_context(name, list(syntaxes))
        self._ae.require_called_aet = True
        try:
            self._ae.start_server(
                (host, port), block=False, evt_handlers=[(evt.EVT_C_STORE, self._store_instance)]
            )
        except OSError as error:
            raise CrossmixError(
                f"Cannot listen on --move-to={move_address} ({error.strerror}). "
                "Give an address of this machine, and a free port."
            ) from None

    def _store_instance(self, event: evt.Event) -> int:
        """Handle a C-STORE. Only instances of the series that is being retrieved are accepted."""
        retrieval, instance_uid = self._retrieval, str(event.dataset.get(INSTANCE_UID))
        if (
            retrieval is None
            or not UID_PATTERN.fullmatch(instance_uid)
            or event.dataset.get(STUDY_UID) != retrieval.series.study_uid
            or event.dataset.get(SERIES_UID) != retrieval.series.series_uid
        ):
            return DATASET_MISMATCH
        if instance_uid not in retrieval.stored_uids:
            try:
                retrieval.write(instance_uid, event.encoded_dataset())
            except OSError as error:
                retrieval.write_error = error
                return OUT_OF_RESOURCES
            retrieval.stored_uids.add(instance_uid)
        return SUCCESS


def _parse_address(text: str, parameter: str, expected: str) -> tuple[str, str, int]:
    """Return the AE title, which may be empty, the host and the port."""
    try:
        address = urlsplit(text)
        if address.hostname and address.port:
            return unquote(address.username or ""), address.hostname, address.port
    except ValueError:
        pass
    raise CrossmixError(f"{parameter}={text.removeprefix('//')!r} is not an address. Write {expected}.")


def _build_identifier(level: QueryLevel, keys: Mapping[str, str]) -> Dataset:
    identifier = Dataset()
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in {"QueryRetrieveLevel": level, **keys}.items():
        setattr(identifier, keyword, value)
    return identifier


def _check_status(operation: str, status: Dataset) -> None:
    if "Status" not in status:
        raise PacsRequestError(
            f"The PACS aborted {operation}, or it timed out. Check that the PACS allows it for --ae-title."
        )
    if status.Status == CANCELED:
        raise PacsRequestError(
            f"The PACS truncated its {operation} results. Raise its limit, or list each series_uid."
        )
    failed_count = status.get("NumberOfFailedSuboperations") or 0
    if status.Status != SUCCESS or failed_count:
        failures = f", with {failed_count:,} instances not sent" if failed_count else ""
        raise PacsRequestError(
            f"The PACS ended {operation} with status 0x{status.Status:04X}{failures}. Its log has the cause."
        )
