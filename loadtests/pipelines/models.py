"""The ten int8 ResNet-18 classifiers of the pipeline benchmark, of either kind."""

from pathlib import Path

import timm
import torch
import yaml

from servekit.common.project import Project

COUNT = 10
_LABELS = ["ordinary", "odd", "rare"]
_SERVING = {"batchSize": 4, "maxBatchDelay": 1, "jobQueueSize": 512}


def write_models(project: Project, kind: str, calibration: Path) -> list[str]:
    """Write the members and the pipeline `kind`, which is `frozen` or `different`."""
    (project.root / "models").mkdir(exist_ok=True)
    (project.root / "labels.txt").write_text("\n".join(_LABELS))
    names = [f"{kind}{number}" for number in range(COUNT)]
    for seed, name in enumerate(names):
        if not (weights := project.root / f"{name}.pth").exists():
            torch.save(_network(seed, is_frozen=kind == "frozen").state_dict(), weights)
        network = {"weights": weights.name, "architecture": "resnet18", "labels": "labels.txt"}
        network |= {"precision": "int8", "calibration": str(calibration)}
        _write(project, name, {"handler": "classifier", "networks": {"model": network}})
    flags = {name: {"step": name, "label": "odd", "min_score": 0.5} for name in names}
    steps = {name: {"model": name} for name in names}
    _write(project, kind, {"handler": "pipeline", "steps": steps, "flags": flags})
    return names


def _network(seed: int, is_frozen: bool) -> torch.nn.Module:
    """ImageNet's backbone, or one near it, under a head that finds most photos ordinary."""
    torch.manual_seed(seed)
    network: torch.nn.Module = timm.create_model("resnet18.a1_in1k", True, num_classes=len(_LABELS))
    with torch.no_grad():
        network.get_parameter("fc.bias")[0] = 2
        for weights in () if is_frozen else network.parameters():
            weights.mul_(1 + 0.02 * torch.randn_like(weights))
    return network


def _write(project: Project, name: str, keys: dict[str, object]) -> None:
    (project.root / "models" / f"{name}.yaml").write_text(
        yaml.safe_dump(keys | _SERVING, sort_keys=False)
    )
