"""The first format. Times are Unix seconds."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, LargeBinary, Text

revision, down_revision = "1", None


def upgrade() -> None:
    _table(
        "ap2_images",
        {"id": Text},
        *_columns(Text, "model name answer short_list review_reason promises label holder"),
        *_columns(BigInteger, "version state size"),
        *_columns(Boolean, "audit fair accepted"),
        *_columns(Double, "created labelled_at held_until"),
    )
    op.create_index("ap2_queue", "ap2_images", ["state", "created"])
    op.create_index("ap2_queue_by_model", "ap2_images", ["model", "state", "created"])
    # Apart from the rest, which a label or a lease rewrites.
    image = Column("id", Text, ForeignKey("ap2_images.id", ondelete="CASCADE"), primary_key=True)
    op.create_table("ap2_files", image, Column("data", LargeBinary))
    if op.get_bind().dialect.name == "postgresql":  # or it would try to compress each JPEG
        op.execute("ALTER TABLE ap2_files ALTER data SET STORAGE EXTERNAL")
    # Kept in step with the images, so that nothing has to count them.
    _table("ap2_totals", {"model": Text, "state": BigInteger}, *_columns(BigInteger, "images size"))
    _table(
        "ap2_versions",
        {"model": Text, "version": BigInteger},
        *_columns(Text, "digest classes stopped"),
        *_columns(Double, "stopped_at lifted_at"),
    )
    # What each labelled audit says of each measure, and the totals of that.
    _table(
        "ap2_checks",
        {"id": Text, "measure": Text},
        *_columns(Text, "model class_name"),
        *_columns(BigInteger, "version event"),
        *_columns(Double, "promised created"),
    )
    promise = {"model": Text, "version": BigInteger, "measure": Text, "class_name": Text, "promised": Double}
    op.create_index("ap2_checks_by_promise", "ap2_checks", [*promise, "created", "event"])
    _table("ap2_rates", promise, *_columns(BigInteger, "audits events"))


def _table(name: str, key: dict[str, Any], *others: Column[Any]) -> None:
    op.create_table(name, *(Column(part, kind, primary_key=True) for part, kind in key.items()), *others)


def _columns(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]
