"""A file on Hugging Face, of which only the bytes that are asked for are downloaded."""

from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from lahar.models.files import CheckpointFile


class HubFile(CheckpointFile):
    """Its errors are those of `huggingface_hub`."""

    def __init__(self, repo: str, name: str, commit: str | None) -> None:
        found = get_hf_file_metadata(hf_hub_url(repo, name, revision=commit))
        self.path, self.size, self.has_tensors = Path(repo, name), found.size or 0, False
        self._url = hf_hub_url(repo, name, revision=found.commit_hash or commit)

    def read(self, offset: int, size: int) -> bytes:
        if (size := min(size, self.size - offset)) <= 0:
            return b""
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            self._url,
            headers=build_hf_headers(headers=wanted),
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            hf_raise_for_status(response)
            # A mirror may ignore the range, and begin to send the whole file.
            start = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > start + size:
                    break
        if len(data) < start + size:
            raise self.cut_short("header")
        return bytes(data[start : start + size])
