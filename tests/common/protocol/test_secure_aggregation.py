import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from crossmix_common.protocol.messages import InvalidMessageError
from crossmix_common.protocol.secure_aggregation import (
    CHUNK_WORDS,
    MaskMismatchError,
    PairwiseMasker,
    ValueOutOfRangeError,
    get_masked_size,
    sum_masked_words,
    unmask_sum,
)


def build_maskers(count, setup_digests=None):
    private = {f"site{n}": X25519PrivateKey.generate() for n in range(count)}
    public = {name: key.public_key().public_bytes_raw() for name, key in private.items()}
    setup_digests = setup_digests or [b"setup"] * count
    return {
        name: PairwiseMasker(name, key, public, setup_digest)
        for (name, key), setup_digest in zip(private.items(), setup_digests, strict=True)
    }


@given(
    st.integers(1, 6), st.sampled_from([0, 1, 7, CHUNK_WORDS - 4, 2 * CHUNK_WORDS + 3]), st.integers(0, 99)
)
def test_masks_cancel(count, size, seed):
    values = np.random.default_rng(seed).uniform(-300, 300, (count, size)).astype(np.float32)
    maskers = build_maskers(count)
    total = unmask_sum(
        [site.mask_values(row, maskers, b"q") for site, row in zip(maskers.values(), values, strict=True)]
    )
    np.testing.assert_allclose(total, values.sum(0, dtype=float), rtol=0, atol=count * 2.0**-21)


@given(st.integers(1, 6), st.sampled_from([0, 3, CHUNK_WORDS + 1]), st.integers(0, 99))
def test_masks_of_16_bit_words_cancel_and_hide_the_values(count, size, seed):
    values, maskers = (
        np.random.default_rng(seed).integers(-5000, 5000, (count, size), np.int16),
        build_maskers(count),
    )
    masked = [
        site.mask_values(row, maskers, b"q") for site, row in zip(maskers.values(), values, strict=True)
    ]
    assert len(masked[0]) == get_masked_size(size, word_bytes=2)
    np.testing.assert_array_equal(sum_masked_words(masked, 2), values.sum(0))
    if count > 1:
        assert size < CHUNK_WORDS or np.frombuffer(masked[0], "<i2").std() > 18_000  # uniform: 18,919
        with pytest.raises(MaskMismatchError):
            sum_masked_words(masked[1:], 2)


def test_one_update_looks_like_noise_and_masks_never_repeat():
    maskers, zeros = build_maskers(3), np.zeros(3 * CHUNK_WORDS)
    words = np.frombuffer(
        b"".join(maskers["site0"].mask_values(zeros, maskers, q) for q in (b"1", b"2")), "<u4"
    )
    assert abs(words.mean() / 2**32 - 0.5) < 0.01
    assert len(np.unique(words)) > 0.999 * len(words)


@pytest.mark.parametrize("flaw", ["context", "setup", "missing"])
def test_a_sum_that_does_not_match_is_rejected(flaw):
    maskers = build_maskers(3, [b"a", b"a", b"b" if flaw == "setup" else b"a"])
    contexts = [b"q", b"q", b"other" if flaw == "context" else b"q"]
    masked = [
        site.mask_values(np.ones(4), maskers, q) for site, q in zip(maskers.values(), contexts, strict=True)
    ]
    with pytest.raises(MaskMismatchError):
        unmask_sum(masked[:2] if flaw == "missing" else masked)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 683, -683])
def test_overflow_is_an_error(value):
    maskers = build_maskers(3)
    with pytest.raises(ValueOutOfRangeError):
        maskers["site0"].mask_values(np.array([0, value], np.float32), maskers, b"q")


def test_the_largest_allowed_values_do_not_wrap():
    maskers = build_maskers(3)
    assert (
        unmask_sum([site.mask_values(np.array([682.5]), maskers, b"q") for site in maskers.values()])
        == 2047.5
    )


def test_only_the_receiver_decrypts_a_payload():
    a, b, c = build_maskers(3).values()
    ciphertext = a.encrypt("site1", b"partners")
    assert b"partners" not in ciphertext
    assert b.decrypt("site0", ciphertext) == b"partners"
    for receiver, sender, payload in (
        (c, "site0", ciphertext),
        (a, "site1", ciphertext),
        (b, "site0", ciphertext[:-1]),
        (b, "x", b""),
    ):
        with pytest.raises(InvalidMessageError):
            receiver.decrypt(sender, payload)
