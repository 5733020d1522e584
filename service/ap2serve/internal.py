"""What ap2zoo may use of ap2serve, besides `errors` and, for a task, its twin in `tasks`.

It is no public surface: the two packages are released together. `make lint` refuses other imports.
"""

# Every import here is an export.
# mypy: implicit-reexport
# ruff: noqa: F401

from ap2serve.backend.devices import choose_device, import_onnxruntime, parse_device
from ap2serve.backend.sessions import Session
from ap2serve.cli.device_option import device_option
from ap2serve.format.bundle import (
    CHECKS,
    DEFAULT_MODEL,
    MANIFEST,
    SAMPLE_PREFIX,
    WEIGHTS,
    Bundle,
    find_bundles,
    has_manifest,
    resolve,
    versions_in,
)
from ap2serve.format.graphs import (
    CHECK_INPUT_VARIANCE,
    CHECK_SAMPLES,
    CHECK_SEED,
    GRAPHS,
    STEM,
    Graph,
    graph_for,
)
from ap2serve.format.manifest import Manifest
from ap2serve.format.methods import Method
from ap2serve.format.op_definitions import DOMAIN, DOMAIN_VERSION, OPSET, functions
from ap2serve.format.preprocessing import Interpolation, Preprocessing
from ap2serve.format.staging import check_replaceable, replace_own, staging, write_durably
from ap2serve.images.folders import image_files, is_stray
from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS, EXTENSIONS, align_pillow_limit, open_image
from ap2serve.images.png import as_png
from ap2serve.inference.bench import interleaved_medians
from ap2serve.inference.conformal import threshold
from ap2serve.inference.files import read_batches
from ap2serve.inference.options import DEFAULT_COVERAGE, SEED_LIMIT, parse_options
from ap2serve.inference.runtime import Batch, Runtime, relative_error
from ap2serve.inference.sampling import Sampler, chunk_rows, sample_keys
from ap2serve.inference.task import TASKS, Floats
from ap2serve.tasks import open_bundle
from ap2serve.tasks.accuracy import (
    LEAST_ESTIMATED_IMAGES,
    AccuracyFit,
    estimate_accuracy,
    fingerprints,
    signs,
    traffic_of,
    why_no_estimate,
)
from ap2serve.tasks.classification import Classification
from ap2serve.tasks.decisions import MOST_CALIBRATION_IMAGES, DecisionRule
from ap2serve.tasks.doubts import CONFIDENCE, all_doubts
from ap2serve.tasks.image_task import Calibration, ImageManifest, ImageTask
from ap2serve.tasks.multilabel import PRESENT_ABOVE
from ap2serve.tasks.scores import UNFAMILIAR_ABOVE, Scores, concatenate
from ap2serve.text import counted, printable, quoted
from ap2serve.text_files import DELIMITERS, Row, codec_name, csv_rows, read_text
