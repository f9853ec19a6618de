import pytest

from crossmix_client.privacy.policy import POLICY_FILE, edit_policy, read_policy
from crossmix_common.config import migrations
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.schema import nest_keys


@pytest.mark.parametrize(("former", "current"), migrations.RENAMED_STUDY_KEYS.items())
def test_a_former_study_key_is_an_error_that_names_the_current_one(former, current):
    with pytest.raises(CrossmixError, match=f"'{former}' is now called '{current}'"):
        StudyConfig.from_preset(**nest_keys({former: 1}))


@pytest.mark.parametrize(("former", "current"), migrations.RENAMED_POLICY_KEYS.items())
def test_a_former_policy_key_keeps_its_value_and_comment(tmp_path, former, current):
    path = tmp_path / POLICY_FILE
    path.write_text(f"version = 1\n# Agreed with the ethics board.\n{former} = 7\n")
    assert getattr(read_policy(tmp_path), current) == 7
    edit_policy(tmp_path, epsilon=4.0)
    assert f"# Agreed with the ethics board.\n{current} = 7\n" in path.read_text()


def test_a_policy_with_both_names_of_a_key_is_ambiguous(tmp_path):
    (tmp_path / POLICY_FILE).write_text("least_patients = 50\nmin_patients = 5\n")
    with pytest.raises(CrossmixError, match="both min_patients and its former name least_patients"):
        read_policy(tmp_path)


def test_every_setting_of_a_first_release_table_has_a_former_value():
    """Otherwise a stored run would resume with today's default, and lose its digest."""
    settings = StudyConfig.from_preset().flatten_settings()
    former = migrations.get_former_defaults("cpu", 1)
    former_tables = {key.rpartition(".")[0] for key in former} - {""}
    assert {key for key in settings if key.rpartition(".")[0] in former_tables} <= former.keys()
