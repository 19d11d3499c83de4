"""Keeping credentials out of the URLs that are shown or stored."""


def redacted(url: str) -> str:
    """A URL without the parts that may hold credentials."""
    scheme, separator, rest = url.partition("://")
    if scheme not in ("http", "https", "s3") or not separator:
        return url
    host, slash, path = (rest if scheme == "s3" else rest.partition("?")[0]).partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
