import torch

from crossmix_common.config.network import NetworkConfig
from crossmix_common.config.presets import RESNET18
from crossmix_common.models import imagenet
from crossmix_common.models.textures import TextureMaps
from support.resnet_weights import write_weights


def test_the_frozen_stage_equals_resnet18_s_on_a_grey_image(tmp_path, monkeypatch):
    write_weights(tmp_path)
    monkeypatch.setenv("CROSSMIX_WEIGHTS", str(tmp_path))
    textures = TextureMaps()
    textures.load_pretrained()
    trunk = imagenet.build_trunk(
        NetworkConfig(**RESNET18 | {"kind": "slices", "pretrained": True, "widths": (64,), "blocks": (2,)})
    )
    imagenet.load_resnet18(trunk)
    grey = torch.rand(2, 1, 16, 24, generator=torch.manual_seed(0))
    actual = textures._apply_resnet((grey - imagenet.MEAN) / imagenet.SD)
    torch.testing.assert_close(actual, trunk(grey.expand(-1, 2, -1, -1)), atol=1e-4, rtol=1e-3)
