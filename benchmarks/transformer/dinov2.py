"""DINOv2-small as a CIFAR-10 classifier with dropout in its blocks, and its own samples, drawn by plain torch."""

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageClassification

import ap2zoo
from ap2serve.bundle.preprocessing import Preprocessing

BACKBONE, BLOCKS, RATE = "facebook/dinov2-small", 12, 0.1
PREPROCESSING = Preprocessing(
    input_shape=(3, 70, 70), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), interpolation="bicubic"
)

_HEAD_DECAY = 0.003


def classifier(noisy_blocks, head=None):
    """With dropout after the attention and the MLP of each of its last blocks, where a ViT has it."""
    model = AutoModelForImageClassification.from_pretrained(BACKBONE, num_labels=10)
    if head:
        model.classifier.load_state_dict(head)
    blocks = range(BLOCKS - noisy_blocks, BLOCKS)
    layers = [f"*.layer.{block}.{name}" for block in blocks for name in ("attention.o_proj", "mlp.fc2")]
    return ap2zoo.insert_dropout(model, RATE, after=layers).train()


def fit_classifier(model, photos, preprocessing=PREPROCESSING):
    """The weights of a logistic regression on the frozen backbone, with any dropout on as in training."""
    features = []
    model.classifier.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
    torch.manual_seed(0)
    with torch.no_grad():
        for inputs in photos.inputs(preprocessing):
            model(torch.from_numpy(inputs))
    x, labels = torch.cat(features), torch.from_numpy(photos.labels)
    head = torch.nn.Linear(x.shape[1], 10)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = F.cross_entropy(head(x), labels) + _HEAD_DECAY * x.var(0).mean() * head.weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    return head.state_dict()


@torch.no_grad()
def sampled_logits(model, noisy_blocks, photos, samples, seed):
    """Logits shaped (images, samples, classes). The blocks before the noise run once for each image."""
    first_noisy = model.dinov2.encoder.layer[BLOCKS - noisy_blocks]
    repeat = first_noisy.register_forward_pre_hook(
        lambda _, inputs: (inputs[0].repeat_interleave(samples, 0), *inputs[1:])
    )
    torch.manual_seed(seed)
    with repeat:
        logits = [model(torch.from_numpy(inputs)).logits for inputs in photos.inputs(PREPROCESSING, 1)]
    return np.concatenate(logits).reshape(len(photos), samples, -1)
