import pytest

from crossmix_client.privacy.audit_log import LOG_FILE, append_entry, iter_verified_entries
from crossmix_common.core.errors import CrossmixError


def write(home, count=4):
    for number in range(count):
        append_entry(home, run=None, kind="Update", body=bytes(number), detail={})
    return (home / LOG_FILE).read_bytes().splitlines(keepends=True)


def read_sizes(home):
    return [entry.bytes for entry, _ in iter_verified_entries(home)]


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: lines[1:],
        lambda lines: lines[:-1],
        lambda lines: [],
        lambda lines: [lines[0], lines[2], lines[1], lines[3]],
        lambda lines: [lines[0].replace(b"Update", b"Offers"), *lines[1:]],
        lambda lines: [*lines[:-1], lines[-1].replace(b"Update", b"Offers")],
        lambda lines: [lines[0], b"junk\n", *lines[1:]],
    ],
)
def test_a_change_shows_and_writing_on_does_not_hide_it(tmp_path, change):
    (tmp_path / LOG_FILE).write_bytes(b"".join(change(write(tmp_path))))
    for _ in range(2):
        with pytest.raises(CrossmixError):
            read_sizes(tmp_path)
        write(tmp_path)


def test_a_line_torn_by_a_crash_is_not_a_change(tmp_path):
    lines = write(tmp_path, 3)
    (tmp_path / LOG_FILE).write_bytes(b"".join(lines) + lines[0][:50])
    assert read_sizes(tmp_path) == [0, 1, 2]
    write(tmp_path, 2)
    assert read_sizes(tmp_path) == [0, 1, 2, 0, 1]
