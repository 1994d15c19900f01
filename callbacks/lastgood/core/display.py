"""Text as people may see it and pass it on: with no credentials, and no control characters."""

import logging
import re

_HIDDEN = "***"
_CREDENTIALS = (
    # A password. Digits ahead of a slash are a port.
    re.compile(r"""(://[^/:@\s"]*:)(?!\d+/)(?:(?!://)[^\s"])*(?=@)"""),
    # A token in the place of the user.
    re.compile(r"""(\bhttps?://)[^/:@\s"]+(?=@)"""),
    # The signature of a signed URL.
    re.compile(
        r"""([?&][\w-]*(?:sig|signature|token|key|secret|password|credential)=)[^&\s"']+""",
        re.IGNORECASE,
    ),
)
_PASSWORD = re.compile(r"://[^/:@]*:(?!\d+/)((?:(?!://).)+)@", re.DOTALL)


class Address(str):
    """A URL with credentials, which its `repr` leaves out."""

    def __repr__(self) -> str:
        return repr(url_without_credentials(self))


def passwords_in(url: str) -> list[str]:
    """Unlike those in running text, these may have spaces and quotes."""
    return _PASSWORD.findall(url)


def url_without_credentials(url: str) -> str:
    for password in passwords_in(url):
        url = url.replace(f":{password}@", f":{_HIDDEN}@")
    return without_credentials(url)


def without_credentials(text: str) -> str:
    """`text`, with stars for the secrets of the URLs in it."""
    for pattern in _CREDENTIALS if "://" in text else ():
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text


def line(text: str) -> str:
    """One line, in which whatever a terminal would act on is spelt as in Python."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in without_credentials(text))


def lines(text: str) -> str:
    """`line`, for each of several."""
    return "\n".join(map(line, text.split("\n")))


def clean_record(record: logging.LogRecord) -> bool:
    """The filter on this package's logger."""
    message = record.getMessage()
    shown = line(message)
    if shown != message:
        record.msg, record.args = shown, ()
    return True
