"""What pyproject.toml cannot say: packages under several roots."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages("service"), *find_packages("model_zoo", include=["ap2zoo*"]), "ap2models"],
    package_dir={
        "ap2serve": "service/ap2serve",
        "ap2zoo": "model_zoo/ap2zoo",
        "ap2models": "model_zoo/pretrained",
    },
)
