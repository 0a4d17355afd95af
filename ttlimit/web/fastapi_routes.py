"""The name of a FastAPI route, which distinguishes its mounts and hosts."""

from weakref import WeakKeyDictionary

from starlette.routing import Host, Mount

from .asgi import Scope

_mount_paths: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()
"""By mounted app."""


def format_route(scope: Scope) -> str:
    """It has only the patterns of paths and hosts, since the client controls their values."""
    route, app = scope["route"], scope["app"]
    # In recent FastAPI, `route.path` omits router prefixes; the route context has the full path.
    path = getattr(scope.get("fastapi", {}).get("effective_route_context"), "path", route.path)
    methods = ",".join(sorted(getattr(route, "methods", None) or ["WEBSOCKET"]))
    if scope["router"] is not app.router:
        if app not in _mount_paths:
            _mount_paths[app] = _find_mount_path(scope["router"], app)
        if mount_path := _mount_paths[app]:
            return f"{methods} {mount_path}{path}"
    if "app_root_path" in scope:  # a mounted router, whose paths may also exist in others
        return f"{methods} {path} {route.endpoint.__module__}.{route.name}"
    return f"{methods} {path}"


def _find_mount_path(node: object, app: object) -> str | None:
    """`node` is an app, a router or a middleware."""
    if node is app:
        return ""
    if not hasattr(node, "routes"):
        return _find_mount_path(node.app, app) if hasattr(node, "app") else None
    for route in node.routes:
        if (
            isinstance(route, Mount | Host)
            and (path := _find_mount_path(route.app, app)) is not None
        ):
            return (route.path if isinstance(route, Mount) else route.host) + path
    return None
