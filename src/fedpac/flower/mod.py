"""A plan's protection around an app's own training."""

from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedpac.deployment.arrays import Arrays
from fedpac.deployment.protocol import Reason, RefusalError, Request
from fedpac.deployment.site import Site
from fedpac.deployment.trainers import OwnTrainer
from fedpac.errors import InputError
from fedpac.flower import messages
from fedpac.flower.node import open_site, own_contract, own_place, respond

_COUNT = "num-examples"  # The metric by which Flower's strategies weigh a reply.


def _trained(reply: Message, planned: int) -> Arrays:
    if reply.has_error():
        raise InputError(f"The app replied with an error: {reply.error.reason}")
    for metrics in reply.content.metric_records.values():
        if isinstance(count := metrics.get(_COUNT), int | float) and not count >= planned:
            raise RefusalError(Reason.FEW_RECORDS, f"The plan counts on {planned:,} records, and {_COUNT} is {count}.")
    if len(records := list(reply.content.array_records.values())) != 1:
        raise InputError(f"The app's reply must hold one ArrayRecord, the trained weights, and holds {len(records)}.")
    return messages.from_record(records[0])


def plan_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Protect an app's finished update as the site's plan says, count it in the ledger, and let nothing else out.

    List it first, in `ClientApp(mods=[plan_mod])`, and use `PlanStrategy` on the server. `--node-config` gives `plan`,
    `state`, `site-name` or `site-number`, and under encryption `secret-key`. The app's metrics are dropped. Evaluations
    and queries are refused, and so is a plan that clips each record, which cannot be done to a finished update.
    """

    def make_site(request: Request) -> Site:
        contract = own_contract(context, is_own_training=True)
        place = own_place(context, contract)
        count = contract.counts[place]

        def train(weights: Arrays) -> Arrays:
            config = message.content.config_records
            content = RecordDict({name: each for name, each in config.items() if name != messages.HEADER})
            content[messages.ARRAYS] = messages.to_record(weights)
            message.content = content
            return _trained(call_next(message, context), count)

        return open_site(context, contract, place, OwnTrainer(contract, place, train))

    return respond(message, make_site)
