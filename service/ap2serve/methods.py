"""The ways to compute an answer. Their names are spelt here alone."""

from typing import ClassVar

from pydantic_core import CoreSchema, core_schema


class Method(str):
    """`ap1`, `ap2` or `mc-N`. It is its own name, and so goes into manifests and replies as it is."""

    __slots__ = ()

    AP1: ClassVar["Method"]
    AP2: ClassVar["Method"]
    MC: ClassVar["Method"]  # the family of every mc-N, which no request can ask for

    @staticmethod
    def sampling(samples: int) -> "Method":
        return Method(f"{Method.MC}-{samples}")

    @property
    def family(self) -> "Method":
        """Methods of one family share their graphs and their fits."""
        return Method(self.partition("-")[0])

    @property
    def samples(self) -> int:
        """For each input. A method of one pass draws none."""
        return int(self.partition("-")[2] or 0)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        name = core_schema.str_schema(pattern=r"^(ap1|ap2|mc-[1-9][0-9]{0,8})$")
        return core_schema.no_info_after_validator_function(cls, name)


Method.AP1, Method.AP2, Method.MC = FAMILIES = Method("ap1"), Method("ap2"), Method("mc")
