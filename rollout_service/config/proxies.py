"""Which requests go through the proxy that the environment names."""

import contextlib
import ipaddress
import os
import urllib.parse
import urllib.request

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def proxy_for(url: str) -> str | None:
    """Returns the proxy in `HTTPS_PROXY` or `HTTP_PROXY`, or None for loopback and for what `NO_PROXY` names."""
    parts = urllib.parse.urlsplit(url)
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(parts.scheme)
    host = (parts.hostname or "").rstrip(".")
    if not proxy or host.rpartition(".")[2] == "localhost" or _is_exempt_address(host, proxies.get("no", "")):
        return None
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def exempt_loopback() -> None:
    """Adds loopback to `NO_PROXY`, since the HTTP clients of engines and of users' code would proxy that too."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.pop("no", "")
    if proxies and exempt != "*":
        hosts = dict.fromkeys(filter(None, [*exempt.split(","), *_LOOPBACK]))
        os.environ.update(dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(hosts)))


def _is_exempt_address(host: str, exempt: str) -> bool:
    """Whether the host is an address of this machine, or lies in a listed network such as 10.0.0.0/8."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    for entry in exempt.split(","):
        with contextlib.suppress(ValueError):  # it is a name
            if address in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return address.is_loopback or address.is_unspecified
