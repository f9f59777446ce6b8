"""What the gRPC and HTTP front ends share for every call: authorization, draining, queueing and request metrics."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import cache

from relgraph.common.results import Reply
from relgraph.service.engine.access import AccessControl
from relgraph.service.engine.batch_queue import Flow
from relgraph.service.engine.engine import Engine
from relgraph.service.engine.pipeline import Job
from relgraph.service.engine.scheduler import Scheduler
from relgraph.service.errors import InternalError, ServiceError, UnavailableError

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, engine: Engine, scheduler: Scheduler, access_control: AccessControl) -> None:
        self.engine = engine
        self.scheduler = scheduler
        self.access_control = access_control
        self._get_request_counter = cache(engine.metrics.requests.labels)
        self._is_draining = False

    def reject_new_calls(self) -> None:
        self._is_draining = True

    def count_request(self, method_name: str, status: str) -> None:
        self._get_request_counter(method_name, status).inc()

    async def dispatch_call[R](
        self,
        method_name: str,
        authorization: str,
        handler: Callable[[], Awaitable[R]],
        disconnect_error: type[Exception],
        *,
        requires_admin: bool = False,
        count_success: bool = True,
    ) -> R | None:
        """Authorize the call and run its handler. Every failure is raised as a `ServiceError`.

        `disconnect_error` is what the transport raises if the caller has disconnected. The result is then None.
        """
        status = "CANCELLED"
        try:
            self.access_control.authorize_call(authorization, requires_admin=requires_admin)
            if self._is_draining:
                raise UnavailableError("the server is shutting down")
            response = await handler()
            status = "OK"
        except ServiceError as error:
            status = error.status
            raise
        except disconnect_error:
            return None
        except Exception:
            status = InternalError.status
            log.exception("call failed", extra={"method": method_name})
            raise InternalError("the call failed; see the server's log") from None
        finally:
            if count_success or status != "OK":
                self.count_request(method_name, status)
        return response

    async def score_job(self, job: Job, call_after_send: Callable[[Callable[[], None]], object]) -> Reply:
        """Queue the job, and await its reply.

        The reply's memory stays reserved until the transport runs the callback that is passed to `call_after_send`.
        """
        future, reservation = self.scheduler.submit_job(job, self.scheduler.select_queue(job), Flow())
        call_after_send(reservation.release_bytes)
        return await asyncio.wrap_future(future)
