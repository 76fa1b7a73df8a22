"""A Darknet cfg of YOLOv3 and random weights for it, written without the project's code."""

import numpy as np

ANCHORS = "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326"


def _conv(filters, size, stride=1):
    return "convolutional", {
        "batch_normalize": 1,
        "filters": filters,
        "size": size,
        "stride": stride,
        "pad": 1,
        "activation": "leaky",
    }


def backbone_layers():
    layers = [_conv(32, 3)]
    for width, blocks in (64, 1), (128, 2), (256, 8), (512, 8), (1024, 4):
        layers.append(_conv(width, 3, stride=2))
        layers += [
            _conv(width // 2, 1),
            _conv(width, 3),
            ("shortcut", {"from": -3, "activation": "linear"}),
        ] * blocks
    return layers


def yolov3_layers(classes):
    layers = backbone_layers()
    for width, joined, mask in (512, None, "6,7,8"), (256, 61, "3,4,5"), (128, 36, "0,1,2"):
        if joined:
            layers += [("route", {"layers": -4}), _conv(width, 1), ("upsample", {"stride": 2})]
            layers.append(("route", {"layers": f"-1,{joined}"}))
        layers += [_conv(width, 1), _conv(2 * width, 3)] * 3
        outputs = {"filters": 3 * (5 + classes), "size": 1, "stride": 1, "pad": 1, "activation": "linear"}
        found = {"mask": mask, "anchors": ANCHORS, "classes": classes, "num": 9, "thresh": 0}
        layers += [("convolutional", outputs), ("yolo", found)]
    return layers


def write_cfg(path, layers, side):
    sections = [("net", {"width": side, "height": side, "channels": 3}), *layers]
    path.write_text(
        "".join(f"[{kind}]\n" + "".join(f"{k}={v}\n" for k, v in body.items()) for kind, body in sections)
    )
    return path


def write_weights(path, layers, version=(0, 2, 0)):
    random, channels = np.random.default_rng(0), []
    with path.open("wb") as stream:
        np.array([*version, *[0] * (2 if version[1] >= 2 else 1)], "<i4").tofile(stream)
        for kind, body in layers:
            inputs = channels[-1] if channels else 3
            if kind == "route":
                inputs = sum(channels[int(layer)] for layer in str(body["layers"]).split(","))
            channels.append(filters := body.get("filters", inputs))
            if kind != "convolutional":
                continue
            parts = [random.normal(0, 0.2, filters)]
            if "batch_normalize" in body:
                parts += [
                    random.uniform(0.5, 1.2, filters),
                    random.normal(0, 0.2, filters),
                    random.uniform(0.7, 1.5, filters),
                ]
            fan_in = inputs * body["size"] ** 2
            parts.append((random.random(filters * fan_in, np.float32) - 0.5) * (12 / fan_in) ** 0.5)
            for part in parts:
                part.astype("<f4").tofile(stream)
    return path
