"""The plain network as an MLServer runtime."""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
from plain_model import PlainModel


class Classifier(MLModel):
    async def load(self):
        self.model = PlainModel(self.settings.parameters.extra["threads"])
        return True

    async def predict(self, payload):
        [images] = payload.inputs
        pictures = [self.model.decode(text, images.name == "reduced") for text in images.data]
        output = NumpyCodec.encode_output("probabilities", self.model.probabilities(pictures))
        return InferenceResponse(model_name=self.name, outputs=[output])
