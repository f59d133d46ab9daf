"""docs/tutorial.md's commands, run in order on a tiny network and drawn images."""

import json
import random
import re

import pytest
import timm
import torch
import yaml
from PIL import Image, ImageDraw
from typer.testing import CliRunner

from servekit.cli.main import app
from servekit.tuning import search, space, validation
from servekit.tuning.space import Layout, Space
from tests.support import Folder, code_blocks, encoded, free_port

pytestmark = pytest.mark.slow

PAGE = "docs/tutorial.md"
TINY_NETWORK = "test_resnet"  # timm's own miniature
FLOWERS = {"daisy": "white", "rose": "red", "sunflower": "gold"}


def draw_flower(colour, rng):
    image = Image.new("RGB", (200, 160), "darkgreen")
    centre = rng.randint(90, 110), rng.randint(70, 90)
    ImageDraw.Draw(image).circle(centre, rng.randint(50, 60), colour)
    return image


def write_training_results(home):
    """The files that the tutorial starts from. Only the network's last layer is fitted."""
    rng = random.Random(0)
    torch.manual_seed(0)
    network = timm.create_model(TINY_NETWORK, num_classes=len(FLOWERS)).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    images = [transform(draw_flower(colour, rng)) for colour in FLOWERS.values() for _ in range(8)]
    with torch.no_grad():
        features = network.forward_head(network.forward_features(torch.stack(images)), True)
        centres = features.reshape(len(FLOWERS), 8, -1).mean(dim=1)
        network.fc.weight.copy_(centres)  # with this bias, the nearest class centre wins
        network.fc.bias.copy_(-centres.square().sum(dim=1) / 2)

    home.write("training/labels.txt", "\n".join(FLOWERS))
    torch.save(network.state_dict(), home.root / "training/best.pth")
    for name, colour in FLOWERS.items():
        for number in (1, 2):
            photo = encoded(draw_flower(colour, rng), "JPEG")
            home.write(f"training/val/{name}/{number}.jpg", photo)


def tutorial_steps(port):
    """The page's shell blocks, with the reader's own network, a free port and less time."""
    text = "\0".join(code_blocks(PAGE, "sh"))
    for written, used in {
        "architecture: resnet18": f"architecture: {TINY_NETWORK}",
        "servekit serve": f"servekit serve --port {port}",
        "localhost:8080": f"localhost:{port}",
        "--budget 10": "--budget 4",
        "--runs 5 --duration 10": "--runs 2 --duration 0.5 --warm-up 0.2",
    }.items():
        assert text.count(written) == 1, written
        text = text.replace(written, used)
    return text.split("\0")


def run_short_tuning(command, service, monkeypatch):
    """Run the command in this process, with two candidates and the fewest rounds.

    A full search uses its whole budget, and a budget of under a minute fails on a busy machine.
    """
    monkeypatch.chdir(service.root)
    monkeypatch.setattr(Space, "for_machine", lambda cores, *_: Space([Layout(cores, 1)], [1, 8]))
    monkeypatch.setattr(space, "DELAYS_MS", space.DELAYS_MS[:1])
    monkeypatch.setattr(search, "_ROUNDS", 0)
    monkeypatch.setattr(validation, "MIN_RUNS", 2)
    monkeypatch.setattr(validation, "_ROUNDS", 2)
    monkeypatch.setattr(validation, "_LONGEST_RUN", 1)
    done = CliRunner().invoke(app, command.removeprefix("servekit "), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def test_the_tutorial(tmp_path, monkeypatch):
    home, service = Folder(tmp_path), Folder(tmp_path / "service")
    write_training_results(home)
    steps = tutorial_steps(free_port())
    init, describe, archive, evaluate, serve, curl, tune, deploy, bench, stop = steps

    home.shell(init)
    service.shell(describe)
    assert "assumed: training took its size" in service.shell(archive).stdout
    assert "top-1: 100.0%" in service.shell(evaluate).stdout
    try:
        service.shell(serve)
        best = json.loads(service.shell(curl).stdout)["predictions"][0]
        assert (best["label"], best["index"]) == ("rose", 1)

        tuned = run_short_tuning(tune, service, monkeypatch)
        spec = yaml.safe_load(service.project.model_file("flowers").read_text())
        is_faster = "tunedFor" in spec  # the verdict depends on the machine
        assert ("Written to" if is_faster else "No gain") in tuned
        deployed = service.shell(deploy).stdout
        assert ("reusing them" if is_faster else "up to date") in deployed
        assert "Deployed flowers" in deployed

        report = re.search(r"Saved: (.*)", service.shell(bench).stdout)[1]
        result = json.loads((service.root / report).with_name("result.json").read_text())
        assert result["summary"]["errors"] == 0 < result["summary"]["throughput"]["value"]
        assert result["settings"]["flowers"]["batchSize"] == spec.get("batchSize", 1)
        assert "Stopped." in service.shell(stop).stdout
    finally:
        service.stop()
