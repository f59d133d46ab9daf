"""Scores as the network was trained to give them: softmax, sigmoid or none."""

import pytest
import torch
import transformers
from torch import nn

from servekit.common.errors import UserError
from tests.released import read_bundle
from tests.support import colour_network, plain, save_pt2
from tests.weights import CAT, sensitive, served_scores

COLOUR = (200, 120, 10)
OLD_CLASSIFIER = read_bundle("a6172f1/project.txt")["handlers/classifier.py"]


def network(*ending, outputs=3):
    last = nn.Linear(3, outputs)
    last.weight.data, last.bias.data = torch.eye(3)[:outputs], torch.full((outputs,), -4.0)
    return nn.Sequential(colour_network(), last, *ending).eval()


@torch.inference_mode()
def outputs_of(module, colour=COLOUR):
    return module(torch.tensor(colour).reshape(1, 3, 1, 1) / 255)[0]


def build(folder, module, labels="red\ngreen\nblue", **keys):
    save_pt2(module, folder.root / "colours.pt2")
    folder.write("colours.txt", labels)
    folder.define_colours(network={"engine": "torch"} | keys)
    return folder.build("colours")


def scores(folder, colour=COLOUR, **options):
    with folder.load("colours") as model:
        (reply,) = model.answer([plain(colour)], reply_format="stock", **options)
    return reply


def labelled(values, labels=("red", "green", "blue")):
    return pytest.approx(dict(zip(labels, values.tolist(), strict=True)), abs=1e-5)


@pytest.mark.parametrize(
    ("ending", "keys", "rest", "words"),
    [
        ([], {"activation": "sigmoid"}, torch.sigmoid, "sigmoid, as the YAML says"),
        ([], {"activation": "none"}, nn.Identity(), "none, as the YAML says"),
        ([nn.Sigmoid()], {}, nn.Identity(), "sigmoid, which the network applies itself"),
        ([nn.Softmax(1), nn.ReLU()], {}, nn.Identity(), "softmax, which the network applies"),
        ([nn.LogSoftmax(1)], {}, torch.exp, "softmax, as the network ends in a log-softmax"),
    ],
)
def test_each_activation_is_applied_once(folder, ending, keys, rest, words):
    module = network(*ending)
    build(folder, module, **keys)
    assert scores(folder) == labelled(rest(outputs_of(module)))
    assert any(line.startswith(f"activation: {words}") for line in folder.said)
    assert not any("warning" in line for line in folder.said)


def test_logits_that_happen_to_add_up_to_one_and_min_score(folder):
    module = colour_network()
    module[0].weight.data /= 10  # so that pure red gives 1, 0, 0
    build(folder, module)
    expected = torch.tensor([1.0, 0, 0]).softmax(0)
    assert scores(folder, "red") == labelled(expected)
    assert scores(folder, "red", min_score=0.3) == labelled(expected[:1], ["red"])
    assert scores(folder, "red", min_score="0.9") == {}
    assert "should be a number" in str(scores(folder, min_score=True))


@pytest.mark.parametrize("labels", [["ripe"], ["green", "ripe"]])
def test_one_logit_is_a_binary_classifier(folder, labels):
    module = network(outputs=1)
    build(folder, module, "\n".join(labels))
    score = outputs_of(module).sigmoid()
    assert scores(folder) == labelled(torch.cat([1 - score, score])[-len(labels) :], labels)


@pytest.mark.parametrize(
    ("module", "labels", "activation", "words"),
    [
        (network(nn.Softmax(1)), "a\nb\nc", "sigmoid", "already ends in a softmax"),
        (network(outputs=1), "a", "softmax", "always 1"),
        (network(outputs=1), "a\nb", "none", "can't score two labels"),
        (network(nn.Unflatten(1, (3, 1, 1))), "a\nb", "none", "2 labels, and the network gives 3"),
    ],
)
def test_an_activation_that_cannot_be_right_is_refused(folder, module, labels, activation, words):
    with pytest.raises(UserError, match=words):
        build(folder, module, labels, activation=activation)


def test_weights_that_declare_multi_label_get_sigmoid(folder):
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "num_labels": 3}
    config = transformers.ResNetConfig(**sizes, problem_type="multi_label_classification")
    model = sensitive(transformers.ResNetForImageClassification(config))
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for each in (model, processor):
        each.save_pretrained(folder.root / "saved")
    with torch.inference_mode():
        expected = model(**processor(CAT, return_tensors="pt")).logits.sigmoid()[0].tolist()
    network = {"weights": "saved", "engine": "torch"}
    assert served_scores(folder, network) == pytest.approx(expected, abs=2e-3)


def test_the_first_releases_classifier_answers_rightly_or_is_refused(folder):
    module = network()
    build(folder, module, activation="sigmoid")
    folder.write("handlers/classifier.py", OLD_CLASSIFIER)
    with pytest.raises(UserError, match=r"applies a softmax.*built-in handler"):
        folder.build("colours")  # which reuses the networks
    with pytest.raises(UserError, match="applies a softmax"):
        build(folder, network(nn.Sigmoid()))
    with pytest.raises(UserError, match=r"fails on one output.*built-in handler"):
        build(folder, network(outputs=1), "green\nripe")
    build(folder, module)
    assert scores(folder) == labelled(outputs_of(module).softmax(0))


def test_a_handler_with_its_own_sigmoid_keeps_building(folder):
    own = OLD_CLASSIFIER.replace("probabilities(logits.reshape(-1))", "1 / (1 + np.exp(-logits))")
    folder.write("handlers/classifier.py", own)
    module = network(outputs=1)
    build(folder, module, "ripe")
    assert scores(folder) == labelled(outputs_of(module).sigmoid(), ["ripe"])
    assert not any("warning" in line for line in folder.said)
