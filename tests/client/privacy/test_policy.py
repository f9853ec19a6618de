from crossmix_client.privacy.policy import POLICY_FILE, Policy, edit_policy, read_policy


def test_the_written_policy_is_the_default_and_keeps_its_comments(tmp_path):
    assert read_policy(tmp_path) == Policy()
    edit_policy(tmp_path, min_sites=2)
    assert read_policy(tmp_path).min_sites == 2
    assert "# The minimum number of sites" in (tmp_path / POLICY_FILE).read_text()
