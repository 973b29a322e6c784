"""What the server is started with. Each is a flag, and most are TEI's."""

from dataclasses import dataclass

MOST_NESTING = 200  # of a body; it is that of pydantic's parser
MOST_CHOICES = 128  # of one request to generate
BODIES_AT_ONCE = 8  # of the greatest size
BODY_SECONDS = 60


@dataclass(frozen=True)
class Settings:
    api_key: str | None = None
    cors_allow_origin: tuple[str, ...] = ()
    auto_truncate: bool = True
    default_prompt: str | None = None
    default_prompt_name: str | None = None
    payload_limit: int = 2**25
    max_client_batch_size: int = 2048
    max_request_tokens: int = 2**21
    max_concurrent_requests: int = 512
    max_batch_tokens: int = 2048
    max_batch_requests: int = 32
    tokenization_workers: int = 2
