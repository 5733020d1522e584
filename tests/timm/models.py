import json

import timm
import torch
from safetensors.torch import save_file

RESNET = "resnet18.a1_in1k"


def saved_locally(folder, architecture, config=None, labels=None, **arguments):
    """With random weights, laid out as the hub has it."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, **arguments)
    fields = {"architecture": architecture, "model_args": arguments, "num_classes": model.num_classes}
    fields |= {"pretrained_cfg": model.pretrained_cfg | (config or {}), "label_names": labels}
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(model.state_dict(), folder / "model.safetensors")
    return f"timm/local-dir:{folder}"
