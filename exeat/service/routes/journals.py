"""Where sidecars ship their journals."""

import logging
from collections.abc import AsyncIterator, Callable

from broker.proof.intake import receive
from broker.proof.shipment import Receipt, Rejected, Shipment
from broker.records import MAX_LINE
from exeat.fleet.launchers import check_launchers
from exeat.service.errors import Conflict
from exeat.service.principal import Principal
from exeat.service.routing import SIDECARS, lifespan, route
from exeat.service.service import Service

log = logging.getLogger(__name__)


def _rejections(service: Service) -> Callable[[], None]:
    return service.metrics.counter("journal_rejections_total", "Shipments refused for good.")


@lifespan(only="broker")
async def show_no_rejections(service: Service) -> AsyncIterator[None]:
    _rejections(service)
    yield


@route("POST", "/v1/sidecar/journal", to=SIDECARS, max_body=3 * MAX_LINE)  # as escaped in JSON
def ship(service: Service, who: Principal, body: Shipment) -> Receipt:
    """Add records to a writer's journal, and learn where the broker's copy ends."""
    # Only at its start: after that the signed head says whose it is, when the writer is forgotten.
    if latest := service.archive.shelf.latest(body.writer):
        owner = latest.sidecar
    else:
        writer = service.stores.writers.get(body.writer)
        owner = writer.identity if writer else ""
    try:
        if owner != who.id:
            raise Rejected("this identity did not register that writer")
        check_launchers(service.archive, who, body.lines)
        return receive(service.archive, who.id, body)
    except Rejected as error:
        _rejections(service)()
        log.warning("a shipment from %r is rejected: %s", who.name, error.reason)
        raise Conflict(error.reason, error.hint) from None
