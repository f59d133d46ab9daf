"""The commands of docs/pipelines.md's guide, on a tiny network and drawn images."""

import json
import random

import timm
import torch

from tests.e2e.test_docs import on_port
from tests.e2e.test_tutorial import TINY_NETWORK, draw_flower
from tests.support import code_blocks, encoded, free_port

# By model, its labels and the colour of each.
HEADS = {
    "nudity": {"safe": "white", "nsfw": "red"},
    "violence": {"calm": "white", "violent": "blue"},
    "kind": {"photo": "white", "drawing": "red"},
}


def write_training_results(folder):
    rng = random.Random(0)
    torch.manual_seed(0)
    network = timm.create_model(TINY_NETWORK, num_classes=2).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    for name, colours in HEADS.items():
        images = torch.stack([transform(draw_flower(each, rng)) for each in colours.values()])
        with torch.no_grad():
            centres = network.forward_head(network.forward_features(images), True)
            sharpness = 40 / (centres[0] - centres[1]).square().sum()
            network.fc.weight.copy_(sharpness * centres)  # with this bias, the nearest centre wins
            network.fc.bias.copy_(-sharpness * centres.square().sum(dim=1) / 2)
        folder.write(f"training/{name}.txt", "\n".join(colours))
        torch.save(network.state_dict(), folder.root / f"training/{name}.pth")
    for flag, colour in {"adult": "red", "none": "white"}.items():
        folder.write(f"training/val/{flag}/1.jpg", encoded(draw_flower(colour, rng), "JPEG"))


def test_three_checkpoints_become_one_verdict(folder):
    write_training_results(folder)
    _, members, pipeline, serving = code_blocks("docs/pipelines.md", "sh")
    folder.shell(members.replace("resnet18", TINY_NETWORK))
    assert (
        "layers run once for kind.model, nudity.model, violence.model"
        in folder.shell(pipeline).stdout
    )
    serving = on_port(serving, port := free_port()).replace("--detach", f"--detach --port {port}")
    lines = folder.shell(serving).stdout.splitlines()
    (reply,) = (json.loads(line) for line in lines if line.startswith("{"))
    assert (reply["flags"], reply["steps"]["violence"]) == (["adult"], None)
    assert any("adult recall: 100.0%" in line for line in lines)
