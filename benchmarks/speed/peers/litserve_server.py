"""Usage: litserve_server.py SETTINGS_AS_JSON"""

import json
import sys

import litserve
from plain_model import PlainModel


class Classifier(litserve.LitAPI):
    def setup(self, device):
        self.model = PlainModel(self.threads)

    def decode_request(self, request):
        return self.model.decode(request["images"][0], request["reduced"])

    def batch(self, inputs):
        return inputs

    def predict(self, pictures):
        if self.max_batch_size == 1:  # then nothing is batched
            return self.model.probabilities([pictures])[0].tolist()
        return self.model.probabilities(pictures).tolist()

    def encode_response(self, output):
        return {"probabilities": output}


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    api = Classifier(max_batch_size=settings["batch"], batch_timeout=settings["wait_ms"] / 1000)
    api.threads = settings["threads"]
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=settings["workers"], fast_queue=settings["fast_queue"]
    )
    server.run(
        host="127.0.0.1",
        port=settings["port"],
        num_api_servers=settings["fronts"],
        log_level="warning",
        generate_client_file=False,
    )
