"""The DarkNet-53 backbone. Layers are registered in the order in which Darknet's files hold them."""

from detectron2.config import CfgNode
from detectron2.layers import CNNBlockBase, Conv2d, ShapeSpec, get_norm
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

BLOCKS = {"dark1": 1, "dark2": 2, "dark3": 8, "dark4": 8, "dark5": 4}


def conv_unit(inputs: int, outputs: int, kernel: int, norm: str, stride: int = 1) -> Conv2d:
    layers = {"norm": get_norm(norm, outputs), "activation": nn.LeakyReLU(0.1, inplace=True)}
    return Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=not norm, **layers)


class _Residual(nn.Module):
    def __init__(self, channels: int, norm: str) -> None:
        super().__init__()
        self.conv1 = conv_unit(channels, channels // 2, 1, norm)
        self.conv2 = conv_unit(channels // 2, channels, 3, norm)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(self.conv1(x))


class _Stage(nn.Sequential):
    freeze = CNNBlockBase.freeze


class DarkNet53(Backbone):
    """Gives dark3, dark4 and dark5, at strides 8, 16 and 32. `freeze_at` counts the stem as 1."""

    def __init__(self, stem_channels: int = 32, norm: str = "BN", freeze_at: int = 0) -> None:
        super().__init__()
        self.stem = _Stage(conv_unit(3, stem_channels, 3, norm))
        self._out_features = ["dark3", "dark4", "dark5"]
        self._out_feature_strides = {name: 2**depth for depth, name in enumerate(BLOCKS, start=1)}
        self._out_feature_channels = {
            name: stem_channels * s for name, s in self._out_feature_strides.items()
        }
        for name, channels in self._out_feature_channels.items():
            halving = conv_unit(channels // 2, channels, 3, norm, stride=2)
            self.add_module(name, _Stage(halving, *(_Residual(channels, norm) for _ in range(BLOCKS[name]))))
        for stage in list(self.children())[:freeze_at]:
            stage.freeze()

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features = {}
        for name, stage in self.named_children():
            x = stage(x)
            if name in self._out_features:
                features[name] = x
        return features


@BACKBONE_REGISTRY.register()
def build_darknet53_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DarkNet53:
    return DarkNet53(
        cfg.MODEL.DARKNET.STEM_OUT_CHANNELS, cfg.MODEL.DARKNET.NORM, cfg.MODEL.BACKBONE.FREEZE_AT
    )
