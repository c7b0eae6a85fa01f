"""The end of a budget that several processes share."""

import asyncio
import time
from contextlib import closing

from broker.allowance import BlockAllowance
from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from tests.support.claims import join, payer


async def test_those_who_wait_do_not_hold_each_other_up_with_too_little_each(tmp_path):
    with closing(open_stores(StoresConfig(), tmp_path)) as stores:
        writer = join(stores)

        async def renew(renewal):
            [answer] = stores.ledger.renew(writer, [renewal])
            return answer.granted

        racers = [BlockAllowance(payer(bytes=8000), renew, time.time, set()) for _ in range(4)]
        for racer in racers:
            await racer.spend_waiting(1, 0)  # which leaves it a block
        wishes = (racer.spend_waiting(7900, 0) for racer in racers)
        tasks = [*map(asyncio.create_task, wishes)]
        done, waiting = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in waiting:
            task.cancel()
        assert [task.exception() for task in done] == [None]
