"""The records that a site trains on: the very ones that `fedpac audit --single-site` attacks."""

from dataclasses import replace
from pathlib import Path

from fedpac.data.dataset import Dataset
from fedpac.data.home import records_digest, training_people
from fedpac.data.split import Records, take
from fedpac.deployment.contract import Contract
from fedpac.deployment.protocol import Reason, RefusalError
from fedpac.errors import InputError
from fedpac.results.kinds import Audit, RecordsPin
from fedpac.results.storage import read_result


def training_records(contract: Contract, site: int, data: Dataset) -> Records:
    plan, count = contract.plan, contract.counts[site]
    if len(data.site_names) > 1:
        raise InputError(f"{data.name!r} holds {len(data.site_names)} sites. A site trains on its own records alone.")
    people = training_people(data, count, plan.seeds.split, plan.training.rows_per_person)[0]
    if len(people) < count:
        raise RefusalError(
            Reason.FEW_RECORDS,
            f"The plan asks site {contract.names[site]!r} for {count:,} {'people' if data.roles.group else 'records'}, "
            f"and {data.name!r} has {len(people):,}. With fewer, its leakage and utility caps would not hold.",
        )
    return take(plan.encoding.apply(data), replace(data, sites=None), people)


def require_audited(contract: Contract, records: Records, folder: Path) -> Audit:
    """`folder` is the `--out` of the site's audit."""
    folder = folder.parent if folder.is_file() else folder
    audit, plan, name = read_result(folder / "audit.json", Audit, "audit"), contract.plan, repr(str(folder))
    again = "Run `fedpac audit DATA --plan PLAN --single-site` again."
    if audit.scope.sites != "single" or any(
        getattr(audit, part) != getattr(plan, part) for part in ("protection", "training", "encoding", "caps")
    ):
        raise InputError(f"The audit in {name} is not one of this plan at a single site. {again}")
    if audit.samples_per_client != len(records.rows):
        raise InputError(
            f"The audit in {name} took {audit.samples_per_client:,} people, and this site trains on "
            f"{len(records.rows):,}. Give the data's file the site's name in the plan. {again}"
        )
    if read_result(folder / "records.json", RecordsPin, "records").sha256 != records_digest(records):
        raise InputError(f"The records are not those that the audit in {name} attacked. {again}")
    if audit.status == "exceeded":
        raise InputError(f"The audit in {name} shows that these records break the plan's cap. Ask for a safer plan.")
    return audit
