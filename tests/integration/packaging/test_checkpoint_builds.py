"""An archive built from a checkpoint or TorchScript gives the training code's scores."""

import pytest
import timm
import torch
from torch import nn
from torchvision import transforms

from tests.weights import (
    SMALL,
    own_scores,
    sensitive,
    served_scores,
    timm_transform,
)


def test_a_vit_at_another_size_is_served_at_that_size(folder):
    module = sensitive(timm.create_model("test_vit", num_classes=3, img_size=48, depth=1))
    torch.save(module.state_dict(), folder.root / "vit.pth")
    folder.write("labels.txt", "a\nb\nc")
    network = {"weights": "vit.pth", "architecture": "test_vit", "labels": "labels.txt"}
    scores = served_scores(folder, network | {"arguments": {"depth": 1}, "engine": "torch"})
    assert scores == own_scores(module, timm_transform(module, input_size=(3, 48, 48)))


def test_one_input_channel_with_an_mlp_head(folder):
    module = timm.create_model(SMALL, num_classes=3, in_chans=1)
    module.fc = nn.Sequential(nn.Linear(module.num_features, 8), nn.Tanh(), nn.Linear(8, 3))
    torch.save(sensitive(module).state_dict(), folder.root / "grey.pth")
    folder.write("labels.txt", "a\nb\nc")
    network = {"weights": "grey.pth", "architecture": SMALL, "labels": "labels.txt"}
    network["head"] = ["linear", "tanh", "linear"]
    network["preprocess"] = {"size": 32, "resize": 40, "mean": [0.4], "std": 0.2}
    steps = [transforms.Grayscale(), transforms.Resize(40)]
    steps += [transforms.CenterCrop(32), transforms.ToTensor(), transforms.Normalize(0.4, 0.2)]
    assert served_scores(folder, network) == own_scores(module, transforms.Compose(steps))


class OneAtATime(nn.Module):
    def forward(self, features):
        return features.view(1, -1)


@pytest.mark.parametrize("way", ["scripted", "traced for one image"])
def test_torchscript(folder, way):
    last = nn.Flatten() if way == "scripted" else OneAtATime()
    layers = nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), last, nn.Linear(16, 3)
    module = sensitive(nn.Sequential(*layers))
    example = torch.zeros(1, 3, 32, 32)
    script = torch.jit.script(module) if way == "scripted" else torch.jit.trace(module, example)
    script.save(folder.root / "model.pt")
    folder.write("labels.txt", "a\nb\nc")
    network = {"weights": "model.pt", "labels": "labels.txt"}
    network["preprocess"] = {"size": 32, "resize": "stretch", "mean": 0.5, "std": 0.25}
    steps = [transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
    expected = own_scores(module, transforms.Compose(steps))
    assert served_scores(folder, network, batchSize=3) == expected
    assert any("openvino fp32" in line and "on one core" in line for line in folder.said)
    folder.build("own")
