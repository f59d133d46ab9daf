"""Where OCR's weights come from, and what happens when they are wrong or refused."""

import shutil

import pytest
import yaml

from servekit.common.archive import Archive
from servekit.common.digests import digest_path
from servekit.common.errors import UserError

DETECTOR, RECOGNISER = "PP-OCRv6_small_det_onnx", "PP-OCRv6_small_rec_onnx"
# A model with no network, so that its build does not wait for torch to be imported.
CORNER_HANDLER = """
import numpy as np

from servekit.runtime import ImageHandler


class Corner(ImageHandler):
    def preprocess(self, image):
        return np.array(image.getpixel((0, 0)))

    def predict(self, batch):
        return batch

    def postprocess(self, colour, options):
        return {"colour": colour.tolist()}
"""


@pytest.fixture
def project(folder, checkout):
    """ocr.yaml names a local copy, and the hub has nothing."""
    shutil.copytree(checkout.root / ".servekit/ocr-test-weights", folder.root / "w")
    folder.offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder.root / "hub")}
    return folder


def use_weights(project, detector=f"w/{DETECTOR}", **recogniser):
    networks = {"detector": {"weights": detector}, "recogniser": {"weights": f"w/{RECOGNISER}"}}
    networks["recogniser"] |= recogniser
    project.define("ocr", handler="ocr", networks=networks, example="samples/receipt.png")


def change_characters(project, change):
    path = project.root / "w" / RECOGNISER / "inference.yml"
    fields = yaml.load(path.read_text(), yaml.CSafeLoader)
    fields["PostProcess"]["character_dict"] = change(fields["PostProcess"]["character_dict"])
    path.write_text(yaml.dump(fields, Dumper=yaml.CSafeDumper))


def test_the_test_copy_is_recorded(checkout):
    assert "TEST WEIGHTS" in Archive.read(checkout.archive("ocr")).record.warnings[0]


def test_a_refusal_spares_the_other_models_and_the_old_archive(project, checkout):
    project.write("handlers/corner.py", CORNER_HANDLER)
    project.define("resnet18", handler="corner")
    old = project.write("model_store/ocr.mar", checkout.archive("ocr").read_bytes())
    before = digest_path(old)
    done = project.run("archive", **project.offline)
    assert project.archive("resnet18").exists()
    assert digest_path(old) == before
    assert "is kept" in done.stdout
    assert "OCR_WEIGHTS=DIR" in done.stdout.splitlines()[-1]
    assert "did not give" in project.run("archive", "ocr", expect=1, **project.offline).stderr


def test_the_publishers_repositories_are_read_from_the_hubs_cache(project, monkeypatch):
    path = project.root / "models/ocr.yaml"
    text = path.read_text()
    digests = {}
    for network in yaml.safe_load(text)["networks"].values():
        name, revision = network["weights"].removeprefix("hf:PaddlePaddle/").split("@")
        snapshot = project.root / f"hub/models--PaddlePaddle--{name}/snapshots/{revision}"
        shutil.copytree(project.root / "w" / name, snapshot)
        digests[network["sha256"]] = digest_path(snapshot / "inference.onnx")
    # These are not the publisher's bytes, which the YAML's digests notice.
    assert "SHA-256 is" in project.run("archive", "ocr", expect=1, **project.offline).stderr
    for published, ours in digests.items():
        text = text.replace(published, ours)
    path.write_text(text.replace("precision: auto", "precision: fp32"))
    for name, value in project.offline.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    project.build("ocr")
    assert Archive.read(project.archive("ocr")).record.networks["recogniser"].revision == revision


def test_characters_in_another_order_fail_the_drawn_sentence(project):
    use_weights(project)
    change_characters(project, lambda characters: [*characters[1:], characters[0]])
    with pytest.raises(UserError, match=r"The drawn sentence .* was read as"):
        project.build("ocr")
    assert not project.project.archive_paths()


def test_another_models_characters_are_refused(project):
    use_weights(project)
    change_characters(project, lambda characters: characters[:500])
    with pytest.raises(UserError, match=r"18,708 characters apart, and inference\.yml lists 500"):
        project.build("ocr")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"detector": f"w/{RECOGNISER}"}, "these are a recogniser's"),
        ({"sha256": "0" * 64}, "SHA-256 is"),
        ({"sha256": "abc"}, "64 hex digits"),
    ],
)
def test_wrong_weights_are_named(project, keys, words):
    use_weights(project, **keys)
    with pytest.raises(UserError, match=words):
        project.build("ocr")


def test_a_folder_without_both_networks_is_named(project):
    shutil.rmtree(project.root / "w" / DETECTOR)
    assert "has no detector" in project.run("archive", "--ocr-weights", "w", expect=1).stderr
