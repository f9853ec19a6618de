"""A site's part in one run, from its registration on."""

from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from crossmix_client.data.catalog import UnknownDatasetError, find_dataset_directory
from crossmix_client.data.dataset import Dataset, InsufficientDiskError, open_dataset
from crossmix_client.data.split import DatasetSplit
from crossmix_client.privacy.data_profile import build_site_profile
from crossmix_client.privacy.erasure import ErasureList, open_without_erased
from crossmix_client.privacy.minimums import describe_small_site, resolve_run_policy
from crossmix_client.privacy.policy import Policy, RequestRejectedError
from crossmix_client.privacy.run_quota import RunQuota
from crossmix_client.runtime.resources import MemoryEstimate
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.state.secret import Secret
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.config.study import MAX_CLASSES
from crossmix_common.core.device import Device
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages.setup import RegisterRequest, RejectionCode, SiteManifest


class RunSession:
    """Prepares and splits the scans in `data`, and describes them in `manifest`.

    Args:
        exchange_key: A new X25519 private key, from which this registration's masks derive.
        quota: What the study's approval still allows in this run.
    """

    def __init__(
        self,
        home: SiteStateDirectory,
        data: Path,
        register_request: RegisterRequest,
        policy: Policy,
        exchange_key: bytes,
        quota: RunQuota,
    ) -> None:
        self.home, self.register_request, self.exchange_key = home, register_request, exchange_key
        self.secret = Secret(home.path)
        self.study = study = register_request.study
        self.policy = policy = resolve_run_policy(policy.adapt_to_study(study), register_request, home.path)
        self.quota, self.device = quota, Device.select_device()
        self._data = data
        self.memory = MemoryEstimate.from_study(study)
        self.memory.require_memory(1, self.device)
        try:
            dataset, self.forgotten = self._open_without_erased(study.preparation)
        except RequestRejectedError:
            raise
        except UnknownDatasetError as error:
            raise RequestRejectedError(RejectionCode.UNKNOWN_DATASET, str(error)) from None
        except InsufficientDiskError as error:
            raise RequestRejectedError(RejectionCode.TOO_LARGE, str(error)) from None
        except CrossmixError as error:
            raise RequestRejectedError(RejectionCode.NO_DATA, str(error)) from None
        self.split = split = DatasetSplit(
            dataset,
            study,
            self.secret,
            trains=policy.allows_training(home.name, study),
            min_patients_per_label=policy.min_patients_per_label,
        )
        if split.excluded_by_rule and not split.labels:
            rules = ", ".join(f"{count:,} by {rule}" for rule, count in split.excluded_by_rule.items())
            raise RequestRejectedError(
                RejectionCode.EMPTY_COHORT, f"The study's inclusion rules leave no scans. Excluded: {rules}."
            )
        if not 1 <= len(set(split.labels.values())) <= MAX_CLASSES:
            required = (
                ", ".join(study.classes)
                or f"1 to {MAX_CLASSES} classes of {policy.min_patients_per_label} patients or more"
            )
            raise RequestRejectedError(
                RejectionCode.NO_DATA,
                f"The study needs {required}, which {data} does not hold. See `crossmix site check`.",
            )
        training_patients = split.count_training_patients()
        refusal = describe_small_site(sum(training_patients.values()), policy)
        if refusal and training_patients and not quota.is_finished:
            raise RequestRejectedError(RejectionCode.TOO_FEW_PATIENTS, refusal)
        self.manifest = SiteManifest(
            run=register_request.run,
            study=study.digest,
            site=home.name,
            exchange_key=X25519PrivateKey.from_private_bytes(exchange_key).public_key().public_bytes_raw(),
            training=split.count_labels(split.training),
            training_patients=training_patients,
            held_out=split.count_labels(split.held_out),
            patients=len(split.group_by_patient(split.labels)),
            refused=split.count_rejections(),
            data=self.secret.derive_key("data", split.dataset.digest),
            min_sites=policy.min_sites,
            min_sum_patients=policy.min_sum_patients,
            profile=build_site_profile(split, policy),
            dp_sgd=policy.dp_sgd_terms,
        )

    def open_dataset(self, preparation: PreprocessingConfig) -> Dataset:
        """Prepare the study's scans. A compared model may need another `preparation` than the study's."""
        return self._open_without_erased(preparation)[0]

    def _open_without_erased(self, preparation: PreprocessingConfig) -> tuple[Dataset, ErasureList]:
        directory = find_dataset_directory(self._data, self.study.cohort.dataset)
        return open_without_erased(
            self.home, lambda erased: open_dataset(directory, self.home.cache, preparation, forgotten=erased)
        )
