"""Checks a site's install, and gives the fix for each fault. It leaves nothing changed."""

from collections.abc import Iterator

from pymon.config import load_config
from pymon.doctor.check import Diagnostic
from pymon.doctor.gpus import check_gpus
from pymon.doctor.slurm import Plugin, check_flag, check_plugin, check_slurm, read_site
from pymon.doctor.staff import check_staff
from pymon.doctor.trials import User, check_programs, check_stacks, check_storage, choose_user
from pymon.slurm.conf import local_cluster
from pymon.store.accounts import Account


def examine(user_name: str | None) -> Iterator[Diagnostic]:
    user = choose_user(user_name)
    has_faults = False
    for check in _examine_site(user):
        has_faults |= check.status == "fault"
        yield check
    yield from check_gpus(user, has_faults)


def _examine_site(user: User) -> Iterator[Diagnostic]:
    site = read_site()
    yield from check_slurm(site)
    plugin = Plugin.find(site) if site.release else None
    if site.release:
        yield from check_plugin(plugin, site)
        yield check_flag()
        yield from check_programs(plugin, user)
    yield from check_storage(user)
    config = load_config(with_users_file=False)
    yield from check_staff(user and Account.of(user), config, local_cluster())
    yield check_stacks(plugin, user)
