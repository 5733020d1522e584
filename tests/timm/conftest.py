"""These tests need timm, torchvision and the Hugging Face hub, so only `make test-timm` collects them."""

import os

collect_ignore_glob = [] if os.environ.get("TEST_TIMM") else ["test_*.py"]
