"""Access control: the token, its cookie, and the checks of `Host` and `Origin`."""

import secrets

from flask import Response, abort, g, request

HOST = "127.0.0.1"
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessControl:
    """The request and response hooks of a server on `port`."""

    def __init__(self, port: int) -> None:
        self.token = secrets.token_urlsafe(32)
        self._single_use_token = ""
        # Browsers share a host's cookies among its ports, and omit port 80 from headers.
        self._cookie_name = f"wsod_fss_{port}"
        self._hosts = {f"{name}:{port}".removesuffix(":80") for name in (HOST, "localhost")}

    def create_single_use_token(self) -> str:
        """Return a token that authorizes one request, whose response sets the cookie."""
        self._single_use_token = secrets.token_urlsafe(32)
        return self._single_use_token

    def check_request(self) -> None:
        """Abort with 403 for another host or origin, and with 401 without the token or cookie."""
        host = request.headers.get("Host", "")
        if host not in self._hosts:
            abort(403, "The Host header does not name this server.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            abort(403, "The request comes from another origin.")
        token = request.args.get("token", "")
        if _is_equal(token, self._single_use_token):
            token, self._single_use_token = self.token, ""
        g.has_token = _is_equal(token, self.token)
        if g.has_token:
            return
        if not _is_equal(request.cookies.get(self._cookie_name, ""), self.token):
            abort(401, "Open the URL that `wsod-fss app` printed, including its token.")
        # A page on another port is same-site, and its GET requests have no Origin header.
        if request.headers.get("Sec-Fetch-Site") == "same-site":
            abort(403, "The request comes from another origin.")

    def finish_response(self, response: Response) -> Response:
        """Add the security headers, and the cookie if the request had the token."""
        response.headers.update(_RESPONSE_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if g.get("has_token"):
            response.set_cookie(self._cookie_name, self.token, httponly=True, samesite="Strict")
        return response


def _is_equal(candidate: str, secret: str) -> bool:
    return bool(secret) and secrets.compare_digest(candidate.encode(), secret.encode())
