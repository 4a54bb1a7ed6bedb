"""evaluation.json, which says what model and data the results in a directory of `distill eval` are from."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from shards.errors import UserError
from shards.files import check_format, read_json, write_json

FORMAT = 1
PROVENANCE_FILE = "evaluation.json"


class Provenance(BaseModel):
    format: int = FORMAT
    run: Path  # relative to the directory of the results, so that both can move together
    config: dict[str, Any]  # the model's, with the overridden `score` keys
    source: str | None = None  # --data
    category: str | None = None  # --category
    categories: list[str]  # of the data

    def write(self, directory: Path) -> None:
        write_json(directory / PROVENANCE_FILE, self.model_dump(mode="json"))

    @classmethod
    def read(cls, directory: Path) -> Self:
        content = read_json(path := directory / PROVENANCE_FILE)
        check_format(path, content.get("format") if isinstance(content, dict) else None, FORMAT)
        try:
            return cls.model_validate(content)
        except ValidationError:
            raise UserError(f"{path}: is damaged. Run `distill eval` again.") from None
