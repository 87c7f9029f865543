"""Names that nobody can guess."""

import hmac
import secrets

INSTANCE = secrets.token_hex(8)  # of this process: a client that sees another knows that its request is lost
_KEY = secrets.token_bytes(16)


def new_id() -> str:
    return _signed(secrets.token_hex(12))


def was_issued(request_id: str) -> bool:
    """So a request that has ended is told from one that never was, with no list of them."""
    return request_id == _signed(request_id[:24])


def _signed(random: str) -> str:
    return random + hmac.digest(_KEY, random.encode(), "sha256")[:4].hex()
