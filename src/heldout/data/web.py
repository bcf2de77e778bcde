"""HTTP requests that give up quickly when there is no network."""

import threading
from concurrent.futures import Future
from typing import Any

TIMEOUT_SECONDS = 5.0


def open_url(url: str, method: str = "GET") -> Any:
    """Returns the response to a request, or raises TimeoutError if none begins in time."""
    from urllib.request import Request, urlopen

    response: Future[Any] = Future()

    def connect() -> None:
        try:
            response.set_result(urlopen(Request(url, method=method), timeout=TIMEOUT_SECONDS))
        except Exception as error:
            response.set_exception(error)

    # urlopen's timeout leaves out the DNS look-up, and restarts for each of a host's addresses.
    threading.Thread(target=connect, daemon=True).start()
    return response.result(TIMEOUT_SECONDS)


def is_reachable(url: str) -> bool:
    """Returns whether a server responds in time, with any status but a server error."""
    from http.client import HTTPException
    from urllib.error import HTTPError

    try:
        open_url(url, "HEAD").close()
    except HTTPError as error:
        error.close()
        return error.code < 500
    except (OSError, HTTPException):
        return False
    return True
