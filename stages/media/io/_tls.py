"""Decides which certificates are trusted, both for Python's connections and for FFmpeg's."""

import functools
import os
import re
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from stages.media.io._options import OpenOptions, is_off
from stages.media.io._transfer import TransferError

# The protocols over TLS that FFmpeg speaks itself, with their default ports.
TLS_PORTS = {"rtsps": 322, "rtmps": 443, "tls": 443}
# OpenSSL looks in a folder of certificates only for files that are named after a hash.
_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.\d+")
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.S)


@dataclass(frozen=True)
class Trust:
    """What `verify` says, unless FFmpeg's own TLS options overrule it.

    Attributes:
        authority: A file or a folder of certificates to trust in place of Python's trust store.
        host_name: The name that the certificate must have, if not the one in the URL.
        certificate: The client's own certificate, with `key` as its private key.
    """

    verifies: bool
    authority: str | None
    host_name: str | None
    certificate: str | None
    key: str | None

    @classmethod
    def of(cls, opening: OpenOptions) -> Self:
        given, verify = opening.options, opening.verify
        switch = given.get("tls_verify")
        authority = verify if isinstance(verify, str) else None
        return cls(
            verifies=bool(verify) if switch is None else not is_off(switch),
            authority=given.get("ca_file") or authority,
            host_name=given.get("verifyhost"),
            certificate=given.get("cert_file"),
            key=given.get("key_file"),
        )

    @contextmanager
    def ffmpeg_options(self, scheme: str | None) -> Iterator[dict[str, str]]:
        """Give the options that make FFmpeg check a URL likewise. They name a temporary file."""
        if scheme != "rtsp" and scheme not in TLS_PORTS:
            yield {}
            return
        options = {"tls_verify": str(int(self.verifies))}
        with ExitStack() as stack:
            if self.verifies and scheme in TLS_PORTS:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="streamkit-"))
                bundle = Path(folder, "trusted.pem")
                bundle.write_bytes(b"\n".join(self._certificates()) + b"\n")
                options["ca_file"] = str(bundle)
            elif self.verifies and (file := self._locations()[0]):
                options["ca_file"] = file  # In case the server redirects to TLS.
            yield options

    def find_refusal(self, url: str, timeout: float) -> TransferError | None:
        """FFmpeg calls a refused certificate an I/O error, so connect again to learn the cause."""
        try:
            parts = urlsplit(url)
            if self.verifies and parts.scheme in TLS_PORTS and parts.hostname:
                address = parts.hostname, parts.port or TLS_PORTS[parts.scheme]
                with socket.create_connection(address, timeout) as connection:
                    name = self.host_name or parts.hostname
                    self.context().wrap_socket(connection, server_hostname=name).close()
        except ssl.SSLCertVerificationError as error:
            return untrusted(address[0], error)
        except TransferError as refusal:
            return refusal
        except (OSError, ValueError):
            pass
        return None

    def _locations(self) -> tuple[str | None, str | None]:
        """Return the file and the folders that hold the trusted certificates."""
        if self.authority is not None:
            is_folder = os.path.isdir(self.authority)
            return (None, self.authority) if is_folder else (self.authority, None)
        paths = ssl.get_default_verify_paths()
        return paths.cafile, os.environ.get(paths.openssl_capath_env, paths.openssl_capath)

    def _certificates(self) -> set[bytes]:
        """FFmpeg takes a single file. Python lists only the authorities that it has loaded."""
        loaded = self.context().get_ca_certs(binary_form=True)
        texts = [ssl.DER_cert_to_PEM_cert(each).encode() for each in loaded]
        file, folders = self._locations()
        paths = [Path(file)] if file else []
        for folder in filter(None, (folders or "").split(os.pathsep)):
            paths += [path for path in Path(folder).glob("*") if _HASHED_NAME.fullmatch(path.name)]
        for path in paths:
            with suppress(OSError):  # OpenSSL also passes over a broken link.
                texts.append(path.read_bytes())
        return set(_PEM.findall(b"\n".join(texts)))

    def context(self) -> ssl.SSLContext:
        locations = self._locations() if self.verifies else (None, None)
        files = *locations, self.certificate, self.key
        versions = tuple(os.stat(f).st_mtime_ns if f and os.path.exists(f) else 0 for f in files)
        try:
            return _new_context(self, locations, versions)
        except OSError as error:
            names = " or ".join(repr(name) for name in (self.authority, self.certificate) if name)
            raise TransferError(
                f"the certificate {names}, from `verify` or `options`, does not load ({error})",
                "certificate",
            ) from error


def untrusted(host: str, error: ssl.SSLCertVerificationError) -> TransferError:
    return TransferError(
        f"the certificate of {host} is not trusted ({error.verify_message.rstrip('.')}); "
        "pass verify= the path of its authority's certificate, or verify=False",
        "certificate",
        error.with_traceback(None),
    )


@functools.lru_cache(8)
def _new_context(
    trust: Trust, locations: tuple[str | None, str | None], _versions: tuple[int, ...]
) -> ssl.SSLContext:
    """A trust store is slow to load, so it is kept until one of its files changes."""
    # `create_default_context` became stricter in Python 3.13. This is the same in every version.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not trust.verifies:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        # Old cameras have only old protocols and ciphers.
        context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
        context.set_ciphers("DEFAULT:@SECLEVEL=0")
    elif trust.authority is None:
        context.load_default_certs()
    else:
        context.load_verify_locations(*locations)
    if trust.certificate is not None:
        context.load_cert_chain(trust.certificate, trust.key, password="")
    return context
