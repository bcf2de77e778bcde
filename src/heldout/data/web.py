"""HTTP requests that give up quickly when there is no network."""

import threading
from concurrent.futures import Future
from typing import Any

PATIENCE_SECONDS = 5.0


def open_url(url: str, method: str = "GET") -> Any:
    from urllib.request import Request, urlopen

    answer: Future[Any] = Future()

    def connect() -> None:
        try:
            answer.set_result(urlopen(Request(url, method=method), timeout=PATIENCE_SECONDS))
        except Exception as error:
            answer.set_exception(error)

    # urlopen's timeout leaves out the name look-up and starts anew for each of a host's addresses.
    threading.Thread(target=connect, daemon=True).start()
    return answer.result(PATIENCE_SECONDS)


def answers(url: str) -> bool:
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
