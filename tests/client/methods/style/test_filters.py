from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from crossmix_client.data.preprocessing.resampling import resample_volume
from crossmix_client.data.preprocessing.spectrum import measure_spectrum
from crossmix_client.data.volume import Volume
from crossmix_client.methods.exchanges.styles import (
    RADIUS,
    clip_style_coefficients,
    reconstruct_style,
    shrink_coefficients,
)
from crossmix_client.methods.style.filters import StyleFilter
from crossmix_client.methods.style.lung_surface import add_wall_bleed, trim_mask
from crossmix_client.methods.style.spectrum import BANDS, CENTRE, SCALE, compute_log_gain, measure_styles
from crossmix_client.methods.style.strength import compute_extent
from crossmix_lab.synthetic import cohort

SHAPE = (16, 48, 48)


def build_exact_filter(log_gain):
    return StyleFilter.draw_random(log_gain, np.random.default_rng(0), strength=0)


def sample_texture(seed, blur):
    noise = np.random.default_rng(seed).normal(0, 200, (4, *SHAPE))
    return torch.from_numpy(ndimage.gaussian_filter(noise, (0, blur, blur, blur), mode="wrap") - 800).float()


def test_no_change_of_style_changes_nothing():
    scans = sample_texture(0, 0.5)
    torch.testing.assert_close(
        build_exact_filter(np.zeros((4, *BANDS))).apply_to(scans), scans, atol=0.01, rtol=0
    )


def test_styles_measured_on_other_patients_turn_one_scanner_into_another():
    gain = measure_styles(sample_texture(1, 0.7)).mean(0) - measure_styles(sample_texture(2, 0.3)).mean(0)
    sharp, soft = sample_texture(3, 0.3), sample_texture(3, 0.7)
    restyled = build_exact_filter(np.stack([gain] * 4)).apply_to(sharp)
    assert (restyled - soft).std() < (sharp - soft).std() / 8


def test_a_lesion_keeps_its_place_and_density():
    scans = torch.full((1, *SHAPE), -850.0)
    scans[0, 4:12, 8:20, 26:40] = -500
    gain = 0.3 * SCALE[None]
    for restyled in (build_exact_filter(sign * gain).apply_to(scans)[0] for sign in (1, -1)):
        assert restyled[6:10, 11:17, 29:37].mean() == pytest.approx(-500, abs=35)
        assert restyled[:, 28:].mean() == pytest.approx(-850, abs=10)


def test_noise_has_the_strength_that_was_drawn():
    rendering = replace(build_exact_filter(np.zeros((4, *BANDS))), noise_hu=np.array([0, 10, 30, 60.0]))
    spread = rendering.apply_to(torch.zeros(4, *SHAPE)).std((1, 2, 3))
    assert spread.tolist() == pytest.approx([0, 10, 30, 60], rel=0.1, abs=0.01)


def test_no_patient_moves_the_shared_style_past_the_clip():
    for style in np.random.default_rng(0).normal(0, 100, (20, *BANDS)):
        assert np.linalg.norm(clip_style_coefficients(style)) <= RADIUS + 1e-9
    np.testing.assert_allclose(
        reconstruct_style(clip_style_coefficients(CENTRE + SCALE / 2)), CENTRE + SCALE / 2, atol=0.15
    )


def compute_shared_style(styles):
    return reconstruct_style(np.mean([clip_style_coefficients(style) for style in styles], axis=0))


def test_a_chest_restyled_to_its_own_sites_shared_style_keeps_its_densities():
    rng, scanner = np.random.default_rng(0), cohort.SITES["site5"].scanner
    scans = torch.from_numpy(np.stack([cohort.sample_scan(rng, "covid", scanner) for _ in range(4)])).float()
    styles = measure_styles(scans)
    assert (
        build_exact_filter(compute_log_gain(styles, compute_shared_style(styles))).apply_to(scans) - scans
    ).std() < 10


def test_bleeding_changes_only_the_lung_near_the_wall():
    scans, mask = sample_texture(0, 0.5), torch.zeros(4, *SHAPE, dtype=torch.uint8)
    mask[:, 2:14, 8:40, 8:40] = 255
    change = (add_wall_bleed(scans, mask, np.random.default_rng(0)) - scans).abs()
    assert change[:, 6:10, 14:34, 14:34].max() < 0.01
    assert change[:, 2, 14:34, 14:34].mean() > 30
    torch.testing.assert_close(
        add_wall_bleed(scans, torch.full_like(mask, 255), np.random.default_rng(0)), scans
    )


@pytest.mark.parametrize("seed", range(5))
def test_trimming_rounds_a_mask_off_and_never_shows_more(seed):
    rng, mask = np.random.default_rng(seed), torch.zeros(4, *SHAPE, dtype=torch.uint8)
    mask[:, 2:14, 8:40, 8:40] = 255
    trimmed = trim_mask(mask, rng, strength=1 + seed / 2)
    assert (trimmed >= 0).all() and (trimmed <= mask).all()
    assert trimmed[:, 5:11, 11:37, 11:37].min() > 230 and trimmed[:, 2, 8, 8].max() < 100
    assert torch.equal(trim_mask(mask, rng, strength=0), mask.float())
    assert trim_mask(torch.full_like(mask, 255), rng).min() > 254.9


ONE_CLASS_EACH = {"north": {"covid": 0.5}, "south": {"normal": 0.5}}
SAME_MIX = {"north": {"covid": 0.1, "normal": 0.1}, "south": {"covid": 0.4, "normal": 0.4}}
LEANING = {"north": {"covid": 0.35, "normal": 0.15}, "south": {"covid": 0.15, "normal": 0.35}}


@pytest.mark.parametrize(
    ("weights", "sites", "classes", "patients", "minimum", "maximum"),
    [
        (ONE_CLASS_EACH, 1, [0], 0.2, 1, 1),
        (ONE_CLASS_EACH, 0.2, [0], 1, 0, 0.2),
        (ONE_CLASS_EACH, 0, [0], 0, 0, 0),
        (LEANING, 1, [0, 0], 0.2, 1, 1),
        (SAME_MIX, 1, [0, 0], 0.2, 0.25, 0.25),
        (SAME_MIX, 0, [-1, 1], 0.2, 1, 1),
    ],
)
def test_scans_are_restyled_as_far_as_style_tells_their_class(
    weights, sites, classes, patients, minimum, maximum
):
    shared, *own = np.random.default_rng(0).normal(size=(1 + len(classes), 50, 1, 1)) * SCALE
    own = [mean * SCALE + patients * scans for mean, scans in zip(classes, own, strict=True)]
    assert minimum <= compute_extent(sites * shared, own, weights) <= maximum


@pytest.mark.parametrize("shape", [(16, 24, 24), (32, 48, 72)])
def test_a_blur_in_mm_is_the_same_on_every_grid(shape):
    extent_mm, sigma_mm, cycles = 120, 5.0, 3
    wave = torch.cos(2 * torch.pi * cycles * torch.arange(shape[0]) / shape[0])[:, None, None].expand(
        1, *shape
    )
    style_filter = replace(build_exact_filter(np.zeros((1, *BANDS))), axial_blur=np.array([sigma_mm]))
    blurred = style_filter.apply_to(wave, extent_mm / np.array([shape]))
    assert blurred.max() == pytest.approx(np.exp(-2 * (np.pi * sigma_mm * cycles / extent_mm) ** 2), abs=1e-4)


def test_spectra_in_mm_turn_one_scanner_into_another_on_a_coarser_grid():
    affine = np.diag([-2.5, -2.5, 8, 1])
    sharp, soft = (sample_texture(3, blur)[:1] for blur in (0.5, 1.0))
    source, target = (
        measure_spectrum(Volume(hu[0].numpy().astype(np.int16), affine)) for hu in (sharp, soft)
    )
    sharp, soft = (
        torch.from_numpy(resample_volume(hu[0].numpy(), (12, 32, 32)))[None] for hu in (sharp, soft)
    )
    spacing_mm = np.array([[16 * 8 / 12, 3.75, 3.75]])
    restyled = build_exact_filter(compute_log_gain(source, target)[None]).apply_to(sharp, spacing_mm)
    assert (restyled - soft).std() < (sharp - soft).std() / 3


def test_shrinkage_removes_most_privacy_noise_and_keeps_a_real_difference():
    noise = np.random.default_rng(0).normal(0, 0.5, 1000)
    assert shrink_coefficients(noise, 0.5).std() < 0.2
    assert shrink_coefficients(5 + noise, 0.5).mean() == pytest.approx(5, abs=0.15)
