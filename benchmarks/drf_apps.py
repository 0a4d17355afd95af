"""Django REST framework (DRF) views behind each throttle, in process and for gunicorn workers."""

import os
import time
from itertools import count
from types import SimpleNamespace

import redis

from ttlimit import ConcurrencyLimiter, RollingLimiter

from .web_apps import GUARD, UNLIMITED, configure_django, create_django_handler

ROLLING_GUARD, DRF_THROTTLE = "RollingGuard", "UserRateThrottle"
REQUEST_LIMIT, EXPORT_LIMIT = 50, 3
CHUNK_INTERVAL_SECONDS = 0.01
WORKER_PIDS_KEY, ACTIVE_EXPORTS_KEY = "worker_pids", "active_exports"


class HeaderAuthentication:
    """Authenticates the user in the X-User header, without a database."""

    def authenticate(self, request):
        return SimpleNamespace(pk=request.META["HTTP_X_USER"], is_authenticated=True), None


def get_user_id(request):
    return request.user.pk


def create_drf_throttle(rate, store):
    from django.core.cache.backends.locmem import LocMemCache
    from django.core.cache.backends.redis import RedisCache
    from rest_framework.throttling import UserRateThrottle

    cache = (LocMemCache if store == "memory://" else RedisCache)(store, {})
    return type("Throttle", (UserRateThrottle,), {"rate": rate, "cache": cache})


def create_route(route, get_response, throttle_classes):
    from django.urls import path
    from rest_framework.renderers import JSONRenderer
    from rest_framework.views import APIView

    class View(APIView):
        authentication_classes = (HeaderAuthentication,)
        renderer_classes = (JSONRenderer,)

        def get(self, request):
            return get_response(request)

    return path(route, View.as_view(throttle_classes=throttle_classes))


def create_item_route(competitor, rate, store):
    """Return the route /`competitor`, limited per user."""
    from rest_framework.response import Response

    from ttlimit.web.drf import Guard

    if competitor == UNLIMITED:
        throttles = []
    elif competitor == DRF_THROTTLE:
        throttles = [create_drf_throttle(rate, store)]
    else:
        options = {"limiter": RollingLimiter} if competitor == ROLLING_GUARD else {}
        throttles = [Guard(store=store)(rate, key=get_user_id, **options)]
    return create_route(competitor, lambda request: Response("OK"), throttles)


def create_export_route(store):
    """Return the route /export, which streams `chunk_count` lines, or endlessly without that.

    Each line is the number of exports that were in progress on all workers when this one started.
    """
    from django.http import StreamingHttpResponse

    from ttlimit.web.drf import Guard

    client = redis.Redis.from_url(store)

    def generate_chunks(chunk_indexes):
        active_count = client.incr(ACTIVE_EXPORTS_KEY)
        try:
            for _ in chunk_indexes:
                yield f"{active_count}\n"
                time.sleep(CHUNK_INTERVAL_SECONDS)
        finally:
            client.decr(ACTIVE_EXPORTS_KEY)

    def get_export(request):
        chunk_count = request.query_params.get("chunk_count")
        chunk_indexes = range(int(chunk_count)) if chunk_count else count()
        return StreamingHttpResponse(generate_chunks(chunk_indexes))

    throttle = Guard(store=store)(EXPORT_LIMIT, key=get_user_id, limiter=ConcurrencyLimiter)
    return create_route("export", get_export, [throttle])


def create_item_app(competitor, rate, store):
    configure_django()
    return create_django_handler([create_item_route(competitor, rate, store)])


def create_worker_app(store):
    """Return a gunicorn worker's app, and add the worker to the Redis set `WORKER_PIDS_KEY`."""
    configure_django()
    rate = f"{REQUEST_LIMIT}/day"
    routes = [create_item_route(competitor, rate, store) for competitor in (GUARD, DRF_THROTTLE)]
    app = create_django_handler([*routes, create_export_route(store)])
    with redis.Redis.from_url(store) as client:
        client.sadd(WORKER_PIDS_KEY, os.getpid())
    return app
